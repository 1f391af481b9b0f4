"""Guess the builds that a solution will ask for, without running it. A wrong guess is harmless."""

import ast
from collections import ChainMap
from contextlib import suppress
from typing import Any

from kbench.build.architectures import VARIABLE
from kbench.build.constants import Evaluator, Exhausted, Unknown, dotted, last_name
from kbench.build.spec import BuildSpec, inline_spec

_LONGEST_SOURCE = 1 << 20
_MOST_BUILDS = 8
_DEEPEST_CALL = 3
# Arguments that change nothing in a build, and so need not be known.
_IRRELEVANT = ("verbose", "build_directory", "keep_intermediates")

Names = ChainMap[str, Any]


def predict(source: str) -> list[BuildSpec]:
    if len(source) > _LONGEST_SOURCE or "load_inline" not in source:
        return []
    walk = _Walk()
    with suppress(SyntaxError, ValueError, RecursionError, MemoryError, Exhausted):
        walk.module(ast.parse(source))
    return list(walk.specs.values())[:_MOST_BUILDS]


class _Walk:
    def __init__(self) -> None:
        self.specs: dict[str, BuildSpec] = {}
        self._evaluator = Evaluator()
        self._globals: Names = ChainMap()
        self._loaders = {"load_inline"}
        self._functions: dict[str, ast.FunctionDef] = {}
        self._pending: list[tuple[ast.FunctionDef, Names]] = []
        self._called: set[ast.FunctionDef] = set()
        self._depth = 0
        self._environment: dict[str, Any] = {}  # What the solution has put in `os.environ`.

    def module(self, tree: ast.Module) -> None:
        self._block(tree.body, self._globals)
        # Methods, and functions that only they call, run once the module is complete.
        for function, names in reversed(self._pending):
            if function not in self._called:
                self._enter(function, names, None)

    def _block(self, statements: list[ast.stmt], names: Names) -> None:
        for statement in statements:
            self._evaluator.spend()
            self._statement(statement, names)

    def _statement(self, node: ast.stmt, names: Names) -> None:
        match node:
            case ast.ImportFrom(names=aliases):
                self._loaders |= {a.asname for a in aliases if a.name == "load_inline" and a.asname}
            case ast.FunctionDef():
                self._functions[node.name] = node
                self._pending.append((node, names))
            case ast.ClassDef():
                members = names.new_child()
                self._block(node.body, members)
                for key, value in list(members.maps[0].items()):
                    members[f"self.{key}"] = names[f"{node.name}.{key}"] = value
            case ast.If(test, body, orelse):
                if not (isinstance(test, ast.Compare) and dotted(test.left) == "__name__"):
                    taken = self._known(test, names)
                    self._block(body if taken else orelse, names)
                    environment = self._environment.copy()
                    self._block(orelse if taken is Unknown else [], names.new_child())
                    self._environment = environment
            case ast.Try(body=body) | ast.With(body=body) | ast.For(body=body):
                self._block(body, names)
            case _:
                for call in ast.walk(node):
                    self._evaluator.spend()
                    if isinstance(call, ast.Call):
                        self._call(call, names)
                self._assign(node, names)

    def _assign(self, node: ast.stmt, names: Names) -> None:
        match node:
            case ast.Assign([ast.Subscript(target, key)], value) if last_name(target) == "environ":
                self._environment[str(self._known(key, names))] = self._known(value, names)
            case ast.Delete([ast.Subscript(target, key)]) if last_name(target) == "environ":
                self._environment.pop(str(self._known(key, names)), None)
            case ast.Assign(targets, value):
                names.update(dict.fromkeys(map(dotted, targets), self._known(value, names)))
            case ast.AnnAssign(target=target, value=ast.expr() as value):
                names[dotted(target)] = self._known(value, names)
            case ast.AugAssign(target, op, value):
                names[dotted(target)] = self._known(ast.BinOp(target, op, value), names)

    def _known(self, node: ast.expr, names: Names) -> Any:
        try:
            return self._evaluator.value(node, names)
        except Unknown:
            return Unknown

    def _call(self, call: ast.Call, names: Names) -> None:
        name = last_name(call.func)
        if name in self._loaders:
            relevant = [keyword for keyword in call.keywords if keyword.arg not in _IRRELEVANT]
            with suppress(Unknown, TypeError, ValueError):
                call = ast.Call(call.func, call.args, relevant)
                arguments, keywords = self._evaluator.arguments(call, names)
                spec = inline_spec(*arguments, **keywords)
                # A list that is computed is most likely the card's own architecture.
                listed = self._environment.get(VARIABLE)
                spec = spec.with_arch_list(listed if isinstance(listed, str) else "")
                self.specs[spec.identity] = spec
        elif name in ("setdefault", "update", "pop") and dotted(call.func).endswith(
            f"environ.{name}"
        ):
            with suppress(Unknown, TypeError, ValueError, KeyError):
                arguments, keywords = self._evaluator.arguments(call, names)
                getattr(self._environment, name)(*arguments, **keywords)
        elif isinstance(call.func, ast.Name) and name in self._functions:
            self._enter(self._functions[name], names, call)

    def _enter(self, function: ast.FunctionDef, outer: Names, call: ast.Call | None) -> None:
        if self._depth >= _DEEPEST_CALL:
            return
        self._called.add(function)
        signature = function.args
        parameters = [parameter.arg for parameter in signature.posonlyargs + signature.args]
        self._evaluator.spend(len(parameters) * 1000)
        given = dict(zip(reversed(parameters), reversed(signature.defaults), strict=False))
        if call:
            given |= dict(zip(parameters, call.args, strict=False))
            given |= {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}
        local = dict.fromkeys(parameters, Unknown)
        local |= {name: self._known(node, outer) for name, node in given.items()}
        self._depth += 1
        self._block(function.body, (self._globals if call else outer).new_child(local))
        self._depth -= 1
