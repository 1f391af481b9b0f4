"""Tell the exceptions of a user's code from those of kbench's own, and describe them."""

import contextlib
import traceback
from collections.abc import Iterator

from kbench.protocol.messages import Error
from kbench.schema.solution import MAIN_FILE

_MARK = "kbench_by_user"


class BuildFailed(RuntimeError):
    """Torch's own loaders raise `RuntimeError`, which solutions catch."""


@contextlib.contextmanager
def whose(*, user: bool) -> Iterator[None]:
    """Mark whose code runs. The innermost mark counts, and code without one is kbench's."""
    try:
        yield
    except BaseException as error:
        vars(error).setdefault(_MARK, user)
        raise


def describe(error: BaseException, *, fatal: bool) -> Error:
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno or 0 for frame in frames if frame.filename.endswith(MAIN_FILE)]
    causes: list[BaseException] = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)
    # A solution may patch what kbench calls, and a kernel's fault shows in whatever runs next.
    by_user = vars(error).get(_MARK, bool(lines)) or fatal
    return Error(
        types=[f"{kind.__module__}.{kind.__name__}"[:200] for kind in type(error).__mro__[:20]],
        message=(str(error) if by_user else "".join(traceback.format_exception(error)))[-20000:],
        lines=lines[-9:],
        by_user=by_user,
        from_build=any(isinstance(cause, BuildFailed) for cause in causes),
        fatal=fatal,
    )
