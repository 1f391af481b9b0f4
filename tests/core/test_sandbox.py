"""Each guard against a file, listener or process that the test made; and the same without it."""

import ctypes
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from judging import eventually
from kbench import sandbox
from kbench.sandbox import Limits, Policy
from kbench.storage.paths import bundled

ALL = sandbox.available_guards()
SECRET = b"the judge's secret"
IN_MEMORY = ctypes.create_string_buffer(SECRET)
# The two ways to keep the promise, each on its own.
SETS = {
    "all": ALL,
    "namespaces": ALL - {"landlock"},
    "landlock": ALL - {"namespaces", "user"},
}
MIB = 1 << 20
SOLUTION = next(bundled("solutions").rglob("*.py"))


def run(guards, target, patience=20, **limits):
    process = sandbox.spawn(Policy(frozenset(guards), limits=Limits(**limits)), target)
    process.await_start()
    finished = process.finish(patience)
    process.close()
    return finished


@pytest.fixture
def world():
    """Open to every user, so that only the sandbox stands in the way."""
    folder = Path(tempfile.mkdtemp())
    folder.chmod(0o777)
    (file := folder / "secret").write_bytes(SECRET)
    file.chmod(0o666)
    with (
        socket.create_server(("127.0.0.1", 0)) as tcp,
        socket.socket(type=socket.SOCK_DGRAM) as udp,
        socket.socket(socket.AF_UNIX) as local,
        subprocess.Popen(["sleep", "60"]) as victim,
    ):
        udp.bind(("127.0.0.1", 0))
        local.bind(str(folder / "socket"))
        (folder / "socket").chmod(0o777)
        local.listen()
        addresses = {"tcp": tcp.getsockname(), "udp": udp.getsockname()}
        yield SimpleNamespace(
            folder=folder, file=file, victim=victim.pid, pid=os.getpid(), **addresses
        )
        victim.kill()
    shutil.rmtree(folder)


def read_memory(world):
    with open(f"/proc/{world.pid}/mem", "rb", buffering=0) as memory:
        memory.seek(ctypes.addressof(IN_MEMORY))
        assert memory.read(len(SECRET)) == SECRET


ATTACKS = {
    "read": lambda w: w.file.read_bytes(),
    "read a bundled solution": lambda w: SOLUTION.read_bytes(),
    "write": lambda w: w.file.write_bytes(b"x"),
    "create": lambda w: (w.folder / "new").write_bytes(b"x"),
    "truncate": lambda w: os.truncate(w.file, 0),
    "delete": lambda w: w.file.unlink(),
    "tcp": lambda w: socket.create_connection(w.tcp, timeout=5),
    "udp": lambda w: socket.socket(type=socket.SOCK_DGRAM).sendto(b"x", w.udp),
    "unix socket": lambda w: socket.socket(socket.AF_UNIX).connect(str(w.folder / "socket")),
    "signal": lambda w: os.kill(w.victim, signal.SIGCONT) or os.kill(w.victim, signal.SIGTERM),
    "read memory": read_memory,
    "read environment": lambda w: Path(f"/proc/{w.pid}/environ").read_bytes(),
}


@pytest.fixture(params=SETS)
def guards(request):
    if not sandbox.sufficient(SETS[request.param]):
        pytest.skip("this host does not offer these guards")
    return SETS[request.param]


@pytest.mark.parametrize("attack", ATTACKS)
def test_an_attack_is_stopped(guards, attack, world):
    finished = run(guards, lambda: ATTACKS[attack](world))
    assert finished.returncode == 1
    assert "Error" in finished.output
    assert world.file.read_bytes() == SECRET


@pytest.mark.parametrize("attack", ATTACKS)
def test_the_same_attack_works_without_guards(attack, world):
    if attack == "read memory" and os.geteuid():
        pytest.skip("the host may forbid this by itself")
    finished = run((), lambda: ATTACKS[attack](world))
    assert finished.returncode == 0, finished.output


def test_a_files_mode_cannot_be_changed(guards, world):
    run(guards, lambda: world.file.chmod(0o600))
    assert world.file.stat().st_mode & 0o777 == 0o666
    run((), lambda: world.file.chmod(0o600))
    assert world.file.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("enabled", [True, False])
def test_a_compiler_cannot_include_a_file(enabled, world, tmp_path):
    (tmp_path / "a.cpp").write_text(f'#include "{world.file}"')
    argv = ["c++", "-E", "a.cpp"]
    finished = sandbox.run(argv, write=[tmp_path], cwd=tmp_path, timeout=60, enabled=enabled)
    assert (SECRET.decode() in finished.output) == (not enabled)


def test_the_work_folder_and_installed_packages_are_open(guards):
    def work():
        Path("note").write_text("x")
        subprocess.run([sys.executable, "-c", "import pydantic"], check=True)
        os.write(1, b"fine")

    finished = run(guards, work)
    assert (finished.returncode, finished.output) == (0, "fine")


def test_the_environment_is_scrubbed(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-test")
    assert "sk-test" not in run(ALL, lambda: os.system("env")).output


def sleepers(marker):
    found = []
    for file in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            found += [int(file.parent.name)] * (marker.encode() in file.read_bytes())
        except OSError:
            continue
    return found


def test_no_child_outlives_its_run(guards):
    marker = f"59.{time.time_ns()}"

    def leave_a_daemon():
        subprocess.Popen(["sleep", marker], start_new_session=True)

    assert run(guards, leave_a_daemon).returncode == 0
    assert eventually(lambda: not sleepers(marker))
    run((), leave_a_daemon)
    (survivor,) = sleepers(marker)
    os.kill(survivor, signal.SIGKILL)


def flood_processes():
    for _ in range(30):
        subprocess.Popen(["sleep", "5"])


def flood_memory():
    flood_memory.kept = b"x" * (700 * MIB)


def flood_anonymous_files():
    for _ in range(7):
        os.posix_fallocate(os.memfd_create("flood"), 0, 100 * MIB)


def flood_disk():
    for number in range(8):
        Path(str(number)).write_bytes(bytes(MIB))


FLOODS = {
    flood_processes: {"processes": 10},
    flood_memory: {"memory": 600 * MIB},
    flood_anonymous_files: {"memory": 600 * MIB},
    flood_disk: {"disk": 4 * MIB},
    lambda: os.write(1, bytes(4 * MIB)): {"output": MIB},
}


@pytest.mark.parametrize("flood", FLOODS, ids=["processes", "memory", "memfd", "disk", "output"])
def test_a_flood_is_stopped(guards, flood):
    finished = run(guards, lambda: (flood(), time.sleep(30)), **FLOODS[flood])
    assert finished.limit or "No space left" in finished.output


@pytest.mark.parametrize("flood", FLOODS, ids=["processes", "memory", "memfd", "disk", "output"])
def test_the_same_flood_goes_on_without_guards(flood):
    finished = run((), lambda: (flood(), time.sleep(0.3)), **FLOODS[flood])
    assert (finished.returncode, finished.limit) == (0, None)


def test_long_output_keeps_its_start_and_end():
    output = run(ALL, lambda: os.write(1, b"start" + b"." * (2 * MIB) + b"end")).output
    assert output.startswith("start") and output.endswith("end") and len(output) < MIB


def test_a_signal_is_reported_and_a_hang_is_killed():
    assert run(ALL, lambda: os.kill(os.getpid(), signal.SIGUSR1)).returncode == -signal.SIGUSR1
    assert run(ALL, lambda: time.sleep(60), patience=0.1).timed_out


def test_too_few_guards_do_not_count_as_a_sandbox():
    assert not sandbox.sufficient(frozenset({"limits", "seccomp", "user"}))
    assert not sandbox.sufficient(frozenset({"limits", "landlock"}))


def test_a_child_that_is_born_between_a_pause_and_its_end_runs():
    def forks():
        children = [os.fork() or os._exit(0) for _ in range(100)]
        for child in children:
            os.waitpid(child, 0)

    # A later wake-up would hide the fault, so each sandbox gets one.
    for _ in range(5):
        process = sandbox.spawn(Policy(ALL), forks)
        process.await_start()
        time.sleep(0.005)
        process.pause()
        process.resume()
        finished = process.finish(patience=20)
        process.close()
        assert (finished.returncode, finished.timed_out) == (0, False)
