"""Where the declarations of a scope begin and end, and which of them are functions."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Literal

from kbench.build.fast.cxx.tokens import Token, Unreadable, pair_brackets

# Words whose parentheses are not a parameter list.
_ANNOTATIONS = frozenset(
    [
        "__attribute__",
        "__declspec",
        "alignas",
        "decltype",
        "noexcept",
        "throw",
        "requires",
        "explicit",
        "asm",
        "__asm__",
        "_Pragma",
        "__align__",
        "__launch_bounds__",
        "__cluster_dims__",
        "__maxnreg__",
        "__block_size__",
    ]
)
_CLASS_KEYS = ("class", "struct", "union")
_ACCESS = ("public", "protected", "private")
_LONGEST_TEMPLATE_ARGUMENTS = 2000  # tokens; keeps a hostile run of `<` from costing n squared


@dataclass
class Declaration:
    """Every position is an index of a token. `last` is inclusive."""

    kind: Literal["function", "class", "namespace", "directive", "other"]
    first: int
    last: int = -1
    template: bool = False
    name: int | None = None  # of a function
    parameters: int | None = None  # the `(`
    definition: int | None = None  # the `:` of member initialisers, else the `{`
    body: int | None = None  # the `{`


class Reader:
    """Reads declarations from tokens.

    `statement_macros` expand to whole declarations, so a use of one needs no semicolon.
    """

    def __init__(self, tokens: list[Token], statement_macros: Collection[str] = ()) -> None:
        self.tokens = tokens
        self.words = [token.text for token in tokens]
        self.pairs = pair_brackets(tokens)
        self._statement_macros = statement_macros

    def scope(self, brace: int | None = None) -> Iterator[Declaration]:
        """The declarations directly inside the braces that open at `brace`, or in the file."""
        index, end = (0, len(self.words)) if brace is None else (brace + 1, self.pairs[brace])
        while index < end:
            if self.words[index] in _ACCESS and self.words[index + 1 : index + 2] == [":"]:
                index += 2
                continue
            declaration = self._read(index, end)
            yield declaration
            index = declaration.last + 1

    def outermost(self, first: int, end: int) -> Iterator[int]:
        """The indices in a range that lie in no bracket or template argument list."""
        index = first
        while index < end:
            yield index
            if self.words[index] in ("(", "[", "{"):
                index = self.pairs[index]
            elif self.words[index] == "<":
                index = self._closing_angle(index, end) or index
            index += 1

    def _closing_angle(self, opening: int, end: int) -> int | None:
        depth, index = 0, opening
        while index < min(end, opening + _LONGEST_TEMPLATE_ARGUMENTS):
            word = self.words[index]
            if word in ("(", "[", "{"):
                index = self.pairs[index]
            elif word == ";":
                break
            depth += (word == "<") - (word == ">")
            if depth == 0:
                return index
            index += 1
        return None

    def _read(self, first: int, end: int) -> Declaration:
        words = self.words
        if self.tokens[first].kind == "directive":
            return Declaration("directive", first, first)
        if words[first] in self._statement_macros:
            last = self.pairs[first + 1] if words[first + 1 : first + 2] == ["("] else first
            return Declaration("other", first, last + (words[last + 1 : last + 2] == [";"]))
        found = Declaration("other", first)
        settled = False  # once true, no later parenthesis is a parameter list
        index = first
        while index < end:
            word = words[index]
            if word == ";":
                found.last = index
                return found
            if word == "{" and self._opens_body(found, index):
                found.body = index
                if found.kind != "class":
                    found.definition = found.definition or index
                    found.last = self.pairs[index]
                    return found
                settled = True
            elif word == "=" and not settled:
                found.kind = "function" if found.parameters else "other"
                settled = True
            elif word == ":" and found.kind == "function":
                found.definition, settled = found.definition or index, True
            elif settled:
                pass
            elif word == "template":
                found.template = True
            elif word == "namespace" or (
                word == "extern" and words[index + 2 : index + 3] == ["{"]
            ):
                found.kind = "other" if words[first] == "using" else "namespace"
            elif word in ("using", "typedef", "static_assert", "enum") or word == "->":
                settled = True
            elif word in _CLASS_KEYS:
                found.kind = "class"
            elif word == "operator":
                name = index
                index += 3 if words[index + 1 : index + 3] == ["(", ")"] else 1
                while index < end and words[index] not in ("(", ";", "{", "["):
                    index += 1
                if words[index : index + 2] == ["[", "]"]:
                    index += 2
                if index >= end or words[index] != "(":
                    raise Unreadable("it declares an operator without parameters")
                found.kind, found.name, found.parameters = "function", name, index
            elif word == "(" and found.kind != "namespace":
                self._note_parameters(found, index)
            if words[index] in ("(", "[", "{"):
                index = self.pairs[index]
            elif words[index] == "<" and (not settled or found.kind == "function"):
                index = self._closing_angle(index, end) or index
            index += 1
        raise Unreadable("a declaration does not end")

    def _note_parameters(self, found: Declaration, parenthesis: int) -> None:
        name = parenthesis - 1
        if name > found.first and self.words[name] == ">":  # a specialisation: f<int>(...)
            angles = [i for i in self.outermost(found.first, parenthesis) if self.words[i] == "<"]
            name = angles[-1] - 1 if angles else name
        if name < found.first or self.tokens[name].kind != "name":
            return
        if self.words[name] not in _ANNOTATIONS and self.words[parenthesis + 1] not in ("*", "&"):
            found.kind, found.name, found.parameters = "function", name, parenthesis

    def _opens_body(self, found: Declaration, brace: int) -> bool:
        if found.kind == "function" and found.definition is not None:
            return self.words[brace - 1] in (")", "}", ".")  # else it initialises a member
        return found.kind != "other" and found.body is None
