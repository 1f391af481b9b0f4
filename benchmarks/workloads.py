"""How soon a problem of 16 small workloads gets its verdict, and how kbench's times compare with
flashinfer-bench's method: CUPTI, a cold L2, 10 warm-up calls, the median of 50. It needs a card.

    python benchmarks/workloads.py
"""

import json
import runpy
import statistics
import tempfile
import time
from pathlib import Path

import torch
from kbench import Request, evaluate
from kbench.frontends.batch.scores import kernel_us
from torch.profiler import ProfilerActivity, profile

WIDTH = 4096
SMALL, COMPARED = range(4, 68, 4), (7, 64, 1024, 4096, 16384)
REFERENCE = """
import torch

def run(x, weight):
    wide = x.float()
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5) * weight).to(x.dtype)
"""
KERNEL = """
import triton
import triton.language as tl

@triton.jit
def norm(x, weight, y, WIDTH: tl.constexpr):
    columns = tl.arange(0, WIDTH)
    row = tl.load(x + tl.program_id(0) * WIDTH + columns).to(tl.float32)
    row *= tl.rsqrt(tl.sum(row * row) / WIDTH + 1e-5) * tl.load(weight + columns)
    tl.store(y + tl.program_id(0) * WIDTH + columns, row)

def run(x, weight, y):
    norm[(len(x),)](x, weight, y, x.shape[1], num_warps=8)
"""


def write(folder, rows):
    matrix = {"shape": ["rows", str(WIDTH)], "dtype": "bfloat16"}
    definition = {
        "name": "rmsnorm",
        "axes": {"rows": {"type": "var"}},
        "inputs": {"x": matrix, "weight": {"shape": [str(WIDTH)], "dtype": "bfloat16"}},
        "outputs": {"y": matrix},
        "reference": REFERENCE,
    }
    folder.mkdir()
    (folder / "definition.json").write_text(json.dumps(definition))
    lines = (json.dumps({"uuid": str(n), "axes": {"rows": n}}) for n in rows)
    (folder / "workload.jsonl").write_text("\n".join(lines))
    (folder / "kernel.py").write_text(KERNEL)
    return folder / "kernel.py"


def by_cupti(run, rows):
    x, weight = (torch.randn(n, device="cuda").bfloat16() for n in ((rows, WIDTH), WIDTH))
    y = torch.empty_like(x)
    flush = torch.empty(
        2 * torch.cuda.get_device_properties(0).L2_cache_size, device="cuda", dtype=torch.int8
    )
    with profile(activities=[ProfilerActivity.CUDA]) as traced:
        for _ in range(60):
            flush.zero_()
            run(x, weight, y)
            torch.cuda.synchronize()
    return statistics.median([e.device_time for e in traced.events() if e.name == "norm"][10:])


def main():
    with tempfile.TemporaryDirectory() as root:
        small, large = write(Path(root, "small"), SMALL), write(Path(root, "large"), COMPARED)
        for when in ("new problem, new kernel", "again"):
            start = time.monotonic()
            verdict = evaluate(Request.from_file(small, device="cuda"))
            print(f"{when}: {verdict.status} in {time.monotonic() - start:.2f} s {verdict.seconds}")
            print(f"  timed calls: {[timing.checked_calls for timing in verdict.timings]}")
        verdict = evaluate(Request.from_file(large, device="cuda"))
        run = runpy.run_path(str(large))["run"]
        for rows, t in zip(COMPARED, verdict.timings, strict=True):
            ours = t.solution.median_us
            print(
                f"{t.shape}: {t.clock} {ours:.2f} µs, in a trace {kernel_us(t, ours):.2f} µs, "
                f"by CUPTI {by_cupti(run, rows):.2f} µs, floor {t.floor_us:.2f} µs"
            )


if __name__ == "__main__":
    main()
