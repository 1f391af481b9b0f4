"""Making feedback, and the exception with which an evaluation ends early."""

from kbench.schema import text
from kbench.schema.verdict import Feedback, Status


class Failed(Exception):
    """The solution is at fault."""

    def __init__(self, status: Status, *feedback: Feedback) -> None:
        super().__init__(feedback[0].message)
        self.status, self.feedback = status, list(feedback)


def error(code: str, message: str, hint: str, line: int | None = None) -> Feedback:
    return Feedback(level="error", code=code, message=_clean(message), hint=hint, line=line)


def warning(code: str, message: str, hint: str = "") -> Feedback:
    return Feedback(level="warning", code=code, message=_clean(message), hint=hint)


def note(code: str, message: str) -> Feedback:
    return Feedback(level="note", code=code, message=_clean(message))


def _clean(message: str) -> str:
    return text.printable(text.shorten(message, 3000))
