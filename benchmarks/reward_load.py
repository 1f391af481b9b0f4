"""Many trainers' workers ask one `kbench serve` for rewards, and it is killed once on the way.

    python benchmarks/reward_load.py [--clients 64] [--replies 1000] [--mode check]

Each client is a process that calls `compute_score` with a problem's source. Afterwards each reply
is judged alone, without the server. Exits with 0 if each got one reward and at most one stored
run, and both agree with that.
"""

import argparse
import json
import logging
import random
import sys
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from kbench import Problem, Request, evaluate
from kbench.errors import MissingBackEnd
from kbench.storage import store
from kbench.training import compute_score, reward
from service_load import BAD_BUILD, MODULE, PROBLEM, Load

BODIES = ["x.relu()", "x.abs()", "x * 2", "x.exp()", "x.sum(1)"]
# (share, prelude, forward). Whether a body is right depends on the problem that is drawn with it.
MIX = [
    *((12, "", f"return {body}") for body in BODIES),
    (16, "", "return (x"),
    (8, "", "raise ValueError"),
    (4, "import os\n", "os.abort()"),
    (4, "", "return x.relu_()"),
    (5, "import tilelang\n", "return x"),
    (2, BAD_BUILD, "return x"),
    (1, "", "while True: pass"),
]


def draw(count: int) -> list[tuple[str, str]]:
    """Replies, no two alike, each with its problem."""
    rng, found = random.Random(0), []
    for number in range(count):
        ((_, prelude, forward),) = rng.choices(MIX, [share for share, *_ in MIX])
        own = [body for body in BODIES if forward == f"return {body}" and rng.random() < 0.6]
        code = prelude + MODULE.format("ModelNew", forward)
        problem = PROBLEM.replace("x.relu()", rng.choice(own or BODIES))
        found.append((f"Reply {number}:\n```python\n{code}```", problem))
    return found


def alone(reply: str, problem: str, options: dict) -> tuple[list[str], float]:
    request = Request.from_text(reply, Problem(name="p", source=problem), **options)
    try:
        verdict = evaluate(request)
    except MissingBackEnd:
        return [], 0.0
    return [verdict.status], reward(verdict)


def run(load: Load, clients: int, count: int, options: dict) -> bool:
    pairs, began = draw(count), time.monotonic()
    with ProcessPoolExecutor(clients) as pool:
        asked = {"server": load.url, "options": options}
        futures = [pool.submit(compute_score, "load", *pair, **asked) for pair in pairs]
        while sum(future.done() for future in futures) < count // 3:
            time.sleep(0.1)
        at_kill = load.ask("GET", "/health")
        load.kill()
        load.start()
        rewards = [future.result() for future in futures]
    seconds, stored = time.monotonic() - began, defaultdict(list)
    for folder in store.find(load.folder / "runs"):
        stored[(folder / store.SOURCE).read_text()].append(store.load(folder).status)
    expected = [alone(*pair, options) for pair in pairs]
    rows = list(zip(pairs, rewards, expected, strict=True))
    exact = {
        "rewards": len(rewards),
        "equal in status": sum(stored[pair[0]] == statuses for pair, _, (statuses, _) in rows),
        "equal in reward": sum(got == wanted for _, got, (_, wanted) in rows),
    }
    figures = {
        "statuses": Counter((statuses or ["no back end"])[0] for statuses, _ in expected),
        "open at the kill": at_kill["queued"] + at_kill["running"],
        "seconds": round(seconds),
    }
    print(json.dumps(exact | figures, indent=1))
    return set(exact.values()) == {count}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--replies", type=int, default=1000)
    parser.add_argument("--mode", choices=("check", "full"), default="check")
    given = parser.parse_args()
    logging.disable(logging.WARNING)
    options = {"device": "cpu", "mode": given.mode, "timeout": 5}
    with tempfile.TemporaryDirectory() as folder:
        # A queue shorter than the number of clients, so that some have to wait.
        load = Load(Path(folder), max(1, given.clients * 3 // 4), "--accept-problems")
        load.start()
        try:
            held = run(load, given.clients, given.replies, options)
        finally:
            load.kill()
    sys.exit(0 if held else 1)


if __name__ == "__main__":
    main()
