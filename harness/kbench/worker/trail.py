"""The values that a solution's forward goes through: its modules' outputs, and its variables.

Kernels are launched behind torch's back, so the variables are read after each statement.
"""

import ast
import contextlib
import functools
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from kbench.protocol.messages import MAX_VALUES, Value
from kbench.protocol.sketch import sketch
from kbench.schema.solution import MAIN_FILE
from kbench.worker.steps import hooked, line_in, tensors_in

_ALLOCATES = re.compile(r"(new_)?(empty|zeros|ones|full)(_like|_strided)?")
_COMPOUND = (ast.FunctionDef, ast.ClassDef, ast.For, ast.While, ast.If, ast.With, ast.Try)


class Trail:
    def __init__(self) -> None:
        self.values: list[Value] = []
        self._known = WeakIdKeyDictionary()  # The last sketch of each tensor.
        self._given: list[list[float]] = []
        self._statements: dict[FrameType, ast.stmt | None] = {}
        self._looks = 0

    @contextlib.contextmanager
    def on(self, model: nn.Module, inputs: list[Tensor]) -> Iterator[None]:
        paths = {module: path for path, module in model.named_modules() if path}
        for x in (*inputs, *model.parameters(), *model.buffers()):
            self._known[x] = None  # Not worth a look.

        def enter(module: nn.Module, args: object) -> None:
            self._given.append(next((self._sketch(x) for x in tensors_in(args)), []))

        def leave(module: nn.Module, _: object, result: object) -> None:
            given, frame = self._given.pop(), line_in(MAIN_FILE)
            for y in tensors_in(result)[:1]:
                path, line = paths[module][:400], frame.f_lineno if frame else None
                self._note(y, f"`{path}`", line, modules=[path], given=given)

        with hooked(paths, enter, leave):
            sys.settrace(self._follow)
            try:
                yield
            finally:
                sys.settrace(None)

    def _follow(self, frame: FrameType, event: str, result: object) -> Any:
        if not frame.f_code.co_filename.endswith(MAIN_FILE) or self._looks > 4 * MAX_VALUES:
            return None
        done = self._statements.pop(frame, None)
        if event != "return":
            self._statements[frame] = _statements(frame.f_code.co_filename).get(frame.f_lineno)
        if done and event in ("line", "return") and done is not self._statements.get(frame):
            for name in _variables(done):
                x = frame.f_locals.get(name)
                if isinstance(x, Tensor) and self._known.get(x, []) is not None:
                    self._note(x, f"`{name[:400]}`", done.lineno)
            for y in tensors_in(result)[:1]:
                self._note(y, "the result", done.lineno)
        return self._follow

    def _sketch(self, x: Tensor) -> list[float]:
        self._looks += 1
        dense = x.layout == torch.strided and not x.is_meta and not x.is_quantized
        return sketch(x) if dense and self._looks <= 4 * MAX_VALUES else []

    def _note(self, x: Tensor, name: str, line: int | None, **more: Any) -> None:
        now = self._sketch(x)
        if now and (more or now != self._known.get(x)) and len(self.values) < MAX_VALUES:
            self._known[x] = now
            self.values.append(Value(name=name, line=line, elements=x.numel(), sketch=now, **more))


@functools.cache
def _statements(file: str) -> dict[int, ast.stmt]:
    """The simple ones, by each of their lines."""
    return {
        line: node
        for node in ast.walk(ast.parse(Path(file).read_text(encoding="utf-8")))
        if isinstance(node, ast.stmt) and not isinstance(node, _COMPOUND)
        for line in range(node.lineno, (node.end_lineno or node.lineno) + 1)
    }


def _variables(statement: ast.stmt) -> list[str]:
    """Those that it may have given a value: what it assigns, and what it passes to a call."""
    nodes = list(ast.walk(statement))
    if any(isinstance(node, ast.Attribute) and _ALLOCATES.fullmatch(node.attr) for node in nodes):
        return []
    names = [node for node in nodes if isinstance(node, ast.Name)]
    if assigned := [node.id for node in names if isinstance(node.ctx, ast.Store)]:
        return assigned
    return [] if isinstance(statement, ast.Assert) else [*dict.fromkeys(n.id for n in names)]
