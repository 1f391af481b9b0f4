"""Have the precompiled headers made when a build first needs them."""

import subprocess
import sys
import time

from kbench import build
from kbench.client import launcher
from kbench.storage.paths import PACKAGE

_POLL_S = 0.1


def await_precompiled(*, sandboxed: bool) -> None:
    """Waiting for the light header is quicker than one build without it.

    Its maker is a process of its own, so the work is not lost when this evaluation ends.
    """
    if all(build.headers_ready()):
        return
    program = (
        f"import sys; sys.path.append({str(PACKAGE.parent)!r}); from kbench import build; "
        f"build.warm_up(None, {sandboxed})"
    )
    env = launcher.environment()
    maker = subprocess.Popen([sys.executable, "-P", "-c", program], env=env, start_new_session=True)
    while maker.poll() is None and not build.headers_ready()[0]:
        time.sleep(_POLL_S)
