"""Judge problems with their own reference as the solution. Every one should pass.

    python benchmarks/problem_sweep.py --dataset KernelBench level1/19 level1/23 level2:7 level3:5

`level2` stands for the whole level, and `level2:7` for every seventh problem of it. With `--load`,
nothing is judged: each model and its inputs are only made, on the meta device.
"""

import argparse
import itertools
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import kbench
from kbench.errors import Cancelled, KbenchError
from kbench.formats import catalog, datasets, replies, starter
from kbench.storage import store


def expand(wanted: list[str]) -> list[str]:
    """The arguments take turns, so that a deadline leaves every level covered."""
    groups = []
    for item in wanted:
        level, _, step = item.partition(":")
        members = [name for name in catalog.names() if name.startswith(f"{level}/")]
        groups.append(members[:: int(step or 1)] or [item])
    turns = itertools.chain.from_iterable(itertools.zip_longest(*groups))
    return list(dict.fromkeys(filter(None, turns)))


def judge(name: str, args: argparse.Namespace, cancel: threading.Event) -> tuple[str, str]:
    if cancel.is_set():
        return "not reached", ""
    try:
        problem = catalog.load(name)
        keys = ("mode", "device", "rules", "precision", "backward")
        options = {key: getattr(args, key) for key in keys}
        request = kbench.Request.from_text(starter.solution_for(problem), problem, **options)
        verdict = kbench.evaluate(request, cancel=cancel)
    except Cancelled:
        return "not reached", "cut off by the deadline"
    except KbenchError as error:
        return type(error).__name__, str(error)[-600:]
    if args.out:
        store.save(verdict, request.source, args.out / "verdicts")
    seconds = verdict.seconds.get("total", 0) - verdict.seconds.get("queue", 0)
    notes = [f"{seconds:.1f} s", f"{verdict.speedup:.3f}×" if verdict.speedup else ""]
    notes += [item.code for item in verdict.feedback if item.code != "cpu"]
    notes += [f"{case.name}: {case.note}" for case in verdict.cases if case.note][:2]
    return verdict.status, "; ".join(filter(None, notes + [verdict.summary] * (not verdict.ok)))


def load(name: str, *_: object) -> tuple[str, str]:
    import torch

    try:
        problem = catalog.load(name)
        replies.extract(starter.solution_for(problem))
        names: dict = {"__name__": "problem"}
        exec(compile(problem.source, name, "exec"), names)
        try:
            with torch.device("meta"):
                model = names["Model"](*names["get_init_inputs"]())
        except RuntimeError:  # A constructor that reads a tensor's values needs real ones.
            model = names["Model"](*names["get_init_inputs"]())
        with torch.device("meta"):
            tensors = [x for x in names["get_inputs"]() if isinstance(x, torch.Tensor)]
    except Exception as error:
        return type(error).__name__, str(error)[:300]
    inputs, weights = (sum(x.nbytes for x in xs) / 1e9 for xs in (tensors, model.parameters()))
    return "loaded", f"inputs {inputs:.2f} GB, weights {weights:.2f} GB"


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("problems", nargs="+")
    parser.add_argument("--dataset", type=Path, action="append")
    parser.add_argument("--mode", choices=("full", "check"), default="full")
    parser.add_argument("--device", choices=("auto", "cpu", "cuda"), default="auto")
    parser.add_argument("--rules", choices=("kbench", "kernelbench"), default="kbench")
    parser.add_argument("--precision", default="native")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--deadline", type=float, help="give up after this many seconds")
    parser.add_argument("--out", type=Path, help="store the verdicts in this run folder")
    parser.add_argument("--backward", action="store_true")
    parser.add_argument("--load", action="store_true")
    args = parser.parse_args()
    datasets.use(args.dataset)

    began, cancel, counts = time.monotonic(), threading.Event(), Counter[str]()
    if args.deadline:
        timer = threading.Timer(args.deadline, cancel.set)
        timer.daemon = True
        timer.start()
    work, jobs = (load, 1) if args.load else (judge, args.jobs)
    with ThreadPoolExecutor(jobs) as pool:
        futures = {pool.submit(work, name, args, cancel): name for name in expand(args.problems)}
        try:
            for future in as_completed(futures):
                status, detail = future.result()
                counts[status] += 1
                print(f"{futures[future]:12} {status:14} {' '.join(detail.split())}", flush=True)
        finally:
            cancel.set()
    totals = ", ".join(f"{count} {status}" for status, count in counts.most_common())
    print(f"{totals}, in {time.monotonic() - began:.0f} s")
    return int(bool(counts.keys() - {"passed", "correct", "loaded"}))


if __name__ == "__main__":
    sys.exit(main())
