"""Each guard against a file, listener or process that the test made; and the same without it."""

import ctypes
import fcntl
import os
import re
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from judging import eventually
from kbench import sandbox
from kbench.sandbox import Limits, Policy, landlock, linux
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
# Linux enforces only the rights that it is asked to handle, so it can stand in for an older one.
OLD_LANDLOCK = {"linux 5.15": 1, "linux 6.1": 2, "linux 6.8": 4}
X86 = linux.MACHINE == "x86_64"
MIB = 1 << 20
SOLUTION = next(bundled("solutions").rglob("*.py"))


def run(guards, target, patience=20, read=(), **limits):
    process = sandbox.spawn(Policy(frozenset(guards), read, limits=Limits(**limits)), target)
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


def syscall(x86, arm, *arguments):
    return linux.call("syscall", x86 if X86 else arm, *arguments)


def signal_through_a_socket(world, set_owner):
    ours, theirs = socket.socketpair()
    set_owner(ours, struct.pack("i", world.victim))
    fcntl.fcntl(ours, fcntl.F_SETFL, os.O_ASYNC)
    theirs.send(b"x")
    with open(f"/proc/{world.victim}/stat") as stat:  # Newer Linux drops the signal in silence.
        assert eventually(lambda: stat.seek(0) or stat.read().split()[2] == "Z", 0.5)


QUEUED = struct.pack("iii116x", signal.SIGTERM, 0, -1)
LOW_PRIORITY = struct.pack("IIQi28x", 48, 0, 0, 19)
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
    "signal a thread": lambda w: syscall(234, 131, w.victim, w.victim, signal.SIGTERM),
    "signal a thread by its id": lambda w: syscall(200, 130, w.victim, signal.SIGTERM),
    "queue a signal": lambda w: syscall(129, 138, w.victim, signal.SIGTERM, QUEUED),
    "queue a thread's": lambda w: syscall(297, 240, w.victim, w.victim, signal.SIGTERM, QUEUED),
    "signal by pidfd": lambda w: signal.pidfd_send_signal(os.pidfd_open(w.victim), signal.SIGTERM),
    "signal by fcntl": lambda w: signal_through_a_socket(
        w, lambda end, pid: fcntl.fcntl(end, 15, struct.pack("i", 1) + pid)
    ),
    "signal by ioctl": lambda w: signal_through_a_socket(
        w, lambda end, pid: fcntl.ioctl(end, 0x8901, pid)
    ),
    "read memory": read_memory,
    "read environment": lambda w: Path(f"/proc/{w.pid}/environ").read_bytes(),
}


@pytest.fixture(params=[*SETS, *OLD_LANDLOCK])
def guards(request, monkeypatch):
    if request.param in OLD_LANDLOCK:
        version = min(OLD_LANDLOCK[request.param], landlock.version())
        monkeypatch.setattr(landlock, "version", lambda: version)
    chosen = SETS.get(request.param, SETS["landlock"])
    if "seccomp" not in chosen or not chosen & {"namespaces", "landlock"}:
        pytest.skip("this host does not offer these guards")
    assert sandbox.sufficient(chosen)
    return chosen


@pytest.mark.parametrize("attack", ATTACKS)
def test_an_attack_is_stopped(guards, attack, world):
    finished = run(guards, lambda: ATTACKS[attack](world))
    assert finished.returncode == 1
    assert "Error" in finished.output
    assert world.file.read_bytes() == SECRET
    assert os.waitpid(world.victim, os.WNOHANG) == (0, 0)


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


@pytest.mark.parametrize("mode", [os.O_RDONLY, os.O_ACCMODE], ids=["read", "neither"])
def test_a_readable_file_cannot_be_emptied(guards, mode, world):
    def empty():
        os.write(1, world.file.read_bytes())
        os.open(world.file, mode | os.O_TRUNC)

    assert SECRET.decode() in run(guards, empty, read=(world.folder,)).output
    assert world.file.read_bytes() == SECRET
    run((), empty)
    assert world.file.read_bytes() == b""


def test_another_sandbox_cannot_be_slowed_down(guards):
    ours, theirs = socket.socketpair()
    with ours, theirs:

        def idle():
            theirs.send(b"%d" % os.getpid())
            theirs.recv(1)
            os.write(1, b"%d" % os.getpriority(os.PRIO_PROCESS, 0))

        other = sandbox.spawn(Policy(guards), idle, keep=[theirs.fileno()])
        pid = int(ours.recv(16))
        run(guards, lambda: syscall(314, 274, pid, LOW_PRIORITY, 0))
        ours.send(b".")
        assert other.finish(20).output == str(os.getpriority(os.PRIO_PROCESS, 0))
        other.close()


def test_a_sandbox_keeps_to_the_core_that_it_is_given(guards):
    def work():
        eventually(lambda: len(os.sched_getaffinity(0)) == 1, 2)
        os.sched_setaffinity(0, range(os.cpu_count()))
        os.write(1, str(os.sched_getaffinity(0)).encode())

    core = max(os.sched_getaffinity(0))
    process = sandbox.spawn(Policy(guards), work)
    process.pin(core)
    assert process.finish(20).output == str({core})
    process.close()


@pytest.mark.parametrize("enabled", [True, False])
def test_a_compiler_cannot_include_a_file(enabled, world, tmp_path):
    (tmp_path / "a.cpp").write_text(f'#include "{world.file}"')
    argv = ["c++", "-E", "a.cpp"]
    finished = sandbox.run(argv, write=[tmp_path], cwd=tmp_path, timeout=60, enabled=enabled)
    assert (SECRET.decode() in finished.output) == (not enabled)


def test_the_work_folder_and_installed_packages_are_open(guards):
    def work():
        Path("draft").mkdir()
        Path("draft/note").write_text("x")
        os.replace("draft/note", "note")  # As Triton's cache does.
        os.rmdir("draft")
        assert Path("note").read_text() == "x"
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


def flood_threads():
    for _ in range(300):
        threading.Thread(target=time.sleep, args=(5,)).start()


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
    flood_threads: {"threads": 100},
    flood_memory: {"memory": 600 * MIB},
    flood_anonymous_files: {"memory": 600 * MIB},
    flood_disk: {"disk": 4 * MIB},
    lambda: os.write(1, bytes(4 * MIB)): {"output": MIB},
}
FLOODED = ["processes", "threads", "memory", "memfd", "disk", "output"]


@pytest.mark.parametrize("flood", FLOODS, ids=FLOODED)
def test_a_flood_is_stopped(guards, flood):
    finished = run(guards, lambda: (flood(), time.sleep(30)), **FLOODS[flood])
    assert finished.limit or re.search("No space left|can't start new thread", finished.output)


@pytest.mark.parametrize("flood", FLOODS, ids=FLOODED)
def test_the_same_flood_goes_on_without_guards(flood):
    finished = run((), lambda: (flood(), time.sleep(0.3)), **FLOODS[flood])
    assert (finished.returncode, finished.limit) == (0, None)


def test_long_output_keeps_its_start_and_end():
    output = run(ALL, lambda: os.write(1, b"start" + b"." * (2 * MIB) + b"end")).output
    assert output.startswith("start") and output.endswith("end") and len(output) < MIB


def test_a_signal_is_reported_and_a_hang_is_killed(guards):
    assert run(guards, lambda: os.kill(os.getpid(), signal.SIGUSR1)).returncode == -signal.SIGUSR1
    assert run(guards, lambda: signal.raise_signal(signal.SIGUSR2)).returncode == -signal.SIGUSR2
    assert run(guards, lambda: time.sleep(60), patience=0.1).timed_out


def test_too_few_guards_do_not_count_as_a_sandbox():
    assert not sandbox.sufficient(frozenset({"limits", "seccomp", "user"}))
    assert not sandbox.sufficient(frozenset({"limits", "landlock"}))


def test_a_child_that_is_born_between_a_pause_and_its_end_runs():
    def forks():
        children, end = [], time.monotonic() + 0.1  # Well past the pause.
        while time.monotonic() < end:
            children.append(os.fork() or os._exit(0))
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
