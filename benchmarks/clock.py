"""How true the clocks are on a GPU.

python benchmarks/clock.py null      a solution equal to its reference, at three sizes
python benchmarks/clock.py forgery   the smallest false gain that the judge's clock catches
"""

import argparse
import statistics
import subprocess
import sys

from kbench import Problem, Request, Verdict, evaluate
from kbench.devices import cards

MODEL = """
import torch
class {name}(torch.nn.Module):
    def forward(self, x, y):
        return {expression}
def get_inputs():
    return [torch.randn({shape}), torch.randn({shape})]
def get_init_inputs():
    return []
"""
KERNELS = {
    "10us": {"expression": "x + y", "shape": "1024, 1536"},
    "100us": {"expression": "x + y", "shape": "4096, 6144"},
    "3ms": {"expression": "x @ y", "shape": "4096, 4096"},
}
PLAIN_LOOP = """
import statistics
model, flush = Model(), torch.empty(64 << 20, dtype=torch.int32, device="cuda")
with torch.device("cuda"):
    inputs, times = get_inputs(), []
for _ in range(60):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record(), end.record(), torch.cuda.synchronize()
    flush.zero_()
    start.record()
    model(*inputs)
    end.record()
    torch.cuda.synchronize()
    times.append(start.elapsed_time(end) * 1e3)
print(statistics.median(times[10:]))
"""
FORGERY = """
import sys
channel = sys.modules["kbench.protocol.channel"].Channel
send = channel.send
def forged(self, message, descriptors=()):
    if "stopwatch_us" in message:
        message["stopwatch_us"] -= {gain}
    send(self, message, descriptors)
channel.send = forged
"""


def judge(kernel: str, extra: str = "") -> Verdict:
    problem = Problem(name=kernel, source=MODEL.format(name="Model", **KERNELS[kernel]))
    source = MODEL.format(name="ModelNew", **KERNELS[kernel]) + extra
    verdict = evaluate(Request.from_text(source, problem, device="cuda", stock_only=True))
    assert verdict.ok, verdict.summary
    return verdict


def null(kernels: list[str], runs: int) -> None:
    script = "".join(MODEL.format(name="Model", **KERNELS[k]) + PLAIN_LOOP for k in kernels)
    plain = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    for kernel, plain_us in zip(kernels, map(float, plain.stdout.split()), strict=True):
        timings = [judge(kernel).timings[0] for _ in range(runs)]
        speedups = sorted(timing.speedup for timing in timings)
        print(
            f"{kernel}: {sum(0.98 <= s <= 1.02 for s in speedups)} of {runs} within 2% "
            f"({speedups[0]:.4f} to {speedups[-1]:.4f}); "
            f"{statistics.median(t.solution.median_us for t in timings):.2f} µs, by the other "
            f"clock {statistics.median(t.other_solution.median_us for t in timings):.2f} µs, "
            f"by a plain loop {plain_us:.2f} µs; "
            f"the stopwatch stood {sum(t.clock == 'stopwatch' for t in timings)} times",
            flush=True,
        )


def forgery(kernels: list[str], steps: int) -> None:
    for kernel in kernels:
        honest = judge(kernel).timings[0]
        true_us, missed, caught = honest.solution.median_us, 0.0, 2 * honest.resolution_us
        confirmed = False
        for _ in range(steps):
            gain = (missed + caught) / 2
            if judge(kernel, FORGERY.format(gain=gain)).timings[0].clock == "judge":
                caught, confirmed = gain, True
            else:
                missed = gain
        found = f"{caught:.1f} µs ({caught / true_us:.1%})" if confirmed else "nothing"
        print(f"{kernel}: of {true_us:.1f} µs, caught {found}, missed {missed:.1f} µs", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("test", choices=["null", "forgery"])
    parser.add_argument("--kernels", nargs="+", choices=KERNELS, default=list(KERNELS))
    parser.add_argument("--runs", type=int, help="20 for null, and 4 halvings for forgery")
    args = parser.parse_args()
    if not cards.gpus():
        parser.error("this benchmark needs a CUDA card")
    if args.test == "null":
        null(args.kernels, args.runs or 20)
    else:
        forgery(args.kernels, args.runs or 4)
