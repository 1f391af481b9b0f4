"""How soon an autotuned Triton solution with 16 small shapes gets its verdict, and whether kbench's
brief tuning picks kernels as fast as Triton's own. It needs a card.

    python benchmarks/tuning.py
"""

import json
import re
import runpy
import tempfile
import time
from pathlib import Path
from statistics import median

import torch
import triton
from board_order import cold_us
from kbench import Problem, Request, evaluate

WIDTH, ROWS, ROUNDS = 1024, range(64, 1088, 64), 50
PROBLEM = f"""
import torch

class Model(torch.nn.Module):
    def forward(self, a, b):
        return a @ b

def get_inputs(rows):
    return [torch.randn(n, {WIDTH}, dtype=torch.bfloat16) for n in (rows, {WIDTH})]

def get_init_inputs():
    return []
"""
SOLUTION = """
import torch, triton, triton.language as tl

TILES = [(32, 32, 4), (32, 64, 4), (64, 64, 4), (64, 128, 4), (128, 64, 4), (128, 128, 8)]

@triton.autotune([triton.Config({"M": m, "N": n}, num_warps=w) for m, n, w in TILES], key=["rows"])
@triton.jit
def product(a, b, c, rows, WIDTH: tl.constexpr, M: tl.constexpr, N: tl.constexpr):
    row = (tl.program_id(0) * M + tl.arange(0, M))[:, None]
    column = (tl.program_id(1) * N + tl.arange(0, N))[None, :]
    total = tl.zeros((M, N), tl.float32)
    for start in range(0, WIDTH, 64):
        k = start + tl.arange(0, 64)
        left = tl.load(a + row * WIDTH + k[None, :], row < rows, 0)
        total = tl.dot(left, tl.load(b + k[:, None] * WIDTH + column), total)
    tl.store(c + row * WIDTH + column, total, row < rows)

SEEN = set()

class ModelNew(torch.nn.Module):
    def forward(self, a, b):
        c, (rows, width) = torch.empty_like(a), a.shape
        product[lambda t: (triton.cdiv(rows, t["M"]), width // t["N"])](a, b, c, rows, width)
        if rows not in SEEN:
            SEEN.add(rows)
            print("chose", [rows, product.configs.index(product.best_config)])
        return c
"""


def judged(label, problem, source):
    began = time.monotonic()
    verdict = evaluate(Request.from_text(source, problem, device="cuda"))
    print(f"{label}: {verdict.status} in {time.monotonic() - began:.2f} s {verdict.seconds}")
    return verdict


def behind(tuned, choice, a, b):
    """Both choices are timed anew, in turns: the noise that picked one must not also judge it."""

    def once(config):
        grid = triton.cdiv(len(a), config.kwargs["M"]), WIDTH // config.kwargs["N"]
        return cold_us(tuned.fn[grid], a, b, c, len(a), WIDTH, **config.all_kwargs())

    c, pair = torch.empty_like(a), (tuned.configs[choice], tuned.best_config)
    ours, theirs = zip(*([once(config) for config in pair] for _ in range(ROUNDS)), strict=True)
    return median(ours) / median(theirs) - 1


def main():
    timed = [{"name": str(rows), "args": {"rows": rows}} for rows in ROWS]
    problem = Problem(name="product", source=PROBLEM, spec={"schema_version": 1, "timed": timed})
    judged("new problem", problem, f"{SOLUTION}# {time.time()}")
    source = f"{SOLUTION}# {time.time()}"
    log = judged("new solution", problem, source).log
    judged("sent again", problem, source)
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "solution.py")).write_text(SOLUTION)
        names, losses = runpy.run_path(str(path)), []
        for rows, choice in map(json.loads, re.findall(r"chose (.*)", log)):
            a, b = (torch.randn(n, WIDTH, device="cuda").bfloat16() for n in (rows, WIDTH))
            names["ModelNew"]()(a, b)
            losses.append(behind(names["product"], choice, a, b))
    print(f"Behind the choice of Triton {triton.__version__}:", *(f"{x:.1%}" for x in losses))


if __name__ == "__main__":
    main()
