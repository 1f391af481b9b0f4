"""Describe an exception for the judge, with its lines in the solution."""

import linecache
import re
import traceback
from typing import Any

from kbench.protocol.messages import Error
from kbench.schema import text
from kbench.schema.solution import MAIN_FILE
from kbench.worker.errors import MARK, BuildFailed

_COLOURS = re.compile(r"\x1b\[[0-9;]*m")  # CuTe DSL writes them, also where there is no terminal.


def describe(error: BaseException, *, fatal: bool) -> Error:
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno or 0 for frame in frames if frame.filename.endswith(MAIN_FILE)]
    causes: list[BaseException] = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)
    # A solution may patch what kbench calls, and a kernel's fault shows in whatever runs next.
    by_user = vars(error).get(MARK, bool(lines)) or fatal
    message = str(error) if by_user else "".join(traceback.format_exception(error))
    if by_user and (in_a_kernel := _triton_error(causes, frames)):
        message, lines = in_a_kernel[0], lines + in_a_kernel[1]
    return Error(
        types=[f"{kind.__module__}.{kind.__name__}"[:200] for kind in type(error).__mro__[:20]],
        message=text.shorten(_COLOURS.sub("", message), 20000),
        lines=lines[-9:],
        elsewhere=_place_in_another_file(frames),
        by_user=by_user,
        from_build=any(isinstance(cause, BuildFailed) for cause in causes),
        fatal=fatal,
    )


def _triton_error(
    causes: list[Any], frames: traceback.StackSummary
) -> tuple[str, list[int]] | None:
    """The cause, and the lines that lead to it. Triton's own text has only source before the cause,
    and for an error in a function that a kernel calls, no cause at all."""
    placed = [c for c in causes if all(hasattr(c, x) for x in ("src", "node", "error_message"))]
    if not placed or placed[0] is not causes[0]:
        return None
    said = next((c.error_message for c in reversed(placed) if c.error_message), None)
    files = [frame.filename for frame in frames if frame.filename.endswith(MAIN_FILE)]
    own = [line.strip() for line in linecache.getlines(files[0])] if files else []
    lines = []
    for error in (c for c in placed if isinstance(c.src, str) and hasattr(c.node, "lineno")):
        head = [line.strip() for line in error.src.split("\n")[: error.node.lineno]]
        ends = range(len(head), len(own) + 1)
        lines += [end for end in ends if own[end - len(head) : end] == head][-1:]
    cause = str(said or f"{type(causes[-1]).__name__}: {causes[-1]}")
    # Without a line of the solution's own, Triton's excerpt is all that places the error.
    return (cause if lines else f"{cause}\n{causes[0]}"), lines


def _place_in_another_file(frames: traceback.StackSummary) -> tuple[str, int] | None:
    """If the exception came from one of the files beside the solution's main file."""
    mains = [frame.filename for frame in frames if frame.filename.endswith(MAIN_FILE)]
    folder = mains[0].removesuffix(MAIN_FILE) if mains else None
    own = [frame for frame in frames if folder and frame.filename.startswith(folder)]
    name = own[-1].filename.removeprefix(folder or "") if own else MAIN_FILE
    return None if name.startswith("kbench_") else (name[:500], own[-1].lineno or 0)
