"""Time the bundled solutions, their problems' baselines and the floor, in one run on one card.

    pip install fla-core liger-kernel quack-kernels flashinfer-python flash-qla
    python benchmarks/peers.py [PROBLEM ...] [--backward] [--others] [--only NAME ...] [--json FILE]

This is a benchmark of trusted code in one process. `kbench submit` gives the verdicts.
"""

import argparse
import copy
import importlib.util
import json
import sys
import tomllib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from statistics import median
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

ROOT = Path(__file__).resolve().parents[1]
FLUSH_BYTES = 256 << 20  # several times any L2, and about 100 µs that hide a launch
FLUSH_KERNEL = "FillFunctor<short>"  # no contender fills int16, so this names the flush alone
BUDGET_US, FEWEST_CALLS, MOST_CALLS = 200_000, 5, 50
MOST_COMPILATIONS = 64  # Past its own limit of 8, torch.compile runs eagerly.

Call = Callable[[], Any]
Contender = Callable[[nn.Module, list[Tensor]], Call]  # from the reference and the inputs


@dataclass(frozen=True)
class Row:
    problem: str
    shape: str
    contender: str
    # For each pass, the medians in µs of its summed kernel times, and of the time between two
    # events, which includes waits for the host.
    passes: Sequence[tuple[float, float | None]]
    peak_bytes: int | None = None  # beyond the inputs
    errors: list[float] = field(default_factory=list)  # each result's, relative L2 against float64


def eager(reference: nn.Module, inputs: list[Tensor]) -> Call:
    return partial(reference, *inputs)


def compiled(reference: nn.Module, inputs: list[Tensor]) -> Call:
    torch._dynamo.config.recompile_limit = MOST_COMPILATIONS
    return partial(torch.compile(reference, dynamic=False), *inputs)


def with_tf32(contender: Contender, reference: nn.Module, inputs: list[Tensor]) -> Call:
    exact = contender(reference, inputs)

    def call() -> Any:
        torch.set_float32_matmul_precision("high")
        try:
            return exact()
        finally:
            torch.set_float32_matmul_precision("highest")

    return call


PROBLEMS = sorted(path.parent.name for path in ROOT.glob("problems/*/problem.toml"))
# Shapes that no solution was tuned for, as arguments of `get_inputs`.
RAGGED = [37, 1500, 211, 64, 3000, 9, 777, 430]
OTHER_SHAPES: dict[str, dict[str, dict[str, Any]]] = {
    "add_rmsnorm": {
        f"{tokens}x{hidden}": {"tokens": tokens, "hidden": hidden}
        for tokens, hidden in [
            *((1, 4096), (64, 7168), (512, 2048)),
            *((4096, 896), (2048, 8192), (16384, 5120)),
        ]
    },
    "gated_delta_attention": {
        "x".join(map(str, sizes)): dict(zip(("batch", "time", "heads", "dim"), sizes, strict=True))
        for sizes in [
            *((1, 4096, 16, 64), (1, 512, 32, 64), (16, 256, 12, 64)),
            *((64, 16, 16, 64), (8, 1024, 8, 32), (2, 1000, 40, 64)),
        ]
    },
    "gdn_chunk_prefill": {
        "1x512": {"lengths": [512]},
        "32x128": {"lengths": [128] * 32},
        "ragged": {"lengths": RAGGED},
        "2x4096, 48 heads": {"lengths": [4096] * 2, "group": 3},
        "4x1024, 16 heads": {"lengths": [1024] * 4, "group": 1},
        "1x8192, 8 heads": {"lengths": [8192], "heads": 4},
    },
    "hyenadna_classifier": {
        f"{batch}x{length}": {"batch": batch, "length": length}
        for batch, length in [(1, 32768), (4, 16384), (1, 1024), (64, 1024), (256, 200), (8, 5000)]
    },
}
# How many tensors of the first input's size a backward pass must read or write.
BACKWARD_TENSORS = {"add_rmsnorm": 4, "gated_delta_attention": 9, "gdn_chunk_prefill": 10}


def load(path: Path, problem: ModuleType | None = None) -> ModuleType:
    name = "_".join(path.relative_to(ROOT).with_suffix("").parts)
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        if problem:  # as in the judge, a solution sees its names
            sys.modules[name].Model = problem.Model
        sys.path.insert(0, str(path.parent))  # for the modules beside it
        try:
            spec.loader.exec_module(sys.modules[name])
        except Exception:
            del sys.modules[name]  # so that the next shape finds the same fault
            raise
    return sys.modules[name]


def solution(problem: ModuleType, path: Path, reference: nn.Module, inputs: list[Tensor]) -> Call:
    model = load(path, problem).ModelNew(*problem.get_init_inputs())
    model.load_state_dict(reference.state_dict())
    return partial(model.cuda().eval(), *inputs)


def leaves(output: Any) -> list[Tensor]:
    if isinstance(output, Tensor):
        return [output]
    parts = output.values() if isinstance(output, Mapping) else output
    return [leaf for part in parts if part is not None for leaf in leaves(part)]


def time_passes(*passes: Call) -> list[tuple[float, float]]:
    """For each pass, microseconds in kernels and between events. Each starts with a cold L2."""
    flush = torch.empty(FLUSH_BYTES // 2, dtype=torch.int16, device="cuda")
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def once(call: Call) -> float:
        flush.fill_(1)
        start.record()
        call()
        end.record()
        end.synchronize()
        return 1000 * start.elapsed_time(end)

    warm = min(sum(map(once, passes)) for _ in range(2))
    calls = max(FEWEST_CALLS, min(MOST_CALLS, int(BUDGET_US / warm)))
    events = [once(call) for call in passes * calls]
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for call in passes * calls:
            once(call)
    sums: list[float] = []
    launched = (event for event in profiler.events() if event.device_type == DeviceType.CUDA)
    for kernel in sorted(launched, key=lambda event: event.time_range.start):
        if FLUSH_KERNEL in kernel.name:
            sums.append(0.0)
        else:
            sums[-1] += kernel.time_range.elapsed_us()
    if len(sums) != len(events):
        raise RuntimeError(f"the profiler saw {len(sums)} of {len(events)} calls")
    step = len(passes)
    return [(median(sums[n::step]), median(events[n::step])) for n in range(step)]


def peak_bytes(*passes: Call) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    for call in passes:
        call()
    return torch.cuda.max_memory_allocated() - before


def both_passes(call: partial, incoming: list[Tensor]) -> tuple[Call, Call]:
    """The gradients are those of the call's own arguments, so nothing done before it is timed."""
    given = (*call.args, *call.keywords.values())
    sources = [x for x in given if isinstance(x, Tensor) and x.requires_grad]
    outputs: list[list[Tensor]] = []
    return (
        lambda: outputs.append(leaves(call())),
        lambda: torch.autograd.grad(outputs.pop(), sources, incoming),
    )


def results(call: Call, inputs: list[Tensor], incoming: list[Tensor]) -> list[Tensor]:
    """The outputs, and with `incoming` gradients also the inputs' gradients."""
    outputs = leaves(call())
    copies = [dy.to(y.dtype, copy=True) for dy, y in zip(incoming, outputs, strict=False)]
    sources = [x for x in inputs if x.requires_grad]
    gradients = torch.autograd.grad(outputs, sources, copies) if incoming else ()
    return [y.detach() for y in (*outputs, *gradients)]


def copy_of(tensors: list[Tensor]) -> Call:
    """A copy that reads and writes as many bytes in all as `tensors` hold."""
    source = torch.randn(sum(x.nbytes for x in tensors) // 8, device="cuda")
    return partial(torch.empty_like(source).copy_, source)


def peak_flops() -> float:
    a = torch.randn(8192, 8192, dtype=torch.bfloat16, device="cuda")
    return 2 * len(a) ** 3 / (1e-6 * time_passes(partial(torch.mm, a, a.T))[0][0])


def compare(problem: str, args: argparse.Namespace, peak: float) -> Iterator[Row]:
    only, backward = args.only, args.backward
    folder = ROOT / "problems" / problem
    source = load(folder / "model.py")
    torch.manual_seed(0)
    reference = source.Model(*source.get_init_inputs()).cuda().eval()
    settings = tomllib.loads((folder / "problem.toml").read_text())
    paths = {n: ROOT / "solutions" / problem / n / "solution.py" for n in ("tuned", "simple")}
    paths |= {name: folder / path for name, path in settings["baselines"].items()}
    contenders = {name: partial(solution, source, path) for name, path in paths.items()}
    if "torch.compile" in contenders:  # The baseline leaves small inputs to eager PyTorch.
        contenders["torch.compile"] = compiled
    if problem == "hyenadna_classifier":  # no baseline, since it is beyond the problem's limit
        contenders["torch.compile-tf32"] = partial(with_tf32, compiled)
    contenders["eager"] = eager

    others = [{"name": name, "args": sizes} for name, sizes in OTHER_SHAPES[problem].items()]
    for shape in others if args.others else settings["timed"]:
        row = partial(Row, problem, shape["name"])
        with torch.device("cuda"):
            inputs = source.get_inputs(**shape["args"])
        outputs = leaves(reference(*inputs))
        incoming = [torch.randn_like(y) for y in outputs] if backward else []
        doubled = [x.double() if x.is_floating_point() else x for x in inputs]
        for x in (*inputs, *doubled) if backward else ():
            x.requires_grad_(x.is_floating_point())
        exact = results(eager(copy.deepcopy(reference).double(), doubled), doubled, incoming)
        for name, contender in contenders.items():
            if only and name not in only:
                continue
            try:
                call = contender(reference, inputs)
                first = leaves(call())[0]
            except Exception as error:
                print(f"{problem}: left out {name}: {error!r:.500}", file=sys.stderr)
                continue
            if backward and not first.requires_grad:
                print(f"{problem}: left out {name}: it has no backward pass", file=sys.stderr)
                continue
            pairs = zip(results(call, inputs, incoming), exact, strict=True)
            errors = [float((got - want).norm() / want.norm()) for got, want in pairs]
            passes = both_passes(call, incoming) if backward else (call,)
            yield row(name, time_passes(*passes), peak_bytes(*passes), errors)

        moved = [[*inputs, *outputs, *reference.parameters()]]
        moved += [inputs[:1] * BACKWARD_TENSORS[problem]] if backward else []
        yield row("floor: copy of the bytes", time_passes(*map(copy_of, moved)))
        if not backward and "flops" in shape:
            yield row("floor: bfloat16 products", [(1e6 * shape["flops"] / peak, None)])


def line(row: Row) -> str:
    times = "".join(f"{us:11.1f}" if us else f"{'':11}" for pair in row.passes for us in pair)
    memory = f"{row.peak_bytes / 2**20:10.1f}" if row.peak_bytes else ""
    errors = " ".join(f"{error:.2e}" for error in row.errors)
    return f"{row.problem:22}{row.shape:18}{row.contender:30}{times}{memory}  {errors}".rstrip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("problems", nargs="*", metavar="PROBLEM", help="default: all")
    parser.add_argument("--backward", action="store_true", help="time the backward pass too")
    parser.add_argument("--others", action="store_true", help="six shapes that were not tuned for")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="for example: tuned FLA")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the rows here")
    args = parser.parse_args()
    known = list(BACKWARD_TENSORS if args.backward else PROBLEMS)
    if unknown := set(args.problems) - set(known):
        parser.error(f"cannot time {min(unknown)}; choose from {', '.join(known)}")
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA card")
    torch.set_grad_enabled(args.backward)

    card, peak = torch.cuda.get_device_name(), peak_flops()
    print(f"{card}, torch {torch.__version__}, {peak / 1e12:.0f} TFLOP/s in bfloat16")
    titles = f"{'kernels µs':>11}{'events µs':>11}"
    titles += f"{'backward':>11}{'events µs':>11}" * args.backward
    print(f"{'problem':22}{'shape':18}{'contender':30}{titles}{'peak MiB':>10}  errors")
    rows = []
    for problem in args.problems or known:
        for row in compare(problem, args, peak):
            rows.append(asdict(row))
            print(line(row), flush=True)
    if args.json:
        report = {"schema_version": 1, "card": card, "torch": torch.__version__}
        report |= {"peak_flops": peak, "rows": rows}
        args.json.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
