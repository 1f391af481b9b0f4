"""Start a confined process, watch it from outside, and end it with all that it started."""

import contextlib
import json
import os
import select
import shutil
import signal
import socket
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from kbench.errors import HarnessError
from kbench.sandbox import confine, linux, namespaces, usage
from kbench.sandbox.policy import Policy
from kbench.storage.paths import runtime_dir

_KEPT_OUTPUT = 128 << 10  # Of the start, and again of the end.
_WATCH_INTERVAL_S = 0.1
_SIGNALLED = 128  # Init reports a signal as a shell does.


@dataclass(frozen=True)
class Finished:
    returncode: int  # Negative for a signal.
    output: str  # The start and the end of stdout and stderr.
    limit: str | None = None  # The limit that was broken, in words.
    timed_out: bool = False


class Confined:
    """The handle on a sandbox, which ends when this end of its control socket does.

    Any process may start the sandbox: it needs only the two descriptors in `keepers_ends`.
    """

    def __init__(self) -> None:
        self._control, theirs = socket.socketpair()
        self._setup, setup_end = os.pipe()
        self.keepers_ends = (theirs.detach(), setup_end)
        self.keeper = 0  # Its id, if it is a child of this process.
        self._group = 0
        self._finished: Finished | None = None

    def await_start(self) -> None:
        """Wait until every guard stands."""
        if not self._group:
            self._group = -1
            with open(self._setup, errors="replace") as pipe:
                lines = pipe.read().splitlines()
            self._group = next((int(line) for line in lines if line.isdigit()), -1)
            if len(lines) != 1 or self._group < 0:
                raise HarnessError(f"The sandbox could not be set up: {' '.join(lines[-2:])}")

    def pause(self) -> None:
        self._signal(signal.SIGSTOP)

    def resume(self) -> None:
        self._signal(signal.SIGCONT)

    def pin(self, *cores: int) -> None:
        """Keep the sandbox to these processor cores. From inside, that cannot be changed."""
        self.await_start()
        for _, thread in usage.threads(usage.members(self._group)):
            with contextlib.suppress(OSError):
                os.sched_setaffinity(thread, cores)

    def thread_ticks(self) -> usage.ThreadTicks:
        self.await_start()
        return usage.thread_ticks(self._group)

    def has_ended(self, patience: float = 0) -> bool:
        poller = select.poll()
        poller.register(self._control, select.POLLIN)
        return self._finished is not None or bool(poller.poll(patience * 1000))

    def kill(self) -> None:
        """Any thread may call this."""
        with contextlib.suppress(OSError):
            self._control.shutdown(socket.SHUT_WR)

    def finish(self, patience: float = 0) -> Finished:
        """Give the process `patience` seconds to end, then kill what is left."""
        if self._finished is None:
            late = not self.has_ended(patience)
            self.kill()
            with self._control.makefile() as lines:
                report = json.loads(lines.readline() or '{"returncode": -9, "output": ""}')
            self._finished = Finished(**report | {"timed_out": late})
        return self._finished

    def close(self) -> None:
        """Return once every process of the sandbox is gone."""
        if self._control.fileno() < 0:
            return
        self.finish()
        self._control.recv(1)
        self._control.close()
        if not self._group:
            os.close(self._setup)
        if self.keeper:
            os.waitpid(self.keeper, 0)

    def _signal(self, number: int) -> None:
        self.await_start()
        if self._finished is None and self._group > 0:
            _signal_group(self._group, number)


def spawn(policy: Policy, target: Callable[[], object], keep: Sequence[int] = ()) -> Confined:
    """Run `target` in a confined fork of this process, with only the descriptors in `keep`."""
    process = Confined()
    process.keeper = start_keeper(policy, target, keep, *process.keepers_ends)
    for descriptor in process.keepers_ends:
        os.close(descriptor)
    return process


def start_keeper(
    policy: Policy, target: Callable[[], object], keep: Sequence[int], control: int, setup: int
) -> int:
    """As `spawn`, for a handle that another process holds. Returns the keeper's id."""

    def keeper() -> None:
        linux.close_all_but([control, setup, *keep])
        _keep(policy, target, list(keep), control, setup)

    return _fork(keeper, setup)


def _fork(body: Callable[[], None], setup: int) -> int:
    sys.stdout.flush()
    pid = os.fork()
    if pid == 0:
        try:
            body()
            os._exit(0)
        except BaseException as error:
            with contextlib.suppress(OSError):
                os.write(setup, f"{error!r}\n".encode())
        finally:
            os._exit(1)
    return pid


def _keep(
    policy: Policy, target: Callable[[], object], keep: list[int], control: int, setup: int
) -> None:
    ending: list[int] = []
    wake, wake_end = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(wake_end)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.signal(signal.SIGTERM, lambda number, _: ending.append(number))
    os.setsid()  # Whatever kills the caller's group must leave the keeper time to clean up.

    isolated = "namespaces" in policy.guards
    user = confine.user_for(os.getpid())
    home = Path("/tmp") if isolated else Path(tempfile.mkdtemp(dir=runtime_dir()))
    folders = list(policy.write) + ([] if isolated else [home])
    if "user" in policy.guards:
        for folder in folders:
            for path in (folder, *folder.rglob("*")):
                os.lchown(path, user, user)
    output, output_end = os.pipe()
    if isolated:
        namespaces.enter()
    init = _fork(lambda: _init(policy, target, keep, setup, output_end, home, user), setup)
    with contextlib.suppress(BrokenPipeError):  # The holder is gone, which `_watch` will see.
        os.write(setup, b"%d\n" % init)
    for fd in (setup, output_end, *keep):
        os.close(fd)

    finished = _watch(policy, init, (output, wake, control), folders, ending)
    _signal_group(init, signal.SIGKILL)
    os.kill(init, signal.SIGKILL)
    with contextlib.suppress(OSError), open(control, "w", closefd=False) as report:
        print(json.dumps(asdict(finished)), file=report)
    os.waitpid(init, 0)
    if not isolated:
        shutil.rmtree(home, ignore_errors=True)


def _watch(
    policy: Policy, init: int, watched: tuple[int, int, int], folders: list[Path], ending: list[int]
) -> Finished:
    output, wake, control = watched
    head, tail, total, limit = b"", b"", 0, None
    returncode, sources = -signal.SIGKILL.value, list(watched)
    next_look, over = time.monotonic() + _WATCH_INTERVAL_S, False
    while limit is None:
        ready = select.select(sources, [], [], 0 if over else _WATCH_INTERVAL_S)[0]
        if wake in ready:
            os.read(wake, 256)
        if output in ready:
            chunk = os.read(output, 1 << 20)
            room = _KEPT_OUTPUT - len(head)
            head, tail = head + chunk[:room], (tail + chunk[room:])[-_KEPT_OUTPUT:]
            total += len(chunk)
            if not chunk:
                sources.remove(output)
        if over:
            break
        ended = os.waitid(os.P_PID, init, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if ended and ended.si_code == os.CLD_EXITED:
            code = ended.si_status
            returncode = _SIGNALLED - code if _SIGNALLED < code <= _SIGNALLED + 64 else code
        over = bool(ended or ending or control in ready)
        if "limits" not in policy.guards:
            continue
        if total > policy.limits.output:
            limit = f"more than {policy.limits.output >> 20} MiB of printed output"
        elif time.monotonic() > next_look:
            limit = usage.broken_limit(init, folders, policy.limits)
            next_look = time.monotonic() + _WATCH_INTERVAL_S
    cut = total - len(head) - len(tail)
    text = head + (b"\n[%d bytes left out]\n" % cut if cut else b"") + tail
    return Finished(returncode, text.decode(errors="replace"), limit)


def _init(
    policy: Policy, target: Callable[[], object], keep: list[int], setup: int, output: int,
    home: Path, user: int,
) -> None:  # fmt: skip
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGTERM, signal.SIGCHLD, signal.SIGINT):
        signal.signal(number, signal.SIG_DFL)
    # Blocked, it still wakes a process. Ignored, as by default, it misses a child that is being
    # forked, which then keeps the SIGSTOP before it.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGCONT})
    linux.signal_on_parent_death(signal.SIGKILL)
    os.setsid()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(output, 1)
    os.dup2(output, 2)
    linux.close_all_but([setup, *keep])
    if "namespaces" in policy.guards:
        namespaces.build_root(policy)

    def confined() -> None:
        confine.confine(policy, home, user)
        os.close(setup)
        try:
            target()
        except BaseException:
            os.write(2, traceback.format_exc().encode())
            os._exit(1)

    child = _fork(confined, setup)
    linux.close_all_but([])
    while True:
        pid, status = os.wait()
        if pid == child:
            code = os.waitstatus_to_exitcode(status)
            os._exit(code if code >= 0 else _SIGNALLED - code)


def _signal_group(group: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, number)
