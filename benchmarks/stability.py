"""Whether verdicts on the same solution agree, alone on the card and in a full batch.

    python benchmarks/stability.py SETS/shapes [--count 10]

agent_sets.py writes the set. Its first solutions that are right get five verdicts each: one alone,
three in one batch, and another alone.
"""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean

from agent_sets import read_rows
from kbench import Request, Verdict, evaluate
from kbench.frontends.executor import JOBS_PER_GPU

AGREEMENT = 0.03  # From the mean.


def requests(folder: Path, **options: str) -> list[Request]:
    return [
        Request.from_text(
            row["solution"], folder / "problems" / row["problem"], name=row["name"], **options
        )
        for row in read_rows(folder)
    ]


def judged(label: str, wanted: list[Request], jobs: int) -> list[Verdict]:
    began = time.monotonic()
    with ThreadPoolExecutor(jobs) as pool:
        verdicts = list(pool.map(evaluate, wanted))
    print(f"{label}: {len(verdicts)} verdicts in {time.monotonic() - began:.0f} s", flush=True)
    return verdicts


def report(by_solution: list[list[Verdict]]) -> None:
    agreeing, holding = 0, 0
    for verdicts in by_solution:
        name = f"{verdicts[0].problem.name}/{verdicts[0].solution.name}"
        if failed := [verdict.summary for verdict in verdicts if not verdict.ok]:
            print(f"{name}: {failed[0]}")
            continue
        mean = fmean(verdict.speedup for verdict in verdicts)
        gaps = [verdict.speedup / mean - 1 for verdict in verdicts]
        held = sum(verdict.interval[0] <= mean <= verdict.interval[1] for verdict in verdicts)
        agreeing, holding = agreeing + (max(map(abs, gaps)) <= AGREEMENT), holding + held
        print(f"{name}: {mean:.3g}×", *(f"{gap:+.1%}" for gap in gaps), f"{held} intervals hold")
    total = sum(map(len, by_solution))
    print(f"{agreeing} of {len(by_solution)} agree; {holding} of {total} intervals hold the mean")


def main(folder: Path, count: int) -> None:
    checked = judged("checked", requests(folder, mode="check"), JOBS_PER_GPU)
    right = [r for r, verdict in zip(requests(folder), checked, strict=True) if verdict.ok][:count]
    verdicts = judged("alone", right, 1) + judged("batch", 3 * right, JOBS_PER_GPU)
    verdicts += judged("alone", right, 1)
    report([verdicts[place :: len(right)] for place in range(len(right))])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--count", type=int, default=10)
    main(**vars(parser.parse_args()))
