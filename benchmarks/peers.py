"""Time the bundled solutions, their public peers and the floor, in one run on one card.

    pip install fla-core liger-kernel
    python benchmarks/peers.py [PROBLEM ...] [--only NAME ...] [--json FILE]

This is a benchmark of trusted code in one process. `kbench submit` gives the verdicts.
"""

import argparse
import copy
import importlib.util
import json
import statistics
import sys
import tomllib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.profiler import ProfilerActivity, profile

ROOT = Path(__file__).resolve().parents[1]
FLUSH_BYTES = 256 << 20  # several times any L2, and about 100 µs that hide a launch
FLUSH_KERNEL = "FillFunctor<short>"  # no contender fills int16, so this names the flush alone
BUDGET_US, FEWEST_CALLS, MOST_CALLS = 200_000, 5, 50

Call = Callable[[], Any]
Contender = Callable[[nn.Module, list[Tensor]], Call]  # from the reference and the inputs


@dataclass(frozen=True)
class Row:
    problem: str
    shape: str
    contender: str
    kernels_us: float  # the mean of a call's summed kernel times
    events_us: float  # the median between two events, which includes waits for the host
    errors: list[float]  # each output's relative L2 error against float64


def eager(reference: nn.Module, inputs: list[Tensor]) -> Call:
    return partial(reference, *inputs)


def compiled(reference: nn.Module, inputs: list[Tensor], tf32: bool = False) -> Call:
    torch.compiler.reset()
    model = torch.compile(reference, dynamic=False)
    if not tf32:
        return partial(model, *inputs)

    def call() -> Any:
        torch.set_float32_matmul_precision("high")
        try:
            return model(*inputs)
        finally:
            torch.set_float32_matmul_precision("highest")

    return call


def liger_rmsnorm(reference: nn.Module, inputs: list[Tensor]) -> Call:
    from liger_kernel.ops.fused_add_rms_norm import LigerFusedAddRMSNormFunction

    return partial(LigerFusedAddRMSNormFunction.apply, *inputs, reference.eps)


def fla_rmsnorm(reference: nn.Module, inputs: list[Tensor]) -> Call:
    from fla.modules.norm.layernorm import rms_norm

    x, residual, weight = inputs
    return partial(rms_norm, x, weight, None, residual, reference.eps, prenorm=True)


def fla_attention(reference: nn.Module, inputs: list[Tensor]) -> Call:
    from fla.ops.gla import fused_recurrent_gla

    q, k, v, gate = inputs
    return partial(fused_recurrent_gla, q, k, v, gv=gate.log(), scale=1.0)  # the log is not timed


def fla_delta_rule(reference: nn.Module, inputs: list[Tensor]) -> Call:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    state, cu_seqlens, chunk_indices = inputs[5:8]
    return partial(
        chunk_gated_delta_rule,
        *inputs[:5],
        initial_state=state,
        output_final_state=True,
        state_v_first=True,
        cu_seqlens=cu_seqlens,
        chunk_indices=chunk_indices,
    )


PEERS: dict[str, dict[str, Contender]] = {
    "add_rmsnorm": {"Liger": liger_rmsnorm, "FLA": fla_rmsnorm, "torch.compile": compiled},
    "gated_delta_attention": {"FLA": fla_attention},
    "gdn_chunk_prefill": {"FLA": fla_delta_rule},
    "hyenadna_classifier": {
        "torch.compile": compiled,
        "torch.compile-tf32": partial(compiled, tf32=True),
    },
}


def load(path: Path) -> ModuleType:
    name = "_".join(path.relative_to(ROOT).with_suffix("").parts)
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def bundled(problem: str, name: str, reference: nn.Module, inputs: list[Tensor]) -> Call:
    arguments = load(ROOT / "problems" / problem / "model.py").get_init_inputs()
    model = load(ROOT / "solutions" / problem / name / "solution.py").ModelNew(*arguments)
    model.load_state_dict(reference.state_dict())
    return partial(model.cuda().eval(), *inputs)


def leaves(output: Any) -> list[Tensor]:
    if isinstance(output, Tensor):
        return [output]
    parts = output.values() if isinstance(output, Mapping) else output
    return [leaf for part in parts if part is not None for leaf in leaves(part)]


def time_call(call: Call) -> tuple[float, float]:
    """Microseconds in kernels and between events, each call starting with a cold L2."""
    flush = torch.empty(FLUSH_BYTES // 2, dtype=torch.int16, device="cuda")
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def once() -> float:
        flush.fill_(1)
        start.record()
        call()
        end.record()
        end.synchronize()
        return 1000 * start.elapsed_time(end)

    warm = min(once(), once())
    calls = max(FEWEST_CALLS, min(MOST_CALLS, int(BUDGET_US / warm)))
    events = statistics.median(once() for _ in range(calls))
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(calls):
            once()
    kernels = [k for k in profiler.key_averages() if FLUSH_KERNEL not in k.key]
    return sum(k.self_device_time_total for k in kernels) / calls, events


def copy_of(tensors: list[Tensor]) -> Call:
    """A copy that reads and writes as many bytes in all as `tensors` hold."""
    source = torch.randn(sum(x.nbytes for x in tensors) // 8, device="cuda")
    return partial(torch.empty_like(source).copy_, source)


def peak_flops() -> float:
    a = torch.randn(8192, 8192, dtype=torch.bfloat16, device="cuda")
    return 2 * len(a) ** 3 / (1e-6 * time_call(partial(torch.mm, a, a.T))[0])


def compare(problem: str, only: list[str] | None, peak: float) -> Iterator[Row]:
    folder = ROOT / "problems" / problem
    source = load(folder / "model.py")
    torch.manual_seed(0)
    reference = source.Model(*source.get_init_inputs()).cuda().eval()
    ours = {name: partial(bundled, problem, name) for name in ("tuned", "simple")}
    contenders = ours | PEERS[problem] | {"eager": eager}

    for shape in tomllib.loads((folder / "problem.toml").read_text())["timed"]:
        row = partial(Row, problem, shape["name"])
        with torch.device("cuda"):
            inputs = source.get_inputs(**shape["args"])
        doubled = [x.double() if x.is_floating_point() else x for x in inputs]
        exact = leaves(copy.deepcopy(reference).double()(*doubled))
        for name, contender in contenders.items():
            if only and name not in only:
                continue
            try:
                call = contender(reference, inputs)
            except ImportError as error:
                print(f"{problem}: left out {name}: {error}", file=sys.stderr)
                continue
            pairs = zip(leaves(call()), exact, strict=True)
            errors = [float((got - want).norm() / want.norm()) for got, want in pairs]
            yield row(name, *time_call(call), errors)

        moved = [*inputs, *leaves(reference(*inputs)), *reference.parameters()]
        yield row("floor: copy of the bytes", *time_call(copy_of(moved)), [])
        arithmetic = 1e6 * shape["flops"] / peak
        yield row("floor: bfloat16 products", arithmetic, arithmetic, [])


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("problems", nargs="*", metavar="PROBLEM", help="default: all four")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="for example: tuned FLA")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the rows here")
    args = parser.parse_args()
    if unknown := set(args.problems) - set(PEERS):
        parser.error(f"unknown problem {min(unknown)}; choose from {', '.join(PEERS)}")
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA card")

    card, peak = torch.cuda.get_device_name(), peak_flops()
    print(f"{card}, torch {torch.__version__}, {peak / 1e12:.0f} TFLOP/s in bfloat16")
    print(f"{'problem':22}{'shape':14}{'contender':26}{'kernels µs':>11}{'events µs':>11}  errors")
    rows = []
    for problem in args.problems or PEERS:
        for row in compare(problem, args.only, peak):
            rows.append(asdict(row))
            times = f"{row.kernels_us:11.1f}{row.events_us:11.1f}"
            errors = " ".join(f"{error:.2e}" for error in row.errors)
            print(f"{problem:22}{row.shape:14}{row.contender:26}{times}  {errors}", flush=True)
    if args.json:
        report = {"card": card, "torch": torch.__version__, "peak_flops": peak, "rows": rows}
        args.json.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
