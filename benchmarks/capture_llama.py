"""A Llama in bfloat16 on a GPU: capture it, judge examples/llama, apply them, and compare.

The weights are seeded, at the sizes of Llama 3.2 1B. `--compile` also times the model under
torch.compile in that mode, without the kernels and with them. A call that misses its kernel raises.

python benchmarks/capture_llama.py [--compile default|reduce-overhead]
"""

import argparse
import copy
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import kbench
import torch
import transformers
from kbench.frontends.capture import comparison, hub
from kbench.schema import stats
from kbench.storage import store

EXAMPLES = Path(__file__).parents[1] / "examples/llama"
SOLUTIONS = {"LlamaRMSNorm": "rmsnorm.py", "LlamaMLP": "mlp.py"}
WARM_UPS, ROUNDS = 3, 8
START = time.monotonic()


def say(*words: object) -> None:
    print(f"[{time.monotonic() - START:.1f} s]", *words, flush=True)


def llama(layers: int) -> torch.nn.Module:
    config = transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=131072,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.uniform_(0.5, 1.5)
    return model.eval()


def judged_runs(model: torch.nn.Module, workloads: dict, folder: Path) -> list[Path]:
    with kbench.capture(model, folder, classes=list(SOLUTIONS)) as captured:
        for run in workloads.values():
            run()
    say("captured")

    def judge(name: str) -> Path:
        request = kbench.Request.from_file(EXAMPLES / SOLUTIONS[name], captured.problems[name])
        verdict = kbench.evaluate(request)
        say(name, verdict.status, verdict.summary, *(item.message for item in verdict.feedback))
        say(*(f"{timing.shape}: {timing.speedup:.2f}×;" for timing in verdict.timings))
        return store.save(verdict, request.source, folder / "runs")

    with ThreadPoolExecutor() as pool:
        return list(pool.map(judge, SOLUTIONS))


def twin(model: torch.nn.Module) -> torch.nn.Module:
    """A copy that shares its weights."""
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})


def compiled(model: torch.nn.Module, mode: str, workload: str) -> torch.nn.Module:
    """With a static cache, `generate` puts its steps into CUDA graphs itself."""
    model = twin(model)
    if (mode, workload) == ("reduce-overhead", "generate"):
        model.generation_config.cache_implementation = "static"
    else:
        model.forward = torch.compile(model.forward, mode=mode)
    return model


def race(sides: dict[str, dict[str, comparison.Trial]], seconds: float) -> None:
    """All sides take turns, since these times follow the host."""
    for workload, trials in sides.items():
        times, end = {name: [] for name in trials}, time.monotonic() + seconds
        while len(times["stock"]) < ROUNDS or time.monotonic() < end:
            for name, trial in trials.items():
                times[name].append(trial.microseconds())
        for name, own in times.items():
            figures = "{:.3g}× ({:.3g} to {:.3g})".format(*stats.speedup(times["stock"], own))
            say(f"{workload}, {name}: {stats.describe(own).median_us / 1000:.3g} ms, {figures}")


def main(options: argparse.Namespace, folder: Path) -> bool:
    def workloads(model: torch.nn.Module) -> dict:
        return hub.workloads(model, 1, options.tokens, options.new_tokens)

    model = twin(stock := llama(options.layers))
    say(torch.cuda.get_device_name(), torch.__version__, transformers.__version__)
    runs, ok = judged_runs(model, workloads(model), folder), True
    applied = kbench.apply(model, runs, strict=True)
    for name, run in workloads(model).items():
        say(f"{name}: {(result := applied.compare(run, seconds=0))}")
        ok &= result.ok
    sides = {name: {} for name in workloads(model)}
    for workload, trials in sides.items():
        models = {"stock": stock, "kernels": model}
        if options.compile:
            models["compiled"] = compiled(stock, options.compile, workload)
            models["both"] = compiled(model, options.compile, workload)
        for name, side in models.items():
            trials[name] = comparison.Trial(side, workloads(side)[workload], gradients=False)
            first_s = sum(trials[name].microseconds() for _ in range(WARM_UPS)) / 1e6
            say(f"{workload}, {name}: the first {WARM_UPS} calls took {first_s:.0f} s")
    race(sides, options.seconds)
    say(applied)
    return ok


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compile", choices=["default", "reduce-overhead"])
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--new-tokens", type=int, default=16)
    parser.add_argument("--seconds", type=float, default=3)
    torch.set_grad_enabled(False)
    torch.compiler.config.recompile_limit = 32  # All sides share the code of one class.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        sys.exit(not main(parser.parse_args(), Path(folder)))
