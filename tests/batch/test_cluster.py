"""A real Ray cluster of two nodes, on the loopback interface."""

import contextlib
import importlib.util
import json
import secrets
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from batch import support
from judging import DEVICES
from kbench.storage import paths, store

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs Ray")
SOLUTIONS = 12


@contextlib.contextmanager
def two_nodes(monkeypatch, gpus):
    """The head's address, and a function that kills the second node."""
    with contextlib.ExitStack() as stack:
        # Not under tmp_path: Ray's sockets need a short path.
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        # Without this file, a head asks the clouds' metadata services where it is running.
        support.write(home / "ray_bootstrap_config.yaml", "provider: {type: local}\n")
        monkeypatch.setenv("KBENCH_CACHE", str(paths.cache_dir()))
        monkeypatch.setenv("KBENCH_IDLE", "5")
        monkeypatch.setenv("HOME", str(home))
        monkeypatch.setenv("RAY_TMPDIR", str(home))
        monkeypatch.setenv("RAY_AUTH_MODE", "token")
        monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
        monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        monkeypatch.setenv("RAY_USAGE_STATS_REPORT_URL", "")  # Else it reports that they are off.
        monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # Loopback only.
        monkeypatch.setenv("RAY_health_check_period_ms", "500")

        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        command = [sys.executable, Path(__file__).with_name("two_nodes.py"), str(gpus)]
        cluster = stack.enter_context(subprocess.Popen(command, **pipes))
        address = cluster.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        yield address, lambda: print(file=cluster.stdin, flush=True)


@pytest.mark.parametrize("device", DEVICES)
def test_a_batch_that_loses_a_node_ends_with_one_verdict_each(
    checkout, tmp_path, monkeypatch, device
):
    run = tmp_path / "run"
    for number in range(SOLUTIONS):
        support.sample(run, 1, number, support.solution("-x" if number % 2 else "x.relu()"))
    support.sample(run, 2, 0, f"import tilelang\n{support.solution()}")
    with two_nodes(monkeypatch, gpus=int(device == "cuda")) as (address, kill_second):
        command = support.command("eval", run, "--ray", address, "--check-only", "-j", 2, "--json")
        with subprocess.Popen(command, stdout=subprocess.PIPE) as batch:
            try:
                support.wait_for(lambda: len(store.find(run)) >= 4 or batch.poll() is not None)
                kill_second()
                tally = json.loads(batch.communicate(timeout=200)[0])
            finally:
                batch.kill()
    (unjudged,) = tally["not_judged"]
    assert (batch.returncode, "Back ends here" in unjudged["fault"]) == (2, True)
    assert tally["retries"] >= 1  # So the lost node did have work.
    assert {verdict.machine.device for verdict in support.verdicts(run)} == {device}
    found = sorted((v.solution.name, v.status) for v in support.verdicts(run))
    assert found == sorted(
        (f"level_1_problem_1_sample_{n}_kernel", "incorrect" if n % 2 else "correct")
        for n in range(SOLUTIONS)
    )


def test_an_address_without_a_cluster_is_named(checkout, tmp_path):
    support.sample(tmp_path / "run", 1, 0, support.solution())
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        done = support.kbench("eval", "run", "--ray", address)
    assert done.returncode == 2
    assert f"Cannot reach a Ray cluster at {address}" in done.stderr
