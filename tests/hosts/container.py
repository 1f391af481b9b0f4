"""Run a command as root in a default container would: `python container.py LANDLOCK COMMAND...`.

It gets Docker's default capabilities, no namespaces of any kind, a home that only root may enter,
and no more of Landlock than the version LANDLOCK. 0 is a Linux without Landlock.
"""

import errno
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from kbench.sandbox import linux, seccomp

CAPABILITIES = (
    "chown dac_override fsetid fowner mknod net_raw setgid setuid setfcap setpcap "
    "net_bind_service sys_chroot kill audit_write"
)
# Those of Docker's seccomp rules that bear on a sandbox. The capabilities forbid the rest.
REFUSED = {
    "unshare": (272, 97), "setns": (308, 268), "mount": (165, 40), "pivot_root": (155, 41),
    "pidfd_getfd": (438, 438), "kcmp": (312, 272),
}  # fmt: skip
OLDER_LINUX = """
from kbench.sandbox import landlock
landlock.version = lambda real=landlock.version(): min(real, {version})
"""


def main(version, *command):
    rules = {numbers: [seccomp.fail(errno.EPERM)] for numbers in REFUSED.values()}
    linux.prctl(linux.PR_SET_NO_NEW_PRIVS, 1)
    seccomp.install(rules | {(435, 435): [seccomp.fail(errno.ENOSYS)]})  # clone3
    # Where torch came without bytecode, the daemon may still be writing that into the cache.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        Path(home, "sitecustomize.py").write_text(OLDER_LINUX.format(version=version))
        path = os.pathsep.join(filter(None, [home, os.environ.get("PYTHONPATH")]))
        env = os.environ | {"HOME": home, "KBENCH_CACHE": f"{home}/cache", "PYTHONPATH": path}
        kept = ",".join(["-all", *(f"+{name}" for name in CAPABILITIES.split())])
        return subprocess.call(["setpriv", "--bounding-set", kept, *command], env=env)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
