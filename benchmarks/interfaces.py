"""What each interface adds to the judge's own time for a verdict, on a small and a large request.

    python benchmarks/interfaces.py [--device cuda]

The large one has 64 shapes and a source of 200 kB. The daemon and the servers run already.
"""

import argparse
import asyncio
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from unittest import mock

import httpx
from kbench import Request, evaluate, training
from mcp import Client, StdioServerParameters

ROUNDS = 5
SIZES = {"small": (1, 0), "large": (64, 200_000)}  # Shapes, and further characters of source.
KBENCH = [sys.executable, "-m", "kbench"]
MODEL = """import torch

class {}(torch.nn.Module):
    def forward(self, x):
        return x.relu()
"""
INPUTS = "def get_inputs(n): return [torch.randn(64, n)]\ndef get_init_inputs(): return []\n"


def write(folder: Path, shapes: int, characters: int) -> tuple[Path, Path]:
    (problem := folder / "relu").mkdir()
    (problem / "model.py").write_text(MODEL.format("Model") + INPUTS)
    timed = (f'[[timed]]\nname = "{n}"\nargs = {{ n = {n} }}\n' for n in range(64, 64 + shapes))
    (problem / "problem.toml").write_text("schema_version = 1\n" + "".join(timed))
    more = "".join(f"def unused_{n:05}(x):\n    return x + 1\n\n" for n in range(characters // 39))
    (solution := folder / "solution.py").write_text(MODEL.format("ModelNew") + more)
    return problem, solution


async def compare(problem: Path, solution: Path, device: str) -> None:
    options = ["--problem", str(problem), "--device", device, "--runs", f"{problem.parent}/runs"]
    code = solution.read_text()

    async def command() -> dict:
        return json.loads(
            subprocess.check_output([*KBENCH, "submit", solution, *options, "--json"])
        )

    async def python() -> dict:
        return evaluate(Request.from_text(code, problem, device=device)).model_dump()

    async def rest() -> dict:
        job = http.post("/v1/jobs", params={"wait": 600}, json={"kernel_code": code})
        return job.raise_for_status().json()["verdict"]

    async def mcp() -> dict:
        return (await client.call_tool("submit_kernel", {"kernel_code": code})).structured_content

    async def reward() -> dict:
        with mock.patch.object(training, "reward", wraps=training.reward) as scored:
            training.score(code, problem, options={"device": device})
        return scored.call_args.args[0].model_dump()

    async with contextlib.AsyncExitStack() as held:
        serve = [*KBENCH, "serve", *options, "--port", "0"]
        server = held.enter_context(subprocess.Popen(serve, stdout=subprocess.PIPE, text=True))
        held.callback(server.terminate)
        url = server.stdout.readline().split()[2]
        http = held.enter_context(httpx.Client(base_url=url, timeout=600))
        arguments = [*KBENCH[1:], "mcp", *options]
        tools = StdioServerParameters(command=KBENCH[0], args=arguments, env=dict(os.environ))
        client = await held.enter_async_context(Client(tools))
        for interface in (python, command, rest, mcp, reward):
            judged, added = [], []
            for _ in range(1 + ROUNDS):  # The first warms up.
                began = time.monotonic()
                verdict = await interface()
                assert verdict["status"] == "passed", verdict["summary"]
                judged.append(verdict["seconds"]["total"])
                added.append(time.monotonic() - began - judged[-1])
            print(f"  {interface.__name__}: {median(judged[1:]):.2f} + {median(added[1:]):.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    for name, size in SIZES.items():
        print(name, flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            os.chmod(scratch, 0o755)  # The sandbox's own user reads the problem.
            asyncio.run(compare(*write(Path(scratch), *size), device))
