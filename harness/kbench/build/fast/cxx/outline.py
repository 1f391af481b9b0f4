"""Take the bodies of inline functions out of preprocessed headers.

A precompiled header saves parsing only. GCC still instantiates every template that any inline
function in it uses, anew for each file, and for torch's tensor header that is most of a build.
So the header keeps the declarations, and the bodies are compiled once, into an object that each
extension links.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from kbench.build.fast.cxx.declarations import Declaration, Reader
from kbench.build.fast.cxx.tokens import Edit, Token, apply, tokenize

_LINE_MARKER = re.compile(r'^# \d+ "(.*)".*\n', re.MULTILINE)
# With one of these before its name, a function's body is needed where it is called.
_NEEDS_BODY = frozenset({"constexpr", "consteval", "auto", "decltype", "friend", "extern"})
# Declared without its body, a virtual function promises that another file holds its class's table.
_VIRTUAL = frozenset({"virtual", "override", "final"})
_ALWAYS_INLINE = ("__always_inline__", "always_inline")


@dataclass(frozen=True)
class Outlined:
    header: str
    definitions: str


def outline(text: str, folders: tuple[str, ...]) -> Outlined:
    """Outline the functions that came from headers under `folders`."""
    reader = Reader([token for token in _tokens_from(text, folders) if token.kind != "directive"])
    header: list[Edit] = []
    definitions: list[Edit] = []
    for function, member in _functions(reader, None, member=False):
        assert function.name is not None and function.definition is not None
        tokens = reader.tokens
        head = tokens[function.first : function.name]
        words = {token.text for token in head}
        private = "static" in words and not member
        if words & _NEEDS_BODY or private or not (member or "inline" in words):
            continue
        if _VIRTUAL.intersection(reader.words[function.first : function.definition]):
            continue
        end = tokens[function.last].end
        if _is_qualified(reader, function.name):
            header.append(Edit(tokens[function.first].start, end))
        else:
            header.append(Edit(tokens[function.definition].start, end, ";"))
            header += [
                Edit(token.start, token.end)
                for token in head
                if token.text == "inline" or token.text in _ALWAYS_INLINE
            ]
        position = tokens[_after_attributes(reader, function.first)].start
        definitions.append(Edit(position, position, "__attribute__((used)) "))
    return Outlined(apply(text, header), apply(text, definitions))


def included_files(text: str) -> set[str]:
    """The files that preprocessed text came from."""
    return {name for name in _LINE_MARKER.findall(text) if name.startswith("/")}


def _tokens_from(text: str, folders: tuple[str, ...]) -> Iterator[Token]:
    markers = list(_LINE_MARKER.finditer(text))
    for marker, following in zip(markers, [*markers[1:], None], strict=False):
        if marker[1].startswith(folders):
            end = following.start() if following else len(text)
            yield from tokenize(text[marker.end() : end], marker.end())


def _functions(
    reader: Reader, brace: int | None, member: bool
) -> Iterator[tuple[Declaration, bool]]:
    for declaration in reader.scope(brace):
        if declaration.template or declaration.body is None:
            continue
        if declaration.kind == "function":
            yield declaration, member
        # What a nameless namespace or class holds is private to each file.
        elif reader.words[declaration.body - 1] not in ("namespace", "struct", "union"):
            yield from _functions(reader, declaration.body, declaration.kind == "class")


def _is_qualified(reader: Reader, name: int) -> bool:
    return reader.words[name - 1 - (reader.words[name - 1] == "~")] == "::"


def _after_attributes(reader: Reader, index: int) -> int:
    while reader.words[index] == "[":
        index = reader.pairs[index] + 1
    return index
