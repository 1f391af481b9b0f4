"""A Qwen3-Next with the bundled GDN kernel: capture, judge, export, and time the prefill.

The model has four layers with dense MLPs and seeded weights, in bfloat16. The package is timed in a
process that cannot import kbench. `--peer` times the model alone, for an environment with FLA.
With `--device cpu`, a small model and the starting solution go the same way.

python benchmarks/ship_qwen3_next.py [--device cpu] [--peer]
"""

import argparse
import contextlib
import importlib
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers
from transformers.integrations import hub_kernels

SCRIPT, ROOT = Path(__file__).resolve(), Path(__file__).resolve().parents[1]
FUNCTION = "torch_chunk_gated_delta_rule"
# The lengths that are captured, the one that is timed, and three that are only compared.
LENGTHS = {"cuda": ((64, 8192), 8192, (1000, 4099, 7777)), "cpu": ((8, 80), 80, (13, 37, 65))}
SMALL = {"vocab_size": 1000, "hidden_size": 128, "intermediate_size": 256}


def qwen(device: str) -> torch.nn.Module:
    sizes = SMALL if device == "cpu" else {}
    config = transformers.Qwen3NextConfig(
        num_hidden_layers=4, mlp_only_layers=[0, 1, 2, 3], **sizes
    )
    torch.manual_seed(0)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def prefill(model: torch.nn.Module, tokens: int, device: str) -> torch.Tensor:
    ids = torch.randint(1000, (1, tokens), generator=torch.Generator().manual_seed(tokens))
    return model(input_ids=ids.to(device), logits_to_keep=1).logits


def milliseconds(model: torch.nn.Module, device: str) -> str:
    times = []
    for _ in range(12):
        start = time.perf_counter()
        prefill(model, LENGTHS[device][1], device).sum().item()
        times.append(time.perf_counter() - start)
    return f"{statistics.median(times[2:]) * 1000:.1f} ms"


def with_fla(device: str) -> torch.nn.Module:
    """In torch 2.11 compiling counts as exporting, and transformers then leaves FLA out."""
    importlib.import_module("fla")
    hub_kernels.is_torchdynamo_exporting = lambda: False
    return torch.compile(qwen(device))


def ship(device: str) -> bool:
    import kbench
    from capture_models import command

    model, (captured_at, _, unseen) = qwen(device), LENGTHS[device]
    with kbench.capture(model, classes=FUNCTION) as captured:
        for tokens in captured_at * 3:
            prefill(model, tokens, device)
    problem = captured.problems[FUNCTION]
    if device == "cuda":
        shutil.copytree(ROOT / "solutions/gdn_chunk_prefill/tuned", "mine")
        shutil.copyfile(ROOT / "examples/qwen3_next.py", "mine/solution.py")
    else:
        command("new", problem, "-o", "mine/solution.py")
    if not command("submit", "mine", "-p", problem, "--device", device, "--runs", "runs"):
        return False
    (run,), ok = Path("runs").iterdir(), True
    with kbench.apply(model, run, strict=True) as applied:
        for tokens in unseen:
            result = applied.compare(lambda n=tokens: prefill(model, n, device), seconds=0)
            print(f"{tokens} tokens: {result}", flush=True)
            ok &= result.ok
    timing = [sys.executable, SCRIPT, "--device", device, "--exported"]
    return command("export", run, "-o", "my_kernels") and not subprocess.call(timing) and ok


def time_package(device: str) -> None:
    sys.modules["kbench"] = None
    sys.path.insert(0, "my_kernels")
    import my_kernels

    print("stock:", milliseconds(model := qwen(device), device), flush=True)
    applied = my_kernels.apply(model, strict=True)
    print("with the package:", milliseconds(model, device), flush=True)
    print("and under torch.compile:", milliseconds(torch.compile(model), device), applied)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=LENGTHS, default="cuda")
    parser.add_argument("--peer", action="store_true")
    parser.add_argument("--exported", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    if options.peer:
        model = with_fla(options.device)
        sys.exit(print("under torch.compile:", milliseconds(model, options.device)))
    if options.exported:
        sys.exit(time_package(options.device))
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path(folder).chmod(0o755)
        sys.exit(not ship(options.device))
