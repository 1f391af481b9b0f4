"""Start `kbench mcp`, and send a solution through `submit_kernel` with the official MCP client.

    python benchmarks/service_smoke.py add_rmsnorm solutions/add_rmsnorm/simple/solution.py

Prints the first lines of the reply. Exits with 0 if the solution passed.
"""

import argparse
import asyncio
import os
import sys
import time
from pathlib import Path

from mcp import Client, StdioServerParameters


async def submit(problem: str, solution: Path) -> bool:
    server = StdioServerParameters(
        command=sys.executable,
        args=["-m", "kbench", "mcp", "--problem", problem],
        env=dict(os.environ),
    )
    async with Client(server) as client:
        began = time.monotonic()
        result = await client.call_tool("submit_kernel", {"kernel_code": solution.read_text()})
    verdict = result.structured_content or {}
    print("\n".join(result.content[0].text.split("\n")[:12]))
    print(
        f"[{time.monotonic() - began:.1f} s, {len(result.model_dump_json().encode())} bytes, "
        f"card: {verdict.get('machine', {}).get('card')}, ranked: {verdict.get('ranked')}]"
    )
    return verdict.get("status") == "passed"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problem")
    parser.add_argument("solution", type=Path)
    arguments = parser.parse_args()
    sys.exit(0 if asyncio.run(submit(arguments.problem, arguments.solution)) else 1)
