"""What stands in for one instance's `forward`, or for a function.

A call that was not judged goes to the original. In eager mode the solution is called directly,
and a compiler is given an operator.
"""

import inspect
from typing import Any

import torch
from torch import nn

from kbench.runtime import Unfit, caches, calls, functions, guards, manifest, operators, tracing
from kbench.runtime.binding import MAX_REMEMBERED, Binding
from kbench.runtime.cache_state import layer_numbers
from kbench.runtime.kernel import Kernel
from kbench.worker.weights import named_tensors

OTHER_ARGUMENTS = "another shape, type or argument"
OTHER_DEVICE = "another device"
UNALIGNED = "a tensor that is not aligned to 16 bytes"
GRADIENTS = "gradients that were not checked: use torch.no_grad(), or submit it with --backward"
COPIES = "gradients of weights that the solution has copied"
AUTOCAST = "another setting of autocast"
OTHER_MODULE = "a module that is not as it was captured"
HOOKED = "a hook or a patch inside the module"
TRANSFORMED = "tracing, forward-mode gradients or another transform"
_COPIED = ("module", "kernel", "_names", "_cache", "_layer", "_view")


class Swap(functions.StandIn):
    def __init__(self, module: nn.Module, kernel: Kernel) -> None:
        self.module, self.kernel = module, kernel
        self._names, self._cache = calls.positional_names(module), kernel.manifest.cache
        self._layer, *others = layer_numbers(module) or [None]
        if others or self._layer is None:  # No call of it with a cache was judged.
            self._cache = None
        self._view: tracing.View | None = None
        self._start()

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in _COPIED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Its module is not whole yet, so the rest waits for the first call."""
        vars(self).update(state, _classes=None)

    @property
    def __signature__(self) -> inspect.Signature:
        return calls.signature(self.module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return self._traced(args, kwargs)
        if guards.is_transformed():
            if torch.compiler.is_exporting():
                return self._traced(args, kwargs)
            return self._fall_back(TRANSFORMED, args, kwargs)
        if self._classes is None:
            self._start()
        if self._binding and self._binding.is_watched:
            with guards.MARKING:
                try:
                    return self._call(args, kwargs)
                finally:
                    self._mark()
        return self._call(args, kwargs)

    def _mark(self) -> None:
        if self._binding:
            self._binding.mark()
            if self._view:  # It may have packed its weights in its first call.
                self._view.has_copies = self._binding.has_copies

    def _start(self) -> None:
        self._binding: Binding | None = None
        self._variant: str | None = None
        self._examine()
        self._classes: Any = guards.Classes(self.module)

    def _examine(self, *, stale: bool = False) -> None:
        """Note what the module is now. The solution stays if that leaves its tensors alone."""
        module, kernel, binding = self.module, self.kernel, self._binding
        (variant, structure), tensors = kernel.variant_of(module), named_tensors(module)
        self._hooked = guards.is_intercepted(module)
        self._snapshot = guards.Snapshot.of_module(module, structure.settings if structure else ())
        self._parameters = list(module.parameters())
        self._routes: dict[Any, Any] = {}
        self._refusal = None if variant else OTHER_MODULE
        if any(x.device != kernel.device for x in tensors.values() if x.is_floating_point()):
            self._refusal = OTHER_DEVICE
        if self._refusal or not variant or not structure:
            self._binding, self._addresses = None, [(x, x.data_ptr()) for x in tensors.values()]
            return
        same = binding and all(tensors.get(name) is x for name, x in binding.tensors.items())
        if not binding or stale or not same or variant != self._variant:
            self._binding = binding = Binding(kernel, variant, tensors)
        self._variant, self._no_gradients = variant, None if kernel.backward else GRADIENTS
        if kernel.backward and not binding.instance.trainable:
            self._no_gradients = COPIES
        if not self._hooked:
            self._view = tracing.View(module, variant, structure, binding)

    def _route(self, key: Any, arguments: Any) -> manifest.Call | str:
        """The call that was judged, or the reason for the original."""
        if len(self._routes) >= MAX_REMEMBERED:
            self._routes.clear()
        judged, tensors = self.kernel.manifest.calls, list[torch.Tensor]()
        place = manifest.place(judged, self._variant, calls.split(arguments, tensors), tensors)
        route = judged[place] if place >= 0 else OTHER_ARGUMENTS
        if any(x.device != self.kernel.device for x in tensors):
            route = OTHER_DEVICE
        elif place >= 0 and any(x.data_ptr() % 16 for x in tensors):
            route = UNALIGNED
        self._routes[key] = self._refusal or (HOOKED if self._hooked else route)
        return self._routes[key]

    def _arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """As the judge passes them, and the cache that is among them."""
        name = self._cache
        by_name = kwargs or (name and any([caches.is_cache(x) for x in args]))
        if not by_name or len(args) > len(self._names):
            return (args, kwargs) if kwargs else args, None  # No judged call has the former.
        arguments = calls.by_keyword(self._names, args, kwargs) if args else kwargs
        if name and (cache := arguments.get(name)) is not None:
            return arguments | {name: caches.read(cache, self._layer, self.kernel.device)}, cache
        return arguments, None

    def _output(self, call: manifest.Call, outputs: list[Any], arguments: Any, cache: Any) -> Any:
        leaves = iter(outputs)
        output = calls.rebuild(call.output, leaves)
        if cache is not None:
            earlier, device = arguments[self._cache], self.kernel.device
            caches.write(cache, self._layer, earlier, call.updates, leaves, device)
        return output

    def _original(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return type(self.module).forward(self.module, *args, **kwargs)

    def _fall_back(
        self, reason: str, args: tuple[Any, ...], kwargs: dict[str, Any], spelled: str = ""
    ) -> Any:
        self.kernel.note_fallback(reason, spelled)
        return self._original(args, kwargs)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Flat, since it is on the path of every call."""
        if self._binding.is_stale() if self._binding else self._has_moved():
            self._examine(stale=True)
        if not self._classes.are_unchanged():
            return self._fall_back(OTHER_MODULE, args, kwargs)
        if not self._snapshot.holds():
            self._examine()
        arguments, cache = self._arguments(args, kwargs) if kwargs or self._cache else (args, None)
        try:
            if type(arguments) is dict:
                key: Any = (calls.key(arguments.values()), tuple(arguments))
            else:
                key = (calls.key(arguments),)
        except (Unfit, RuntimeError):  # Such as a tensor without memory.
            return self._fall_back(OTHER_ARGUMENTS, args, kwargs)
        route = self._routes.get(key) or self._route(key, arguments)
        if isinstance(route, str):
            spelled = calls.spell(*key) if route is OTHER_ARGUMENTS else ""
            return self._fall_back(route, args, kwargs, spelled)
        autocast = self.kernel.manifest.autocast
        if (autocast or torch._C._is_any_autocast_enabled()) and calls.autocast() != autocast:
            return self._fall_back(AUTOCAST, args, kwargs)
        if self._no_gradients and torch.is_grad_enabled():  # noqa: SIM102
            if any(x.requires_grad for x in (*self._parameters, *calls.tensors(arguments))):
                return self._fall_back(self._no_gradients, args, kwargs)
        self.kernel.counts.solution += 1
        outputs = self._binding.call(arguments, key, arguments)  # type: ignore[union-attr]
        if route.output == "contiguous" and cache is None:
            return outputs[0].contiguous()
        return self._output(route, outputs, arguments, cache)

    def _has_moved(self) -> bool:
        return any(x.data_ptr() != address for x, address in self._addresses)

    def _traced(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The compiler guards on all that this reads, and traces it again if that changes."""
        kernel, view = self.kernel, self._view
        tensors: list[torch.Tensor] = []
        (arguments, cache), judged = self._arguments(args, kwargs), tracing.judged(kernel.name)
        form, reason = calls.split(arguments, tensors), None
        if view is None or not view.holds(self.module):
            reason = OTHER_MODULE
        elif (place := manifest.place(judged, view.variant, form, tensors)) < 0:
            reason = OTHER_ARGUMENTS
        elif any([x.device != kernel.device for x in tensors]):
            reason = OTHER_DEVICE
        elif calls.autocast() != kernel.manifest.autocast:
            reason = AUTOCAST
        elif torch.is_grad_enabled() and (not kernel.backward or not view.trainable):  # noqa: SIM102
            if any([x.requires_grad for x in (*tensors, *view.weights(self.module))]):
                reason = COPIES if kernel.backward else GRADIENTS
        if reason or view is None:
            spelled = calls.outline(form) if reason == OTHER_ARGUMENTS else ""
            tracing.note_fallback(kernel.name, reason, spelled)
            return self._original(args, kwargs)
        operator = operators.choose(packs=view.has_copies)
        outputs = operator(kernel.name, place, view.names, tensors, view.weights(self.module))
        call, first = judged[place], len(outputs) - len(judged[place].written)
        for number, new in zip(call.written, outputs[first:], strict=True):
            tensors[number].copy_(new)
        return self._output(call, outputs[:first], arguments, cache)
