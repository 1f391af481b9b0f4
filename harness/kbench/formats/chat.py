"""Cut a chat reply at its fences and tags, and leave out the model's reasoning."""

import ast
import re
import warnings
from bisect import bisect_right
from dataclasses import dataclass

_THOUGHT = r"(?:seed:)?think(?:ing)?|thought|reasoning|scratchpad"
_OPENS = rf"<(?:{_THOUGHT})>|\[THINK\]|◁think▷|<\|begin_of_thought\|>|<\|channel\|>analysis"
_CLOSES = rf"</(?:{_THOUGHT})>|\[/THINK\]|◁/think▷|<\|end_of_thought\|>|<\|channel\|>final"
_WRAPS = r"</?(?:answer|final_answer|solution|code|python)>|<[|｜][\w▁]+[|｜]>|</s>"
# A tag between single backticks is only talked about.
_QUOTED = r"(?:(?<!`)|(?<=```))"
_MARK = re.compile(
    rf"{_QUOTED}(?:(?P<opens>{_OPENS})|(?P<closes>{_CLOSES})|{_WRAPS})[ \t]*"
    r"|(?P<span>(?<!`)```[^`\n]{1,200}```(?!\w))"
    r"|(?P<fence>`{3,}|^[ \t]*~{3,})"
    # Then a language, with a title or the first line of code after it.
    r"(?:(?:[ \t]+(?=[\w+#-]+[ \t\r]*$))?(?P<language>[\w+#-]+)"
    r"(?:[ \t]+(?=import |from |class )|[^`<\n]*))?",
    re.MULTILINE | re.IGNORECASE,
)
_END_OF_THOUGHT = re.compile(rf"{_QUOTED}(?:{_CLOSES})[ \t]*", re.IGNORECASE)
_FENCE_LINE = re.compile(r"^[ \t]*(?:```|~~~)", re.MULTILINE)
_LINE_END = re.compile(r"[ \t\r]*$", re.MULTILINE)
_DEFINES = r"(?:class\s+ModelNew\s*[(:]|ModelNew\s*=)"
_INDENT = re.compile(r"^([ \t]*)[^\s#]", re.MULTILINE)
_PYTHON = ("", "python", "py", "python3", "triton")
_MAX_LOOKAHEAD = 2 << 20  # Characters that are parsed to tell marks from a string's contents.


@dataclass(frozen=True)
class Piece:
    """The characters of a reply from `start` up to `end`."""

    start: int
    end: int
    language: str | None = None
    """None outside fences."""

    @property
    def is_python_block(self) -> bool:
        return self.language in _PYTHON


@dataclass(frozen=True)
class Reply:
    text: str
    pieces: list[Piece]
    reasoned: bool
    cut_off: bool
    """Whether it ends inside its reasoning."""


def read(text: str) -> Reply:
    pieces: list[Piece] = []
    start, position, language = 0, 0, None
    reasoned, lookahead, checked = False, _MAX_LOOKAHEAD, -1
    thought_ends = [closing.end() for closing in _END_OF_THOUGHT.finditer(text)]
    while mark := _MARK.search(text, position):
        position = mark.end()
        if checked != start and lookahead > 0:
            # Marks in valid Python are inside its strings and comments.
            fence = _FENCE_LINE.search(text, start)
            checked, end = start, fence.start() if fence else len(text)
            lookahead -= end - start
            if end > mark.start() and _is_python(only(text, [Piece(start, end)], lines=False)):
                position = end
                continue
        if mark["span"]:
            continue
        piece, following = Piece(start, mark.start(), language), None
        if mark["fence"]:
            if mark["language"]:
                following = mark["language"].lower()
            elif language is None and defines_model(text, piece):
                piece = Piece(start, mark.start(), "")  # The prompt opened this fence.
            elif language is None and _LINE_END.match(text, position):  # Else prose names it.
                following = ""
        elif mark["opens"]:
            if (after := bisect_right(thought_ends, position)) < len(thought_ends):
                position, reasoned = thought_ends[after], True
            elif not text[start : mark.start()].rpartition("\n")[2].strip():
                return Reply(text, [*pieces, piece], reasoned=True, cut_off=True)
        pieces.append(piece)
        if mark["closes"] and not reasoned:
            pieces, reasoned = [], True  # The prompt opened the reasoning.
        start, language = position, following
    return Reply(text, [*pieces, Piece(start, len(text), language)], reasoned, cut_off=False)


def defines_model(text: str, piece: Piece, function: str | None = None) -> bool:
    """Or defines `function`."""
    indent = "" if piece.language is None else "[ \t]*"
    other = rf"|def {re.escape(function)}\(" if function else ""
    return bool(re.search(f"(?m)^{indent}(?:{_DEFINES}{other})", text[piece.start : piece.end]))


def only(text: str, pieces: list[Piece], lines: bool = True) -> str:
    """The pieces without a list item's indent. With `lines`, each line keeps its number."""
    kept, end = [], 0
    for piece in sorted(pieces, key=lambda piece: piece.start):
        code = text[piece.start : piece.end]
        first = _INDENT.search(code)
        kept.append("\n" * text.count("\n", end, piece.start) if lines else "")
        kept.append(re.sub(f"(?m)^{first[1]}", "", code) if first and first[1] else code)
        end = piece.end
    return "".join(kept).rstrip(" \t").removesuffix("\n") + "\n"


def _is_python(code: str) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):
            return bool(ast.parse(code).body)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
