"""Whether a batch survives being killed, and whether its time and memory stay flat.

python benchmarks/batch_soak.py [OPTIONS OF kbench eval]
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from kbench.client import launcher
from kbench.storage import store

SMALL, LARGE, SAMPLES = 20, 200, 10
MODEL = """import torch

class {name}(torch.nn.Module):
    def forward(self, x):
        return torch.tanh(x) * {factor}
"""
INPUTS = """
def get_inputs():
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


def start(run: Path) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", "kbench", "eval", str(run), "--json", *sys.argv[1:]]
    command += ["--dataset", str(run.parent / "problems")]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)


def server_megabytes() -> float:
    """The daemon is the oldest process that names its socket; the others are its forks."""
    found = subprocess.run(
        ["pgrep", "-of", launcher.address().name], capture_output=True, check=False
    )
    pages = Path(f"/proc/{int(found.stdout)}/statm").read_text().split()[1]
    return int(pages) * os.sysconf("SC_PAGE_SIZE") / 1e6


def measure(run: Path) -> str:
    batch = start(run)
    assert batch.stdout
    tally = json.loads(batch.stdout.read())
    peak = os.wait4(batch.pid, 0)[2].ru_maxrss / 1e3
    return (
        f"{tally['solutions']} solutions: {tally['seconds'] / tally['solutions']:.3f} s each, "
        f"peak {peak:.0f} MB in the batch and {server_megabytes():.0f} MB in the daemon"
    )


def survives(run: Path) -> bool:
    for share in (0.3, 0.6):
        batch = start(run)
        while len(store.find(run / "verdicts")) < share * LARGE and batch.poll() is None:
            time.sleep(0.5)
        batch.kill()
        print(f"exit {batch.wait()} after {len(store.find(run / 'verdicts'))} verdicts", flush=True)
    start(run).communicate()
    verdicts = [store.load(path) for path in store.find(run / "verdicts")]
    entries = sum(map(len, json.loads((run / "eval_results.json").read_text()).values()))
    names = {verdict.solution.name for verdict in verdicts}
    statuses = dict(Counter(verdict.status for verdict in verdicts))
    print(f"{len(verdicts)} verdicts {statuses} for {len(names)} solutions; {entries} results")
    return len(verdicts) == len(names) == entries == LARGE


def main() -> int:
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        measure(make(root, "warm-up", SAMPLES))
        for count in (SMALL, LARGE):
            print(measure(make(root, str(count), count)), flush=True)
        return int(not survives(make(root, "killed", LARGE)))


if __name__ == "__main__":
    sys.exit(main())
