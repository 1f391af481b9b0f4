"""Watch a model's calls: how long each module takes, and what it is given.

All that is kept is bounded by the model and by `MAX_SHAPES`, never by the number of calls.
"""

import statistics
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from kbench.frontends.capture import Unfit, calls, kv_cache
from kbench.frontends.capture.inputs import Statistics
from kbench.frontends.capture.structure import Structure
from kbench.protocol.layout import strided_copy

MAX_SHAPES = 32  # For each class.
_MAX_TIMED = 256  # Shapes of a class that are timed and counted apart.
_TIMES_KEPT = 15


@dataclass
class Seen:
    """The calls of one variant with one signature."""

    structure: Structure
    signature: str
    statistics: list[Statistics]
    calls: int = 0
    # Of the call with the largest values:
    peak: float = -1.0
    module: nn.Module | None = None
    arguments: Any = None
    device: torch.device | None = None
    output: Any = None
    training: dict[nn.Module, bool] = field(default_factory=dict)


@dataclass
class Timed:
    """The median is counted for every call, so that a first call's set-up is not."""

    times: deque[float] = field(default_factory=lambda: deque(maxlen=_TIMES_KEPT))
    calls: Counter[frozenset[type]] = field(default_factory=Counter)  # By the classes around.

    def add(self, seconds: float, around: frozenset[type]) -> None:
        self.times.append(seconds)
        self.calls[around] += 1

    @property
    def typical(self) -> float:
        return statistics.median_low(self.times) if self.times else 0.0


@dataclass
class Usage:
    """Of one class."""

    calls: int = 0
    backward: bool = False
    cache: str | None = None
    autocast: tuple[str, str] | None = None
    reason: str | None = None  # Why the first call that could not be recorded was not.
    seen: dict[Hashable, Seen] = field(default_factory=dict)
    timed: dict[Hashable, Timed] = field(default_factory=dict)

    def timer(self, key: Hashable) -> Timed:
        key = key if key in self.timed or len(self.timed) < _MAX_TIMED else None
        return self.timed.setdefault(key, Timed())


@dataclass
class _Frame:
    module: nn.Module
    key: Hashable
    around: frozenset[type]
    seen: Seen | None
    first_node: int  # The number that autograd gives its next node.
    seconds: float = 0.0


class _Stack(threading.local):
    def __init__(self) -> None:
        self.frames: list[_Frame] = []
        self.since = 0.0


class Recorder:
    def __init__(self, model: nn.Module, wanted: Callable[[type], bool]) -> None:
        """Classes that are not `wanted` are only timed."""
        self.usage: dict[type, Usage] = defaultdict(Usage)
        self._wanted, self._stack, self._open = wanted, _Stack(), True
        self._structures: dict[Hashable, Structure | str] = {}
        self._names: dict[type, list[str]] = {}
        self._hooks: list[Any] = []
        for module in model.modules():
            if not isinstance(module, torch.jit.ScriptModule):
                self._hooks += [
                    module.register_forward_pre_hook(self._enter, with_kwargs=True),
                    module.register_forward_hook(self._leave, prepend=True, always_call=True),
                ]

    def close(self) -> None:
        self._open = False
        for hook in self._hooks:
            hook.remove()

    def seconds(self) -> tuple[Counter[type], Counter[type]]:
        """For each class: without the modules inside it, and with them."""
        own, total = Counter[type](), Counter[type]()
        for cls, usage in self.usage.items():
            for timed in usage.timed.values():
                for around, count in timed.calls.items():
                    own.update({cls: count * timed.typical})
                    total.update(dict.fromkeys(around, count * timed.typical))
        return own, total

    def _enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        frames, usage, now = self._stack.frames, self.usage[type(module)], _now()
        if frames:
            frames[-1].seconds += now - self._stack.since
        usage.calls += 1
        key: Hashable = tuple(x.shape for x in calls.tensors((args, kwargs)) if not x.is_nested)
        seen = None
        if self._wanted(type(module)):
            try:
                key, seen = self._record(module, args, kwargs, usage)
            except Unfit as unfit:
                usage.reason = usage.reason or str(unfit)
        around = (frames[-1].around if frames else frozenset()) | {type(module)}
        frames.append(_Frame(module, key, around, seen, torch.autograd._get_sequence_nr()))
        self._stack.since = _now()

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        now, frames = _now(), self._stack.frames
        if not frames or frames[-1].module is not module:  # An earlier hook has raised.
            return
        frame, usage = frames.pop(), self.usage[type(module)]
        usage.timer(frame.key).add(frame.seconds + now - self._stack.since, frame.around)
        if frame.seen and frame.seen.output is None:
            try:
                frame.seen.output = calls.skeleton(output)
            except Unfit as unfit:
                usage.reason = usage.reason or str(unfit)
        self._time_backward(frame, output)
        self._stack.since = _now()

    def _record(
        self, module: nn.Module, args: Any, kwargs: dict[str, Any], usage: Usage
    ) -> tuple[Hashable, Seen | None]:
        structure = self._structure(module)
        if usage.seen and usage.autocast != calls.autocast():
            raise Unfit("it runs both with and without autocast")
        usage.autocast = calls.autocast()
        arguments = args
        if kwargs or any(map(kv_cache.is_cache, args)):
            if type(module) not in self._names:
                self._names[type(module)] = calls.positional_names(module)
            arguments = calls.by_keyword(self._names[type(module)], args, kwargs)
            for name in [name for name, value in arguments.items() if kv_cache.is_cache(value)][:1]:
                arguments[name] = kv_cache.read(arguments[name], kv_cache.layer_index(module))
                usage.cache = name
        tensors = list(calls.tensors(arguments))
        if any(x.layout != torch.strided or x.is_nested or x.is_meta for x in tensors):
            raise Unfit("it is given a sparse, nested or meta tensor")
        if len({x.device for x in tensors}) > 1:
            raise Unfit("it is given tensors on several devices")
        if isinstance(arguments, dict):
            signature = calls.spell(calls.key(arguments.values()), list(arguments))
            order = [name for name in self._names[type(module)] if name in arguments]
            arguments = {name: arguments[name] for name in (*order, *sorted(arguments))}
            tensors = list(calls.tensors(arguments))
        else:
            signature = calls.spell(calls.key(arguments))
        key = (structure.fingerprint, signature)
        if key not in usage.seen and not _make_room(usage, key):
            return key, None
        seen = usage.seen.setdefault(key, Seen(structure, signature, []))
        seen.statistics = seen.statistics or [Statistics() for _ in tensors]
        seen.calls += 1
        peak = max((s.add(x) for s, x in zip(seen.statistics, tensors, strict=True)), default=0.0)
        if peak > seen.peak:
            with torch.inference_mode(False):
                seen.arguments = tree_map_only(Tensor, lambda x: strided_copy(x, "cpu"), arguments)
            seen.peak, seen.module = peak, module
            seen.device = next((x.device for x in tensors), None)
            seen.training = {part: part.training for part in module.modules()}
        return key, seen

    def _structure(self, module: nn.Module) -> Structure:
        first = next(module.parameters(), None)
        key = (id(module), module.training, getattr(first, "dtype", None))
        if key not in self._structures:
            try:
                if "forward" in vars(module):
                    raise Unfit("its forward has been replaced on the instance")
                with torch.inference_mode(False):
                    self._structures[key] = Structure(module)
            except Unfit as unfit:
                self._structures[key] = str(unfit)
        if isinstance(found := self._structures[key], str):
            raise Unfit(found)
        return found

    def _time_backward(self, frame: _Frame, output: Any) -> None:
        """Claim the nodes of autograd that this call made, and no module inside it."""
        waiting, visited = [x.grad_fn for x in calls.tensors(output)], set()
        while waiting:
            node: Any = waiting.pop()
            if node is None or node in visited or hasattr(node, "variable"):
                continue
            visited.add(node)
            if node._sequence_nr() >= frame.first_node:
                waiting += [following for following, _ in node.next_functions]
                if "kbench" not in node.metadata:
                    node.metadata["kbench"] = True
                    self._time_node(node, type(frame.module), frame.key, frame.around)

    def _time_node(self, node: Any, cls: type, key: Hashable, around: frozenset[type]) -> None:
        name, start = node.name(), 0.0

        def before(_: Any) -> None:
            nonlocal start
            start = _now() if self._open else 0.0

        def after(*_: Any) -> None:
            if self._open:
                self.usage[cls].timer((key, name)).add(_now() - start, around)
                for each in around:
                    self.usage[each].backward = True

        node.register_prehook(before)
        node.register_hook(after)


def _make_room(usage: Usage, key: Hashable) -> bool:
    """A new shape displaces the one that has taken least time, once it has taken twice that."""
    if len(usage.seen) < MAX_SHAPES:
        return True

    def spent(shape: Hashable) -> float:
        timed = usage.timed.get(shape)
        return timed.typical * timed.calls.total() if timed else 0.0

    if spent(key) <= 2 * spent(least := min(usage.seen, key=spent)):
        return False
    del usage.seen[least]
    return True


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()
