"""Verdicts per minute of `kbench eval` with fast builds and with stock builds, on the same cores.

    python benchmarks/batch_builds.py RUN_FOLDER --stock-count 16 -- --dataset PROBLEMS

No solution is in the cache. The server and the precompiled headers are ready beforehand, as they
are for all but the first minute of a real batch. What follows `--` goes to `kbench eval`.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from kbench import Request, build, evaluate


def measure(files: list[Path], scratch: Path, options: list[str]) -> dict:
    run = scratch / "run"
    run.mkdir(parents=True)
    for file in files:
        shutil.copy(file, run)
    evaluate(Request.from_text("", "add_rmsnorm"))  # Starts the server.
    command = [sys.executable, "-m", "kbench", "eval", str(run), "--json", *options]
    done = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    if not done.stdout:
        sys.exit(done.returncode)
    tally = json.loads(done.stdout)
    print(
        f"{scratch.name}: {tally['verdicts_per_minute']:.1f} verdicts per minute; "
        f"{tally['statuses']}, {len(tally['not_judged'])} not judged in {tally['seconds']:.0f} s",
        flush=True,
    )
    return tally


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("run", type=Path, help="a KernelBench run folder")
    parser.add_argument("--stock-count", type=int, help="build only this many, evenly spread")
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    args, options = parser.parse_args(sys.argv[1:split]), sys.argv[split + 1 :]
    files = sorted(args.run.glob("level_*_kernel.py"))
    count = min(args.stock_count or len(files), len(files))
    some = [files[index * len(files) // count] for index in range(count)]
    with tempfile.TemporaryDirectory() as scratch:
        os.chmod(scratch, 0o755)  # The sandbox's own user reads the cache.
        os.environ |= {"KBENCH_CACHE": f"{scratch}/cache", "KBENCH_IDLE": "30"}
        build.warm_up(None)
        fast = measure(files, Path(scratch, "fast"), options)
        # One job for each core, since a stock build mostly keeps a single core busy.
        jobs = ["--jobs", str(len(os.sched_getaffinity(0)))]
        stock = measure(some, Path(scratch, "stock"), [*options, "--stock-build", *jobs])
    print(f"{fast['verdicts_per_minute'] / stock['verdicts_per_minute']:.1f}× stock builds")


if __name__ == "__main__":
    main()
