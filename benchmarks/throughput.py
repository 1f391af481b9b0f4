"""Verdicts a minute of `kbench eval` on public solutions, beside another checkout of kbench.

    python benchmarks/throughput.py choose SETS --runs RUNS --leaderboard ASSETS
    python benchmarks/throughput.py run SETS/sweep --dataset KernelBench --against OTHER/harness

RUNS is `runs` of technoabsurdist/KernelBench at 9202a5c, and ASSETS is `docs/assets` of
ScalingIntelligence/KernelBenchLeaderboard at 97eb76e. `choose` writes:

sweep        60 problems with one solution that KernelBench calls correct, spread evenly.
samples      8 problems with 8 solutions each, right and wrong as they come.
correct      All that KernelBench calls correct.
older.jsonl  One solution for each problem of ASSETS, whose sizes are older and smaller.

agent_sets.py writes more sets.

`run` starts with no solution in the cache, but with the daemon and the precompiled headers ready.
"""

import argparse
import itertools
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import kbench
from kbench import Verdict
from kbench.storage import store

READY = "from kbench import *; import kbench.build as b; b.warm_up(None)"
START = "from kbench import *; evaluate(Request.from_text('', 'add_rmsnorm'))"
QUICK_S = 2


def spread(items: list, count: int) -> list:
    return [items[index * len(items) // count] for index in range(min(count, len(items)))]


def choose(args: argparse.Namespace) -> None:
    every, correct, older = defaultdict(list), defaultdict(list), []
    for file in sorted(args.runs.glob("*/*_kernel.py")):
        level, problem = re.search(r"level(\d).*/.*problem_(\d+)", str(file)).groups()
        results = file.with_name("eval_results.json")
        every[int(level), int(problem)].append(file)
        if results.exists() and json.loads(results.read_text()).get(problem, {}).get("correctness"):
            correct[int(level), int(problem)].append(file)
    for title, entries in json.loads((args.leaderboard / "data.json").read_text()).items():
        key = tuple(map(int, re.match(r"Level (\d): (\d+)", title).groups()))
        files = [args.leaderboard / "solutions" / f"{entry['file']}.py" for entry in entries]
        every[key] += (files := list(filter(Path.exists, files)))
        problem = args.leaderboard / "problems" / "l{}_p{}.py".format(*key)
        for file in files[:1]:
            row = {"problem": problem.stem, "problem_source": problem.read_text()}
            older.append(json.dumps(row | {"solution": file.read_text()}) + "\n")
    plenty = sorted(key for key, files in every.items() if len(files) >= 8)
    sets = {
        "sweep": {key: correct[key][:1] for key in spread(sorted(correct), 60)},
        "samples": {key: every[key][:8] for key in spread(plenty, 8)},
        "correct": correct,
    }
    for name, chosen in sets.items():
        (folder := args.sets / name).mkdir(parents=True)
        for (level, problem), files in chosen.items():
            for sample, file in enumerate(files):
                copy = folder / f"level_{level}_problem_{problem}_sample_{sample}_kernel.py"
                copy.write_bytes(file.read_bytes())
        print(f"{name}: {len(chosen)} problems, {sum(map(len, chosen.values()))} solutions")
    (args.sets / "older.jsonl").write_text("".join(older))


def python(harness: Path, cache: Path, *arguments: str, **options) -> subprocess.Popen:
    path = os.pathsep.join([str(harness.absolute()), os.environ.get("PYTHONPATH", "")])
    env = os.environ | {"PYTHONPATH": path, "KBENCH_CACHE": str(cache.absolute())}
    return subprocess.Popen([sys.executable, *arguments], env=env, **options)


def longest_stall(verdicts: list[Verdict]) -> float:
    """The longest time without any verdict, for which an evaluation of `QUICK_S` was waiting."""
    ends, longest = sorted(verdict.created.timestamp() for verdict in verdicts), 0.0
    for verdict in verdicts:
        end, total = verdict.created.timestamp(), verdict.seconds["total"]
        if total - verdict.seconds["queue"] <= QUICK_S:
            moments = [end - total, *(other for other in ends if end - total < other <= end)]
            longest = max(longest, *(b - a for a, b in itertools.pairwise(moments)))
    return longest


def judge(harness: Path, cache: Path, out: Path, args: argparse.Namespace) -> dict[str, Verdict]:
    python(harness, cache, "-c", START, cwd=harness.parent).wait()  # There its own problems lie.
    source = ["solutions.jsonl"] if args.dataset is None else [".", "--dataset", str(args.dataset)]
    command = ["-m", "kbench", "eval", *source, "--out", str(out.absolute()), "--json"]
    began = time.monotonic()
    batch = python(harness, cache, *command, cwd=args.run, stdout=subprocess.DEVNULL)
    try:
        batch.wait(args.deadline)
    except subprocess.TimeoutExpired:
        batch.send_signal(signal.SIGINT)
    seconds = time.monotonic() - began
    batch.wait()
    python(harness, cache, "-m", "kbench", "stop", stdout=subprocess.DEVNULL).wait()
    verdicts = [store.load(folder) for folder in store.find(out)]
    statuses = dict(Counter(verdict.status for verdict in verdicts))
    rate = 60 * len(verdicts) / seconds
    print(f"{harness}: {rate:.1f} verdicts a minute; {statuses} in {seconds:.0f} s", flush=True)
    stages = sum((Counter(verdict.seconds) for verdict in verdicts), Counter())
    print("  mean seconds:", {name: round(s / len(verdicts), 1) for name, s in stages.items()})
    print(f"  a quick one waited through at most {longest_stall(verdicts):.0f} s without a verdict")
    return {f"{verdict.problem.name}/{verdict.solution.name}": verdict for verdict in verdicts}


def compare(ours: dict[str, Verdict], theirs: dict[str, Verdict]) -> None:
    names, same, close, timed = sorted(ours.keys() & theirs.keys()), 0, 0, 0
    for name in names:
        a, b = ours[name], theirs[name]
        same += a.status == b.status
        if a.status != b.status:
            print(f"{name}: {a.status} against {b.status}: {(b if a.ok else a).summary[:300]}")
        elif a.ok and max(a.speedup, b.speedup) > 0.5:
            overlap = a.interval[0] <= b.interval[1] and b.interval[0] <= a.interval[1]
            agree = overlap or abs(a.speedup / b.speedup - 1) <= 0.03
            timed, close = timed + 1, close + agree
            if not agree:
                print(f"{name}: {a.speedup:.3f}× against {b.speedup:.3f}×")
    print(
        f"{same} of {len(names)} statuses are the same; {close} of {timed} speedups above 0.5 agree"
    )


def run(args: argparse.Namespace) -> None:
    harnesses = [Path(kbench.__file__).parents[1], *filter(None, [args.against])]
    with tempfile.TemporaryDirectory() as scratch:
        os.chmod(scratch, 0o755)  # The sandbox's own user reads the cache.
        work = args.keep or Path(scratch)
        caches = [work / f"cache-{number}" for number in range(len(harnesses))]
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda *place: python(*place, "-c", READY).wait(), harnesses, caches))
        outs = [work / f"{args.run.name}-{number}" for number in range(len(harnesses))]
        results = [judge(*place, args) for place in zip(harnesses, caches, outs, strict=True)]
    if args.against:
        compare(*results)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    (chooser := commands.add_parser("choose")).set_defaults(command=choose)
    chooser.add_argument("sets", type=Path)
    chooser.add_argument("--runs", type=Path, required=True)
    chooser.add_argument("--leaderboard", type=Path, required=True)
    (runner := commands.add_parser("run")).set_defaults(command=run)
    runner.add_argument("run", type=Path)
    runner.add_argument("--dataset", type=lambda path: Path(path).absolute())
    runner.add_argument("--against", type=Path, help="the harness folder of another checkout")
    runner.add_argument("--deadline", type=float, help="seconds for each batch")
    runner.add_argument("--keep", type=Path, help="keep the caches and verdicts in this folder")
    arguments = parser.parse_args()
    arguments.command(arguments)
