"""What stands in for `forward` in one instance. A call that was not judged goes to the original."""

import functools
import types
import warnings
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from kbench.frontends.capture import Unfit, calls, instances, kv_cache
from kbench.frontends.capture.loading import Run
from kbench.frontends.capture.structure import Structure
from kbench.worker.outputs import flatten
from kbench.worker.weights import named_tensors

OTHER_ARGUMENTS = "another shape, type or argument"
OTHER_DEVICE = "another device"
UNALIGNED = "a tensor that is not aligned to 16 bytes"
GRADIENTS = "gradients that were not checked"
COPIES = "gradients of weights that the solution has copied"
AUTOCAST = "another setting of autocast"
OTHER_MODULE = "a module that is not as it was captured"
_MAX_REMEMBERED = 512  # Signatures.


@dataclass
class Counts:
    """Of the calls of all instances of one class."""

    solution: int = 0
    original: Counter[str] = field(default_factory=Counter)
    """By the reason."""
    example: str = field(default="", compare=False)
    """The arguments of a call that was not judged."""


class Swap:
    def __init__(self, module: nn.Module, run: Run, counts: Counts, structure: Structure) -> None:
        self.module, self._run, self._counts = module, run, counts
        self._original = type(module).forward
        self._names, self._cache = calls.positional_names(module), run.manifest.cache
        self._layer = kv_cache.layer_index(module) if self._cache else 0
        self._device = judged_device(run)
        self._bind(structure)
        self.forward = types.MethodType(self._dispatcher(), module)

    def _bind(self, structure: Structure | None) -> None:
        """Construct the solution for the module as it is now, and note what that rests on."""
        module, weights = self.module, named_tensors(self.module)
        variant = structure and self._run.manifest.variants.get(structure.fingerprint)
        self._routes: dict[Any, Any] = {}
        self._judged = {c.signature: c.output for c in self._run.calls if c.variant == variant}
        self._refusal = None if self._judged else OTHER_MODULE
        if any(x.device != self._device for x in weights.values()):
            self._refusal = OTHER_DEVICE
        self._no_gradients = None if self._run.verdict.backward else GRADIENTS
        if variant and not self._refusal:
            with instances.constructing(), self._run.as_in_the_judge():
                self._instance = self._run.factory(variant).construct(module, self._device)
            self._solution: Any = self._first_call
            self._weights = {id(x) for x in weights.values()}
            self._held = self._own_tensors()
            self._no_gradients = self._no_gradients or (
                None if self._instance.trainable else COPIES
            )
        self._parameters = list(module.parameters())
        self._mode = module.training if not structure or structure.has_modes else None
        self._members: list[tuple[dict[str, Any], str, Any]] = [
            (p._modules, *pair) for p in module.modules() for pair in p._modules.items()
        ]
        for name, x in weights.items():
            path, _, key = name.rpartition(".")
            self._members.append((instances.holder(module.get_submodule(path), key), key, x))
        # `Module.to` moves the memory of a parameter, and leaves its version as it is.
        self._addresses = [(x, x.data_ptr()) for x in list(weights.values())[:1]]
        versioned = [x for x in weights.values() if not x.is_inference() and not self._refusal]
        self._versions = [(x, x._version) for x in versioned]

    def _first_call(self, /, *args: Any, **kwargs: Any) -> Any:
        """It may still import the solution's files, or ask for a build."""
        self._solution = self._instance.model.forward
        if self._run.manifest.autocast:
            self._solution = functools.partial(_without_autocast, self._device.type, self._solution)
        with self._run.as_in_the_judge():
            return self._solution(*args, **kwargs)

    def _rebind(self) -> None:
        try:
            self._bind(Structure(self.module))
        except Unfit:
            self._bind(None)

    def _weights_changed(self) -> None:
        """Only a solution that has made something of them, early or late, is constructed anew."""
        if not self._instance.shared or self._own_tensors() != self._held:
            self._rebind()
        else:
            self._versions = [(x, x._version) for x, _ in self._versions]

    def _own_tensors(self) -> list[tuple[int, int]]:
        """They change when a solution packs its weights in its first call."""
        held = (x for part in self._instance.model.modules() for x in calls.tensors(vars(part)))
        own = [x for x in held if id(x) not in self._weights]
        return [(id(x), -1 if x.is_inference() else x._version) for x in own]

    def _route(self, key: Any, arguments: Any) -> Any:
        """The reason for the original, or the form of the output in a tuple."""
        if len(self._routes) >= _MAX_REMEMBERED:
            self._routes.clear()
        signature = calls.spell(*key) if isinstance(arguments, dict) else calls.spell(key)
        tensors = list(calls.tensors(arguments))
        route: Any = (self._judged.get(signature),)
        if any(x.device != self._device for x in tensors):
            route = OTHER_DEVICE
        elif signature not in self._judged:
            route, self._counts.example = OTHER_ARGUMENTS, signature
        elif any(x.data_ptr() % 16 for x in tensors):
            route = UNALIGNED
        self._routes[key] = self._refusal or route
        return self._routes[key]

    def _refuses_gradients(self, arguments: Any) -> bool:
        if not any(x.requires_grad for x in (*self._parameters, *calls.tensors(arguments))):
            return False
        if self._no_gradients == GRADIENTS and not self._counts.original[GRADIENTS]:
            warnings.warn(
                f"kbench: {self._run.manifest.module} runs its original code, since the solution's "
                "gradients were not checked. Use torch.no_grad(), or submit it with --backward.",
                stacklevel=2,
            )
        return True

    def _dispatcher(self) -> Any:
        """One flat function, since every call of Python costs a tenth of the budget of 3 µs."""
        module, original, counts = self.module, self._original, self._counts
        names, cache_name, layer, key_of = self._names, self._cache, self._layer, calls.key
        compiling, autocast = torch.compiler.is_dynamo_compiling, torch._C._is_any_autocast_enabled
        tracking, judged_autocast = torch.is_grad_enabled, self._run.manifest.autocast

        @functools.wraps(original)
        def forward(owner: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if compiling() or owner is not module:  # A deep copy has weights of its own.
                return original(owner, *args, **kwargs)
            for holder, name, member in self._members:
                if holder.get(name) is not member:
                    self._rebind()
                    break
            for x, address in self._addresses:
                if x.data_ptr() != address:
                    self._rebind()
            if self._mode is not None and self._mode is not module.training:
                self._rebind()
            for x, version in self._versions:
                if x._version != version:
                    self._weights_changed()
                    break
            arguments: Any = args
            cache = None
            try:
                if kwargs or (cache_name and any(map(kv_cache.is_cache, args))):
                    arguments = calls.by_keyword(names, args, kwargs) if args else kwargs
                    if cache_name and (cache := arguments.get(cache_name)) is not None:
                        arguments = arguments | {cache_name: kv_cache.read(cache, layer)}
                    key: Any = (key_of(arguments.values()), tuple(arguments))
                else:
                    key = key_of(args)
                route = self._routes.get(key) or self._route(key, arguments)
            except (Unfit, RuntimeError):  # Such as a tensor without memory, under `vmap`.
                route = OTHER_ARGUMENTS
            if type(route) is tuple:
                if (judged_autocast or autocast()) and calls.autocast() != judged_autocast:
                    route = AUTOCAST
                elif tracking() and self._no_gradients and self._refuses_gradients(arguments):
                    route = self._no_gradients
            if type(route) is str:
                counts.original[route] += 1
                return original(owner, *args, **kwargs)
            counts.solution += 1
            result = self._solution(*args) if arguments is args else self._solution(**arguments)
            if route[0] == "contiguous" and type(result) is Tensor:
                return result.contiguous()
            leaves = _leaves(result)
            output = calls.rebuild(route[0], leaves)
            if cache is not None:
                kv_cache.write(cache, layer, arguments[cache_name], *leaves)
            return output

        return forward


def judged_device(run: Run) -> torch.device:
    if run.verdict.machine.device == "cuda" and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device(run.verdict.machine.device)


def _without_autocast(device: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The judge calls a solution without it: the problem's `forward` has its own."""
    torch.set_autocast_enabled(device, False)
    try:
        return function(*args, **kwargs)
    finally:
        torch.set_autocast_enabled(device, True)


def _leaves(result: Any) -> Any:
    if type(result) is tuple:  # The usual case, without the names that `flatten` makes.
        parts = [x for part in result for x in (part if type(part) is tuple else [part])]
        if all(x is None or type(x) is Tensor for x in parts):
            return iter([x for x in parts if x is not None])
    return (leaf for _, leaf in flatten(result))
