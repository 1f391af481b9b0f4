"""Run one program confined. Safe to call from threads, since the forks happen in a fresh Python."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

from kbench.errors import HarnessError
from kbench.sandbox import linux
from kbench.sandbox.host import available_guards
from kbench.sandbox.keeper import Finished, spawn
from kbench.sandbox.policy import Policy
from kbench.storage.paths import python_command


def run(
    argv: list[str],
    *,
    read: Sequence[Path] = (),
    write: Sequence[Path] = (),
    cwd: Path,
    env: Mapping[str, str] | None = None,
    timeout: float,
    enabled: bool = True,
) -> Finished:
    """Run `argv` with the folders in `read` and `write` added to the system's."""
    job = {
        "argv": argv,
        "read": [os.path.abspath(path) for path in read],
        "write": [os.path.abspath(path) for path in write],
        "cwd": os.path.abspath(cwd),
        "env": dict(env or {}),
        "timeout": timeout,
        "guards": sorted(available_guards() if enabled else {"limits"}),
        "caller": os.getpid(),
    }
    done = subprocess.run(
        python_command(launch),
        input=json.dumps(job),
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode:
        raise HarnessError(f"The sandbox for {argv[0]} failed: {done.stderr.strip()[-400:]}")
    return Finished(**json.loads(done.stdout))


def launch() -> None:
    linux.signal_on_parent_death(signal.SIGKILL)
    job = json.load(sys.stdin)
    if os.getppid() != job["caller"]:
        return
    policy = Policy(
        guards=frozenset(job["guards"]),
        read=tuple(map(Path, job["read"])),
        write=tuple(map(Path, job["write"])),
        env=job["env"],
    )

    def execute() -> None:
        os.chdir(job["cwd"])
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        os.execvp(job["argv"][0], job["argv"])

    process = spawn(policy, execute)
    process.await_start()
    finished = process.finish(patience=job["timeout"])
    process.close()
    json.dump(asdict(finished), sys.stdout)
