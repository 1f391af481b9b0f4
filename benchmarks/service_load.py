"""Many clients send mixed submissions to a `kbench serve`, which is killed once on the way.

    python benchmarks/service_load.py [--clients 32] [--submissions 300]

Exits with 0 if each accepted job has one verdict of the expected status, in its reply and among
the stored runs, and health answered every time that the server was up.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
from kbench.storage import store

MODULE = "import torch\nclass {}(torch.nn.Module):\n    def forward(self, x):\n        {}\n"
PROBLEM = MODULE.format("Model", "return x.relu()") + (
    "def get_inputs():\n    return [torch.randn(32, 64)]\ndef get_init_inputs():\n    return []\n"
)
BAD_BUILD = (
    "from torch.utils.cpp_extension import load_inline\nload_inline('m', 'int f() { x; }')\n"
)
RIGHT = MODULE.format("ModelNew", "return x.clamp(min=0)")
# (share, expected status, source, options)
MIX = [
    (10, "passed", RIGHT, {}),
    (15, "correct", f"```python\n{RIGHT}```", {"mode": "check"}),
    (20, "incorrect", MODULE.format("ModelNew", "return x.abs()"), {"mode": "check"}),
    (25, "invalid", MODULE.format("ModelNew", "return (x"), {}),
    (10, "runtime_error", MODULE.format("ModelNew", "raise ValueError"), {"mode": "check"}),
    (5, "runtime_error", MODULE.format("ModelNew", "__import__('os').abort()"), {"mode": "check"}),
    (10, "compiled", RIGHT, {"mode": "compile"}),
    (3, "compile_error", BAD_BUILD + RIGHT, {"mode": "compile"}),
    (2, "timeout", MODULE.format("ModelNew", "while True: pass"), {"mode": "check", "timeout": 1}),
]


class Load:
    def __init__(self, folder: Path, capacity: int, problems: str = "-p relu.py") -> None:
        self.folder, self.port = folder, 0
        self.options = f"{problems} --device cpu --runs runs --queue {capacity}"
        self.http = httpx.Client(timeout=60, limits=httpx.Limits(max_keepalive_connections=0))
        self.life = 0  # Odd while the server is up.
        self.events: list[str] = []
        self.health_s: list[float] = []
        self.over = threading.Event()

    def start(self) -> None:
        options = f"{self.options} --port {self.port}"
        command = [sys.executable, "-m", "kbench", "serve", *options.split()]
        self.server = subprocess.Popen(command, cwd=self.folder, stdout=subprocess.PIPE, text=True)
        self.url = self.server.stdout.readline().split()[2]
        self.port = httpx.URL(self.url).port
        self.up = time.monotonic()
        self.life += 1

    def kill(self) -> None:
        self.life += 1
        self.server.kill()
        self.server.wait()

    def watch_health(self) -> None:
        while not self.over.wait(0.1):
            life, began = self.life, time.monotonic()
            try:
                self.http.get(f"{self.url}/health", timeout=5).raise_for_status()
                self.health_s.append(time.monotonic() - began)
            except httpx.HTTPError as error:
                if life % 2 and life == self.life:
                    self.events.append("health failed")
                    print(f"health: {error!r}, {began - self.up:.1f} s after the start", flush=True)

    def ask(self, method: str, path: str, **parts: object) -> dict:
        while not self.over.is_set():
            try:
                response = self.http.request(method, self.url + path, **parts)
            except httpx.TransportError:
                self.events.append("connection lost")
                time.sleep(0.5)
                continue
            if response.status_code != 429:
                return response.raise_for_status().json()
            self.events.append("429")
            time.sleep(int(response.headers["Retry-After"]))
        raise RuntimeError("The run is over.")

    def submit(self, number: int, source: str, options: dict) -> dict:
        """Odd numbers wait for their verdict, and even ones poll."""
        job = self.ask(
            "POST",
            f"/v1/jobs?wait={30 * (number % 2)}",
            json={"kernel_code": source, "name": f"n{number}", **options},
            headers={"Idempotency-Key": str(number)},
        )
        while job["state"] in ("queued", "running"):
            job = self.ask("GET", f"/v1/jobs/{job['id']}?wait=5")
        return job


def run(load: Load, clients: int, submissions: int) -> bool:
    plan = random.Random(0).choices(MIX, [share for share, *_ in MIX], k=submissions)
    began = time.monotonic()
    threading.Thread(target=load.watch_health, daemon=True).start()
    with ThreadPoolExecutor(clients) as pool:
        try:
            futures = [pool.submit(load.submit, n, *kind[2:]) for n, kind in enumerate(plan)]
            while sum(future.done() for future in futures) < submissions // 3:
                time.sleep(0.1)
            at_kill = load.ask("GET", "/health")
            load.kill()
            load.start()
            jobs = [future.result() for future in futures]
            again = [load.ask("GET", f"/v1/jobs/{job['id']}") for job in jobs]
        finally:
            load.over.set()
    verdicts = [job["verdict"] or {} for job in jobs]
    stored = [store.load(folder) for folder in store.find(load.folder / "runs")]
    copies, ids = Counter(v.solution.name for v in stored), {v.id for v in stored}
    exact = {
        "distinct jobs": len({job["id"] for job in jobs}),
        "with the expected status": sum(
            v.get("status") == kind[1] for v, kind in zip(verdicts, plan, strict=True)
        ),
        "unchanged at the end": sum(a == b for a, b in zip(jobs, again, strict=True)),
        "stored exactly once": sum(
            copies[f"n{n}"] == 1 and v.get("id") in ids for n, v in enumerate(verdicts)
        ),
    }
    events, health = Counter(load.events), sorted(load.health_s)
    figures = {
        "statuses": Counter(v.get("status") for v in verdicts),
        "open at the kill": {key: at_kill[key] for key in ("queued", "running")},
        "events": events,
        "health": {
            "answered": len(health),
            "failed": events["health failed"],
            "median ms": round(1000 * health[len(health) // 2]),
            "longest ms": round(1000 * health[-1]),
        },
        "seconds": round(time.monotonic() - began),
    }
    print(json.dumps(exact | figures, indent=1))
    return set(exact.values()) == {submissions} and not events["health failed"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--submissions", type=int, default=300)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "relu.py").write_text(PROBLEM)
        # A queue shorter than the number of clients, so that some are turned away.
        load = Load(Path(folder), capacity=max(1, arguments.clients * 3 // 4))
        load.start()
        try:
            held = run(load, arguments.clients, arguments.submissions)
        finally:
            load.kill()
    sys.exit(0 if held else 1)


if __name__ == "__main__":
    main()
