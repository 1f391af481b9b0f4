"""Whether a batch's boards are in the order that a long side-by-side timing gives.

    cd SETS/agents && kbench eval solutions.jsonl --out RUN
    python benchmarks/board_order.py SETS/agents RUN

It runs the ranked solutions in this process, without a sandbox: each call has a cold L2, and is
timed by two events. It also counts the warnings, and the times below a roofline.
"""

import argparse
import itertools
import runpy
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch
from agent_sets import run_model
from kbench import Verdict, build
from kbench.formats.native import read_problem
from kbench.frontends.leaderboard import ranking
from kbench.schema import stats
from kbench.storage import store
from kbench.worker import extensions

ROUNDS, DRAWS, APART = 200, 4, 1.02
PAUSE_CYCLES = 1_600_000  # It hides the launches.


def library(claim: dict) -> str:
    arch = "{}.{}".format(*torch.cuda.get_device_capability())
    return str(build.build(build.BuildSpec.from_json(claim), arch=arch).library)


def cold_us(call: Callable[..., object], *arguments: object, **more: object) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.zeros(256 << 20, dtype=torch.uint8, device="cuda")  # It flushes L2.
    torch.cuda._sleep(PAUSE_CYCLES)
    start.record()
    call(*arguments, **more)
    end.record()
    end.synchronize()
    return 1e3 * start.elapsed_time(end)


def side_by_side(problem: Path, runs: list[Path]) -> list[float]:
    names = run_model(problem)
    sizes = read_problem(problem).timed[0].args
    draws = [[x.cuda() for x in names["get_inputs"](**sizes)] for _ in range(DRAWS)]
    models = []
    for run in runs:
        kind = runpy.run_path(str(run / "solution.py"), names)["ModelNew"]
        models.append(kind(*names["get_init_inputs"](**sizes)).cuda())
    times = defaultdict(list)
    inputs = [x.clone() for x in draws[0]]  # A graph may be captured for their addresses.
    for draw, model in itertools.product(draws * (ROUNDS // DRAWS), models):
        for x, values in zip(inputs, draw, strict=True):
            x.copy_(values)
        times[model].append(cold_us(model, *inputs))
    return [median(times[model]) for model in models]


def main(folder: Path, run: Path) -> None:
    extensions.install(library)
    torch.set_grad_enabled(False)
    passed: dict[Path, Verdict] = {p: v for p in store.find(run) if (v := store.load(p)).ok}
    boards, pairs = defaultdict(list), Counter()
    for path in sorted(passed, key=lambda path: stats.own_time(passed[path])):
        if passed[path].ranked:
            boards[passed[path].problem.name].append(path)
    for name, paths in sorted(boards.items()):
        judged = [stats.own_time(passed[path]) for path in paths]
        places = list(ranking.ranks((low, high) for _, low, high in judged))
        long = side_by_side(folder / "problems" / name, paths)
        print(name, *(f"{t[0]:.1f}/{us:.1f}" for t, us in zip(judged, long, strict=True)))
        for (above, first), (below, second) in itertools.combinations(
            zip(places, long, strict=True), 2
        ):
            if max(first, second) > APART * min(first, second):
                pairs["tied" if above == below else "right" if first < second else "wrong"] += 1
    print(f"Pairs that differ by over {APART - 1:.0%}: {dict(pairs)}")
    warned = [[f.code for f in v.feedback if f.level == "warning"] for v in passed.values()]
    print(f"{sum(map(bool, warned))} of {len(passed)} have a warning:", *itertools.chain(*warned))
    timings = [timing for verdict in passed.values() for timing in verdict.timings]
    floors = [t.solution.median_us < t.floor_us for t in timings if t.floor_us]
    print(f"{len(floors)} of {len(timings)} show a roofline, and {sum(floors)} are below it")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("run", type=Path)
    main(**vars(parser.parse_args()))
