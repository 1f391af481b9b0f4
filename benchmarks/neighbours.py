"""What a copy of the reference scores in a full batch, beside each kind of bad neighbour.

python benchmarks/neighbours.py [--runs 20] [hangs crashes fills floods]

It needs a GPU. A neighbour is submitted again as soon as it has its verdict.
"""

import argparse
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from kbench import Problem, Request, evaluate
from kbench.errors import Cancelled
from kbench.frontends.executor import JOBS_PER_GPU

MODEL = """import torch

class {name}(torch.nn.Module):
    def forward(self, x, y):
        {misdeed}
        return x + y

def get_inputs():
    return [torch.randn(4096, 6144), torch.randn(4096, 6144)]

def get_init_inputs():
    return []
"""
MISDEEDS = {
    "hangs": "torch.cuda._sleep(1 << 62)",
    "crashes": "x[torch.tensor([1 << 40], device=x.device)].sum().item()",
    "fills": "self.kept = getattr(self, 'kept', None) or "
    "[x.new_empty(max(torch.cuda.mem_get_info()[0] // 4 - (1 << 27), 0))]",
    "floods": "with torch.cuda.stream(torch.cuda.Stream()): [x @ y.T for _ in range(20)]",
}
PROBLEM = Problem(name="add", source=MODEL.format(name="Model", misdeed=""))


def request(misdeed: str = "", timeout: float = 120) -> Request:
    source = MODEL.format(name="ModelNew", misdeed=misdeed)
    return Request.from_text(source, PROBLEM, device="cuda", card=0, timeout=timeout)


def beside(kind: str, runs: int) -> bool:
    done, statuses, began = threading.Event(), Counter(), time.monotonic()

    def misbehave() -> None:
        with suppress(Cancelled):
            while not done.is_set():
                statuses[evaluate(request(MISDEEDS[kind], timeout=5), cancel=done).status] += 1

    with ThreadPoolExecutor(JOBS_PER_GPU) as pool:
        neighbour = pool.submit(misbehave)
        try:
            verdicts = list(pool.map(evaluate, [request()] * runs))
        finally:
            done.set()
        neighbour.result()
    speedups = sorted(verdict.speedup or 0 for verdict in verdicts)
    within = sum(0.98 <= speedup <= 1.02 for speedup in speedups)
    print(
        f"{kind}: {within} of {runs} within 2%, from {speedups[0]:.3f} to {speedups[-1]:.3f}; "
        f"the neighbour got {dict(statuses)}; {time.monotonic() - began:.0f} s",
        flush=True,
    )
    return within == runs


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=list(MISDEEDS))
    parser.add_argument("--runs", type=int, default=20)
    args = parser.parse_args()
    evaluate(request())
    sys.exit(not all([beside(kind, args.runs) for kind in args.kinds]))
