"""Build leaderboards of up to 10,000 copies of one stored run, with one damaged file among them.

    python benchmarks/leaderboard_scale.py RUN [--sizes 1250 2500 5000 10000] [--problems 4]

RUN is the folder of a ranked verdict. Few problems make long boards, which is the harder case.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from kbench.formats import folders
from kbench.storage import store


def copy(run: Path, runs: Path, count: int, problems: int) -> Path:
    """Returns the one further file, which is cut short."""
    original, source = store.load(run), folders.stored_source(run).encode()
    assert original.speedup and original.interval, f"{run} was not timed"
    verdict, chance = original.model_copy(deep=True), random.Random(0)
    for number in range(count + 1):
        factor = chance.lognormvariate(0, 1)
        verdict.id = verdict.solution.name = f"copy{number:06}"
        verdict.problem.name = f"problem{number % problems}"
        verdict.speedup = original.speedup * factor
        verdict.interval = (original.interval[0] * factor, original.interval[1] * factor)
        folder = runs / verdict.id
        folder.mkdir(parents=True)
        (folder / store.VERDICT).write_text(verdict.model_dump_json())
        (folder / store.SOURCE).write_bytes(source)
    damaged = runs / f"copy{count // 2:06}" / store.VERDICT
    os.truncate(damaged, 500)
    return damaged


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run", type=Path)
    parser.add_argument("--sizes", type=int, nargs="+", default=[1250, 2500, 5000, 10000])
    parser.add_argument("--problems", type=int, default=4)
    arguments = parser.parse_args()
    print("verdicts  wall s  CPU s  CPU ms each  pages  damaged file named")
    for count in arguments.sizes:
        with tempfile.TemporaryDirectory() as folder:
            runs, out = Path(folder, "runs"), Path(folder, "site")
            damaged = copy(arguments.run, runs, count, arguments.problems)
            command = [sys.executable, "-m", "kbench", "leaderboard", "--stored", "--json"]
            command += ["--runs", str(runs), "--out", str(out)]
            start, used = time.monotonic(), sum(os.times()[2:4])
            done = subprocess.run(command, capture_output=True, text=True, check=True)
            wall, used = time.monotonic() - start, sum(os.times()[2:4]) - used
            named = str(damaged) in done.stderr and len(json.loads(done.stdout)["skipped"]) == 1
            pages = len(list(out.glob("verdicts/*.html")))
            each = 1000 * used / count
            print(f"{count:8}  {wall:6.1f}  {used:5.1f}  {each:11.2f}  {pages:5}  {named}")


if __name__ == "__main__":
    main()
