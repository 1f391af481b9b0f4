"""Whether memory, descriptors and processes stay flat in a batch, and whether it survives kills.

python benchmarks/batch_soak.py [--count 2000] [OPTIONS OF kbench eval]

It starts a daemon of its own, so nothing else of kbench should use the card meanwhile.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from statistics import median

import psutil
from kbench.client import launcher
from kbench.storage import store

SAMPLES, KILLED, PARTS = 10, 100, 4
EXPECTED = ["right"] * 7 + ["incorrect", "incorrect", "invalid"]
MODEL = """import torch

class {name}(torch.nn.Module):
    def forward(self, x):
        return torch.tanh(x) * {factor}
"""
INPUTS = """
def get_inputs():
    open("/proc/self/comm", "w").write("reference")
    return [torch.randn(256, 256)]

def get_init_inputs():
    return []
"""


def make(root: Path, name: str, count: int) -> Path:
    """Of each problem's ten samples, seven are right, two are wrong and one is not Python."""
    run, level = root / name, root / "problems" / "level1"
    run.mkdir()
    level.mkdir(parents=True, exist_ok=True)
    for problem in range(1, count // SAMPLES + 1):
        (level / f"{problem}_Tanh.py").write_text(
            MODEL.format(name="Model", factor=problem) + INPUTS
        )
        for sample, factor in enumerate([problem] * 7 + [-1, 0.5, "("]):
            file = run / f"level_1_problem_{problem}_sample_{sample}_kernel.py"
            file.write_text(MODEL.format(name="ModelNew", factor=factor))
    return run


def start(run: Path, options: list[str]) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", "kbench", "eval", str(run), "--json", *options]
    command += ["--dataset", str(run.parent / "problems")]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def done(run: Path) -> int:
    return len(store.find(run / "verdicts"))


def family() -> list[psutil.Process]:
    """The daemon, which is the oldest process that names its socket, and then its descendants."""
    address = launcher.address().name
    named = [p for p in psutil.process_iter(["cmdline"]) if address in str(p.info["cmdline"])]
    daemon = min(named, key=psutil.Process.create_time)
    return [daemon, *daemon.children(recursive=True)]


def judges() -> list[psutil.Process]:
    """Of the daemon's children, only they talk to clients on threads."""
    return [child for child in family()[0].children() if child.num_threads() > 1]


def usage(batch: subprocess.Popen[bytes]) -> tuple[float, ...]:
    everyone, lasting = family(), [family()[0], *judges()]
    megabytes = sum(process.memory_info().rss for process in lasting) / 1e6
    descriptors = sum(process.num_fds() for process in lasting)
    return psutil.Process(batch.pid).memory_info().rss / 1e6, megabytes, descriptors, len(everyone)


def soak(run: Path, count: int, options: list[str]) -> bool:
    batch, parts, began = start(run, options), [[] for _ in range(PARTS + 1)], time.monotonic()
    while batch.poll() is None:
        with contextlib.suppress(psutil.Error, ValueError):
            parts[PARTS * done(run) // count].append(usage(batch))
        time.sleep(max(count / 1000, 0.5))
    print(f"{count} solutions in {time.monotonic() - began:.0f} s. Medians of each quarter:")
    print("MB of the batch | MB of daemon and judges | their descriptors | processes")
    for samples in filter(None, parts[:PARTS]):
        print(" | ".join(f"{median(column):.0f}" for column in zip(*samples, strict=True)))
    return is_whole(run, count)


def survives(run: Path, options: list[str]) -> bool:
    victims: dict[str, Callable[[], list]] = {
        "the reference workers": lambda: [p for p in family() if p.name() == "reference"],
        "a judge": lambda: judges()[:1],
        "the daemon": lambda: family()[:1],
        "the batch": lambda: [batch],
    }
    batch = start(run, options)
    for number, (name, find) in enumerate(victims.items(), 1):
        while done(run) < number * KILLED // (len(victims) + 1) and batch.poll() is None:
            time.sleep(0.1)
        for process in (found := find()):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        print(f"killed {name} ({len(found)}) after {done(run)} verdicts", flush=True)
    batch.wait()
    start(run, options).wait()
    return is_whole(run, KILLED)


def is_whole(run: Path, count: int) -> bool:
    verdicts = [store.load(path) for path in store.find(run / "verdicts")]
    entries = sum(map(len, json.loads((run / "eval_results.json").read_text()).values()))
    names = {verdict.solution.name for verdict in verdicts}
    statuses = Counter("right" if verdict.ok else verdict.status for verdict in verdicts)
    print(f"{len(verdicts)} verdicts {dict(statuses)} for {len(names)} solutions", flush=True)
    return len(names) == entries == count and statuses == Counter(EXPECTED * (count // SAMPLES))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--count", type=int, default=2000, help=f"a multiple of {SAMPLES}")
    args, others = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["KBENCH_LOCKS"], root = scratch, Path(scratch)
        try:
            flat = soak(make(root, "long", args.count), args.count, others)
            sys.exit(not (survives(make(root, "killed", KILLED), others) and flat))
        finally:
            launcher.stop()
