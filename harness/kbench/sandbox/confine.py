"""Put the guards on the calling process, for good."""

import os
import resource
import sys
import tempfile
from pathlib import Path

from kbench.sandbox import landlock, linux, seccomp
from kbench.sandbox.policy import Policy, package_folders

_NOBODY = 65534
_FIRST_USER = 0x6B000000  # Far above real accounts.


def user_for(pid: int) -> int:
    """A user of its own for each sandbox, so that two of them cannot signal each other."""
    for line in Path("/proc/self/uid_map").read_text().splitlines():
        first, _, count = map(int, line.split())
        if first <= _FIRST_USER + pid < first + count:
            return _FIRST_USER + pid
    return _NOBODY


def become(user: int) -> None:
    os.setgroups([])
    os.setresgid(user, user, user)
    os.setresuid(user, user, user)
    linux.prctl(linux.PR_SET_DUMPABLE, 1)  # CUDA writes below /proc/self.


def confine(policy: Policy, home: Path, user: int) -> None:
    guards = policy.guards
    readable, hidden = policy.readable(), policy.hidden()
    writable = [home, *policy.write, *policy.devices()]
    if "namespaces" in guards:
        readable, hidden = [Path("/")], []  # The root holds nothing else.
        writable += [Path("/dev/shm"), Path("/proc")]
    else:
        readable.append(Path("/proc"))
        writable.append(Path("/proc/self/task"))

    env = policy.environment(home)
    sys.path[:] = package_folders()
    os.environ.clear()
    os.environ.update(env)
    tempfile.tempdir = str(home)
    os.chdir(home)

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if "limits" in guards:
        Path("/proc/self/oom_score_adj").write_text("1000")
        _cap(resource.RLIMIT_FSIZE, policy.limits.disk)
        if guards & {"user", "namespaces"}:  # Else it would count the user's other processes.
            _cap(resource.RLIMIT_NPROC, policy.limits.threads)
    linux.prctl(linux.PR_SET_NO_NEW_PRIVS, 1)
    if "landlock" in guards:
        landlock.restrict(readable, writable, hidden)
    if "user" in guards:
        become(user)
    if guards - {"limits"}:
        linux.drop_capabilities()
    if "seccomp" in guards:
        scoped = "landlock" in guards and landlock.version() >= landlock.SCOPES_SIGNALS
        seccomp.restrict(
            own_namespaces="namespaces" in guards,
            guard_signals=not (scoped or guards & {"namespaces", "user"}),
        )


def _cap(kind: int, value: int) -> None:
    hard = resource.getrlimit(kind)[1]
    value = value if hard == resource.RLIM_INFINITY else min(value, hard)
    resource.setrlimit(kind, (value, value))
