"""Whether the fast build and the stock build give the same outputs and times, on a GPU.

python benchmarks/build_parity.py SOLUTION=PROBLEM...

Both get the same seed, so equal outputs show as equal errors against the reference in every case.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor

from kbench import Request, Verdict, evaluate


def judge(pair: str, **options: object) -> Verdict:
    solution, _, problem = pair.partition("=")
    return evaluate(Request.from_file(solution, problem, seed="parity", stock_only=True, **options))


def errors(verdict: Verdict) -> list[object]:
    return [case.outputs for case in verdict.cases if case.kind == "stock"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", nargs="+", metavar="SOLUTION=PROBLEM")
    pairs = parser.parse_args().pairs
    with ThreadPoolExecutor(len(pairs)) as pool:
        list(pool.map(lambda pair: judge(pair, stock_build=True, mode="compile"), pairs))
    for pair in pairs:
        fast, stock = judge(pair), judge(pair, stock_build=True)
        line = f"{fast.solution.name}: {fast.status} and {stock.status}, "
        line += "the same outputs" if errors(fast) == errors(stock) else "OTHER OUTPUTS"
        for a, b in zip(fast.timings, stock.timings, strict=False):
            quick, slow = a.solution.median_us, b.solution.median_us
            close = abs(quick - slow) <= max(2, 0.03 * slow)
            line += f", {quick:.1f} and {slow:.1f} µs" + ("" if close else " (APART)")
        print(line, flush=True)
