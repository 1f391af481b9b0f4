"""The values of Python expressions that need no running: text, numbers and containers of them."""

import ast
import operator
import re
import textwrap
from collections.abc import Callable, Mapping
from typing import Any

_STEPS = 200_000
_CHARACTERS = 32 << 20  # over all values made
_LARGEST_NUMBER = 1 << 64
_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Div: operator.truediv,
    ast.Mod: operator.mod,
}
_TEXT_METHODS = frozenset({"strip", "lstrip", "rstrip", "lower", "upper", "split"})
_FUNCTIONS: dict[str, Callable[..., Any]] = {"dedent": textwrap.dedent, "dict": dict, "list": list}
# Fields whose width is not stated, so that formatting cannot make a huge value.
_PLAIN_FIELDS = re.compile(r"(?:[^{}]|\{\{|\}\}|\{\w*\})*+")
_PLAIN_PERCENTS = re.compile(r"(?:[^%]|%(?:\(\w+\))?[%sdif])*+")


class Unknown(Exception):
    """The value cannot be told without running the program."""


class Exhausted(Exception):
    """The budget is spent."""


class Evaluator:
    """Names are dotted, so that `self.source` is one."""

    def __init__(self) -> None:
        self._steps, self._characters = _STEPS, _CHARACTERS

    def spend(self, characters: int = 0) -> None:
        self._steps -= 1
        self._characters -= characters
        if self._steps < 0 or self._characters < 0:
            raise Exhausted

    def value(self, node: ast.expr, names: Mapping[str, Any]) -> Any:
        try:
            value = self._evaluate(node, names)
        except (TypeError, ValueError, LookupError, ArithmeticError) as error:
            raise Unknown from error
        if value is Unknown or (isinstance(value, int) and abs(value) > _LARGEST_NUMBER):
            raise Unknown
        self.spend(self._size(value))
        return value

    def arguments(self, call: ast.Call, names: Mapping[str, Any]) -> tuple[list, dict[str, Any]]:
        keywords: dict[str, Any] = {}
        for keyword in call.keywords:
            value = self.value(keyword.value, names)
            if keyword.arg is None and not isinstance(value, dict):
                raise Unknown
            keywords |= value if keyword.arg is None else {keyword.arg: value}
        return self._items(call.args, names), keywords

    def _size(self, value: Any) -> int:
        if isinstance(value, dict):
            value = list(value.items())
        if isinstance(value, list | tuple):
            self.spend()
            return sum(self._size(item) + 8 for item in value)
        return len(value) if isinstance(value, str | bytes) else 1

    def _items(self, nodes: list[ast.expr], names: Mapping[str, Any]) -> list:
        items = []
        for node in nodes:
            if not isinstance(node, ast.Starred):
                items.append(self.value(node, names))
            elif isinstance(more := self.value(node.value, names), list | tuple):
                items += more
            else:
                raise Unknown
        return items

    def _evaluate(self, node: ast.expr, names: Mapping[str, Any]) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name() | ast.Attribute():
                return names[dotted(node)]
            case ast.List(items):
                return self._items(items, names)
            case ast.Tuple(items):
                return tuple(self._items(items, names))
            case ast.Dict(keys, values) if None not in keys:
                known = [key for key in keys if key is not None]
                return dict(zip(self._items(known, names), self._items(values, names), strict=True))
            case ast.JoinedStr(parts):
                return "".join(self._items(parts, names))
            case ast.FormattedValue(value, -1, None):
                return format(self.value(value, names))
            case ast.UnaryOp(ast.USub(), operand):
                return -self.value(operand, names)
            case ast.Subscript(value, index):
                return self.value(value, names)[self.value(index, names)]
            case ast.IfExp(test, body, orelse):
                return self.value(body if self.value(test, names) else orelse, names)
            case ast.BinOp(left, op, right):
                return self._combine(self.value(left, names), op, self.value(right, names))
            case ast.Call():
                return self._call(node, names)
        raise Unknown

    def _combine(self, left: Any, op: ast.operator, right: Any) -> Any:
        if isinstance(op, ast.Mod) and isinstance(left, str) and _PLAIN_PERCENTS.fullmatch(left):
            self.spend(left.count("%") * self._size(right))
        elif not isinstance(op, ast.Add) and {type(left), type(right)} - {int, float}:
            raise Unknown
        return _ARITHMETIC[type(op)](left, right)

    def _call(self, call: ast.Call, names: Mapping[str, Any]) -> Any:
        name = last_name(call.func)
        arguments, keywords = self.arguments(call, names)
        size = self._size([arguments, keywords])
        if name in _FUNCTIONS:
            if name == "dedent" and not all(isinstance(text, str) for text in arguments):
                raise Unknown
            self.spend(8 * size)
            return _FUNCTIONS[name](*arguments, **keywords)
        if not isinstance(call.func, ast.Attribute):
            raise Unknown
        text = self.value(call.func.value, names)
        if not isinstance(text, str):
            raise Unknown
        if name == "join":
            self.spend(len(text) * len(arguments[0]))
        elif name == "replace":
            self.spend(text.count(arguments[0]) * size)
        elif name == "format" and _PLAIN_FIELDS.fullmatch(text):
            self.spend(text.count("{") * size)
        elif name not in _TEXT_METHODS or size > 1000:
            raise Unknown
        return getattr(text, name)(*arguments, **keywords)


def dotted(node: ast.expr) -> str:
    """`a.b.c` for a chain of names, and an impossible name for anything else."""
    if isinstance(node, ast.Attribute):
        return f"{dotted(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else "?"


def last_name(node: ast.expr) -> str:
    return node.attr if isinstance(node, ast.Attribute) else dotted(node)
