"""Seconds from `kbench submit` to a verdict, by stage, against a stock build in a fresh process.

python benchmarks/verdict_time.py SOLUTION=PROBLEM...

The cache starts empty. The first pair pays for the daemon and the precompiled header, and is
reported as the cold run; the others are unseen solutions with the daemon up, and are then submitted
again. The baseline only imports each solution, so it checks and times nothing.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor


def timed(*arguments: str, **environment: str) -> tuple[float, subprocess.CompletedProcess[str]]:
    start = time.monotonic()
    command, env = [sys.executable, *arguments], os.environ | environment
    done = subprocess.run(command, capture_output=True, text=True, env=env)
    return time.monotonic() - start, done


def submit(label: str, pair: str) -> float:
    solution, _, problem = pair.partition("=")
    seconds, done = timed("-m", "kbench", "submit", solution, "--problem", problem, "--json")
    verdict = json.loads(done.stdout or sys.exit(done.stderr))
    builds = [(build["path"], build["seconds"]) for build in verdict["builds"]]
    print(f"{label} {seconds:.2f} s {verdict['status']} {verdict['seconds']} {builds}", flush=True)
    return seconds


def stock(pair: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        program = f"import runpy; runpy.run_path({pair.partition('=')[0]!r})"
        seconds, done = timed("-c", program, TORCH_EXTENSIONS_DIR=folder)
    done.check_returncode()
    return seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", nargs="+", metavar="SOLUTION=PROBLEM")
    parser.add_argument("--baselines", type=int, default=3, help="stock builds, run side by side")
    parser.add_argument("--cache", help="use this cache instead of an empty one")
    args = parser.parse_args()
    first, *others = args.pairs
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as pool:
        os.environ |= {"KBENCH_CACHE": args.cache or scratch, "KBENCH_RUNS": f"{scratch}/runs"}
        baselines = pool.map(stock, others[: args.baselines])
        submit("cold  ", first)
        unseen = statistics.median(submit("unseen", pair) for pair in others)
        seen = statistics.median(submit("seen  ", pair) for pair in others)
        print(f"median: unseen {unseen:.2f} s, seen {seen:.2f} s", flush=True)
        if args.baselines:
            baseline = statistics.median(baselines)
            print(f"stock build {baseline:.1f} s, which is {baseline / unseen:.1f} times as long")
