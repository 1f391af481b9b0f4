"""C++ text as tokens, and edits of it that keep every line where it was.

A full parser is no use here: it needs macros expanded, and solutions are read before that.
"""

import re
from collections.abc import Iterable
from typing import Literal, NamedTuple

Kind = Literal["name", "literal", "symbol", "directive"]

_COMMENT = r"//(?:\\\n|[^\n])*+|/\*(?s:.*?)(?:\*/|\Z)"
_QUOTED = r""""(?:\\(?s:.)|[^"\\\n])*+"?|'(?:\\(?s:.)|[^'\\\n])*+'?"""
_TOKEN = re.compile(
    rf"""(?P<skip>{_COMMENT}|\\\n)
    |(?P<directive>\#(?:{_COMMENT}|{_QUOTED}|\\\n|[^\n])*+)
    |(?P<literal>(?:u8|[uUL])?R"(?P<fence>[^\s()\\]{{0,16}})\((?s:.*?)(?:\)(?P=fence)"|\Z)
        |(?:u8|[uUL])?(?:{_QUOTED})
        |\.?\d(?:[eEpP][+-]|'\w|[\w.])*+)
    |(?P<name>[^\W\d][\w$]*+)
    |(?P<symbol>::|->|<<<|<<|<=|==|!=|\S)""",
    re.VERBOSE,
)
_CLOSERS = {"(": ")", "[": "]", "{": "}"}


class Unreadable(Exception):
    """The text is beyond this reader. It may still be valid: only a compiler can say."""


class Token(NamedTuple):
    kind: Kind
    text: str
    start: int

    @property
    def end(self) -> int:
        return self.start + len(self.text)


class Edit(NamedTuple):
    start: int
    end: int
    text: str = ""


def tokenize(text: str, offset: int = 0) -> list[Token]:
    """A directive is one token. `>` is always alone, since it may close a template."""
    return [
        Token(match.lastgroup, match.group(), match.start() + offset)  # type: ignore[arg-type]
        for match in _TOKEN.finditer(text)
        if match.lastgroup != "skip"
    ]


def inside(directive: Token) -> list[Token]:
    """The tokens of a directive, without its `#`. A `#` in a macro's body stays as a symbol."""
    body = directive.text[1:].replace("#", "@")
    return tokenize(body, directive.start + 1)


def pair_brackets(tokens: list[Token]) -> dict[int, int]:
    """For the index of each round, square or curly bracket, the index of its partner."""
    pairs: dict[int, int] = {}
    stack: list[int] = []
    for index, (kind, text, _) in enumerate(tokens):
        if kind != "symbol":
            continue
        if text in _CLOSERS:
            stack.append(index)
        elif text in ")]}":
            if not stack or _CLOSERS[tokens[stack[-1]].text] != text:
                raise Unreadable("its brackets do not pair up")
            pairs[index] = stack.pop()
            pairs[pairs[index]] = index
    if stack:
        raise Unreadable("its brackets do not pair up")
    return pairs


def apply(text: str, edits: Iterable[Edit]) -> str:
    """Make the edits. Line breaks survive, and an edit inside an earlier one is dropped."""
    pieces = []
    position = 0
    for start, end, new in sorted(edits, key=lambda e: (e.start, e.end != e.start, -e.end)):
        if start >= position:
            pieces += [text[position:start], new, "\n" * text.count("\n", start, end)]
            position = end
    return "".join([*pieces, text[position:]])
