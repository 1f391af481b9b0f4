"""Which route real solutions take, and how long they build. It needs no GPU.

    python benchmarks/build_coverage.py FOLDER [--most 200] [--stock 3]

A solution that fails is built again the stock way, to see whether that accepts it.
"""

import argparse
import dataclasses
import re
import statistics
import sys
import uuid
from collections import Counter
from pathlib import Path

from kbench.build import BuildSpec, build, predict, toolchain, warm_up
from kbench.errors import MachineError


def unseen(spec: BuildSpec) -> BuildSpec:
    """The same build under another key. `functions` only serves messages."""
    return dataclasses.replace(spec, functions=(*spec.functions, uuid.uuid4().hex))


def measure(specs: list[BuildSpec], arch: str, seconds: list[float]) -> tuple[str, str]:
    """A solution's outcome and the reasons for it."""
    try:
        results = [build(unseen(spec), arch=arch, link=False) for spec in specs]
    except MachineError as error:
        return "needs what this machine lacks", str(error)
    reasons = " | ".join(result.reason for result in results)
    if failed := [spec for spec, result in zip(specs, results, strict=True) if not result.ok]:
        accepted = any(build(spec, arch=arch, link=False, stock=True).ok for spec in failed)
        return "WRONGLY FAILED" if accepted else "fails the stock build too", reasons
    seconds += [result.seconds for result in results]
    if any(result.path == "stock" for result in results):
        return "stock", reasons
    slower = re.search(r"unsplit|all headers|precompiled", reasons)
    return "fast, by a middle route" if slower else "fast", reasons


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="searched for Python files")
    parser.add_argument("--most", type=int, help="how many files to try, in order of name")
    parser.add_argument("--stock", type=int, default=0, help="how many stock builds to time")
    parser.add_argument("--arch", default="9.0")
    options = parser.parse_args()

    warm_up(options.arch)
    outcomes: Counter[str] = Counter()
    seconds: list[float] = []
    stock: list[float] = []
    for path in sorted(options.folder.rglob("*.py"))[: options.most]:
        specs = predict(path.read_text(encoding="utf-8"))
        outcome, why = measure(specs, options.arch, seconds) if specs else ("no build foreseen", "")
        outcomes[outcome] += 1
        if outcome != "fast":
            print(f"{path.relative_to(options.folder)}: {outcome}. {why}", flush=True)
        elif len(stock) < options.stock:
            stock.append(build(unseen(specs[0]), arch=options.arch, link=False, stock=True).seconds)

    print(toolchain())
    for outcome, count in outcomes.most_common():
        print(f"{count:5}  {outcome}")
    for name, times in (("builds", seconds), ("stock builds", stock)):
        if times:
            median, slowest = statistics.median(times), max(times)
            print(f"{len(times)} {name}: median {median:.2f} s, slowest {slowest:.2f} s")
    return int("WRONGLY FAILED" in outcomes)


if __name__ == "__main__":
    sys.exit(main())
