"""Solutions as an operator of PyTorch, which compiled and exported graphs keep.

It takes the name of a loaded solution, the place of a judged call, and all tensors, the weights
too. So a graph refers to no module, and serves every layer and every copy of a model. It returns
the outputs, and then new values for the inputs that the call changes.
"""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from kbench.errors import UsageError
from kbench.runtime import calls, guards, instances
from kbench.runtime.binding import MAX_REMEMBERED, Binding, leaves
from kbench.runtime.kernel import LOADED, Kernel
from kbench.runtime.manifest import Call, Layout

_NAMESPACE = __name__.partition(".")[0]  # Each exported package has operators of its own.
_ARGUMENTS = "str solution, int call, str names, Tensor[] inputs, Tensor[] weights"
_LIBRARY = torch.library.Library(_NAMESPACE, "FRAGMENT")
_BINDINGS: dict[tuple[Any, ...], Binding] = {}
_AS_IT_IS = contextlib.nullcontext()


class _Sized(NamedTuple):
    """A judged call at one set of sizes and strides."""

    kind: tuple[int, ...]
    copied: frozenset[int]  # The inputs that it changes, and those with other strides.
    outputs: list[tuple[Layout, torch.Size, tuple[int, ...]]]


def _forward(
    solution: str, place: int, names: str, inputs: list[Tensor], weights: list[Tensor]
) -> list[Tensor]:
    kernel, call = _find(solution, place)
    sized, inputs = _as_judged(kernel, place, inputs)
    with torch.no_grad() if torch.is_grad_enabled() else _AS_IT_IS, guards.MARKING:
        binding = _bound(kernel, call, names, weights)
        arguments = calls.join(call.form, iter(inputs))
        kernel.counts.solution += 1
        outputs = binding.call(arguments, sized.kind, may_alias=())
        binding.mark()
    if call.outputs is None:
        return [_dense(y) for y in outputs] + [_dense(inputs[n]) for n in call.written]
    for n, (y, (layout, shape, strides)) in enumerate(zip(outputs, sized.outputs, strict=True)):
        if y.shape != shape:
            raise UsageError(
                f"The sizes that {kernel.manifest.module} returns depend on its inputs' values, "
                "so its solution cannot go into a compiled model."
            )
        if y.storage_offset() or (y.stride() != strides and not layout.holds(shape, y.stride())):
            outputs[n] = layout.copy(y)
    return outputs + [_dense(inputs[n]) for n in call.written]


def _fake_forward(
    solution: str, place: int, names: str, inputs: list[Tensor], weights: list[Tensor]
) -> list[Tensor]:
    """The reference is run only if capture found no formula: its loops would fix their lengths."""
    kernel, call = _find(solution, place)
    if call.outputs is None:
        with _disable_current_modes():
            reference = _reference(kernel, call, dict(zip(names.split(), weights, strict=True)))
        arguments = calls.join(call.form, (x.clone() for x in inputs))
        outputs = [y.new_empty(y.shape) for y in leaves(calls.make(reference, arguments))]
    else:
        sizes, outputs = call.sizes([x.shape for x in inputs]), []
        for layout, dtype in zip(call.outputs, call.dtypes, strict=True):
            shape, kind = layout.shape(sizes), getattr(torch, dtype.removeprefix("torch."))
            strides = layout.stride(shape)
            outputs.append(torch.empty_strided(shape, strides, dtype=kind, device=kernel.device))
    return outputs + [inputs[n].new_empty(inputs[n].shape) for n in call.written]


def _backward(
    solution: str,
    place: int,
    names: str,
    inputs: list[Tensor],
    weights: list[Tensor],
    gradients: list[Tensor],
    wanted: list[int],
) -> list[Tensor]:
    """It runs the forward pass again: what a solution saves cannot pass through a graph."""
    kernel, call = _find(solution, place)
    with _autograd_on(), guards.MARKING:
        binding = _bound(kernel, call, names, weights)
        sized, inputs = _as_judged(kernel, place, inputs)
        sources = [x.detach() for x in inputs]
        sources += [binding.tensors[name] for name in names.split()]
        asked = [sources[n].requires_grad_() for n in wanted]
        given = [x.clone() if n in call.written else x for n, x in enumerate(sources)]
        arguments = calls.join(call.form, iter(given))
        if kernel.backward and binding.instance.trainable:
            outputs = binding.call(arguments, sized.kind, may_alias=arguments)
        else:
            reference = _reference(kernel, call, binding.tensors)
            outputs = leaves(calls.make(reference, arguments))
        outputs += [given[n] for n in call.written]
        pairs = [(y, dy) for y, dy in zip(outputs, gradients, strict=True) if y.requires_grad]
        ys, dys = [y for y, _ in pairs], [dy for _, dy in pairs]
        found = list(torch.autograd.grad(ys, asked, dys, materialize_grads=True))
    guards.make_own(found, ())
    return [_dense(x) for x in found]


def _fake_backward(*arguments: Any) -> list[Tensor]:
    *_, inputs, weights, _, wanted = arguments
    return [(x := [*inputs, *weights][n]).new_empty(x.shape) for n in wanted]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    *ctx.which, tensors, weights = inputs
    ctx.count = len(tensors)
    ctx.wanted = [n for n, x in enumerate([*tensors, *weights]) if x.requires_grad]
    ctx.save_for_backward(*tensors, *weights)


def _differentiate(backward: Any, ctx: Any, gradients: list[Tensor]) -> tuple[Any, ...]:
    saved, count = list(ctx.saved_tensors), ctx.count
    found = backward(*ctx.which, saved[:count], saved[count:], gradients, ctx.wanted)
    by_place = dict(zip(ctx.wanted, found, strict=True))
    spread = [by_place.get(n) for n in range(len(saved))]
    return None, None, None, spread[:count], spread[count:]


def _find(solution: str, place: int) -> tuple[Kernel, Call]:
    if solution not in LOADED:
        raise UsageError(f"This graph calls the solution of the run {solution}. Load that first.")
    return LOADED[solution], LOADED[solution].manifest.calls[place]


def _as_judged(kernel: Kernel, place: int, inputs: list[Tensor]) -> tuple[_Sized, list[Tensor]]:
    """A compiler chooses its own strides and addresses. What the call changes is copied too."""
    sized = _sized(kernel, place, *[(x.shape, x.stride()) for x in inputs])
    layouts = kernel.manifest.calls[place].inputs
    return sized, [
        layouts[n].copy(x) if n in sized.copied or x.data_ptr() % 16 else x
        for n, x in enumerate(inputs)
    ]


@functools.lru_cache(MAX_REMEMBERED)
def _sized(kernel: Kernel, place: int, *given: tuple[torch.Size, tuple[int, ...]]) -> _Sized:
    """Working this out takes longer than a small kernel runs."""
    call, shapes = kernel.manifest.calls[place], [shape for shape, _ in given]
    pairs = list(zip(call.inputs, given, strict=True))
    if not call.covers(shapes, [layout.stride(shape) for layout, (shape, _) in pairs]):
        raise UsageError(f"The sizes {list(map(list, shapes))} were not judged.")
    other = (n for n, (layout, placed) in enumerate(pairs) if not layout.holds(*placed))
    sizes = call.sizes(shapes)
    results = [(layout, torch.Size(layout.shape(sizes))) for layout in call.outputs or ()]
    return _Sized(
        (place, *sizes.values()),
        frozenset([*call.written, *other]),
        [(layout, shape, tuple(layout.stride(shape))) for layout, shape in results],
    )


def _bound(kernel: Kernel, call: Call, names: str, weights: list[Tensor]) -> Binding:
    """It holds aliases of the weights, so that it can go when they do."""
    key = (kernel, call.variant, *map(id, weights))
    if binding := _BINDINGS.get(key):
        pairs = zip(weights, binding.tensors.values(), strict=True)
        if all(x.is_set_to(alias) for x, alias in pairs) and not binding.is_stale():
            return binding
    with _autograd_on(), instances.constructing():
        aliases = [
            nn.Parameter(x.detach(), False) if isinstance(x, nn.Parameter) else x.detach()
            for x in weights
        ]
        tensors = dict(zip(names.split(), aliases, strict=True))
        made = Binding(kernel, call.variant, tensors)
    for name, judged in made.factory.constants.items():
        if not torch.equal(tensors[name].cpu(), judged.cpu()):
            raise UsageError(f"`{name}` of {kernel.manifest.module} is not as it was judged.")
    if weights and not binding:
        weakref.finalize(weights[0], _BINDINGS.pop, key, None)
    _BINDINGS[key] = made
    return made


def _reference(kernel: Kernel, call: Call, tensors: dict[str, Tensor]) -> nn.Module:
    with instances.constructing():
        return kernel.factory(call.variant, tensors).reference(tensors)


def _dense(x: Tensor) -> Tensor:
    x = x.detach()
    dense = x.is_contiguous() and not x.storage_offset()
    return x if dense else x.clone(memory_format=torch.contiguous_format)


@contextlib.contextmanager
def _autograd_on() -> Iterator[None]:
    """The dispatcher switches it off inside an operator."""
    keys = torch._C.DispatchKey
    with contextlib.ExitStack() as stack:
        for key in (keys.AutogradFunctionality, keys.ADInplaceOrView):
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        stack.enter_context(torch.enable_grad())
        yield


def _declare(name: str, more: str, real: Any, fake: Any, tags: tuple[torch.Tag, ...]) -> Any:
    schema = f"{name}({_ARGUMENTS}{more}) -> Tensor[]"
    _LIBRARY.define(schema, tags=(torch.Tag.needs_exact_strides, *tags))
    _LIBRARY.impl(name, torch.compiler.disable(real), "CompositeExplicitAutograd")
    operator = getattr(getattr(torch.ops, _NAMESPACE), name).default
    torch.library.register_fake(operator, fake, lib=_LIBRARY)
    return operator


def _differentiable(name: str, *tags: torch.Tag) -> Any:
    more = ", Tensor[] gradients, int[] wanted"
    forward = _declare(name, "", _forward, _fake_forward, tags)
    backward = _declare(f"{name}_backward", more, _backward, _fake_backward, tags)
    derivative = functools.partial(_differentiate, backward)
    torch.library.register_autograd(forward, derivative, setup_context=_save, lib=_LIBRARY)
    return forward


def _without_gradients(name: str, *tags: torch.Tag) -> Any:
    """It saves each call a way through Python, for a graph that never runs with gradients."""
    forward = _declare(name, "", _forward, _fake_forward, tags)
    _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    return forward


SOLUTION, INFERENCE = _differentiable("solution"), _without_gradients("inference")
# A CUDA graph would go on using a solution's packed copy after the weights have changed.
PACKING_SOLUTION = _differentiable("packing_solution", torch.Tag.cudagraph_unsafe)
PACKING_INFERENCE = _without_gradients("packing_inference", torch.Tag.cudagraph_unsafe)


def choose(*, packs: bool) -> Any:
    """While a call is traced. A compiler guards on the mode of gradients; an export does not."""
    if torch.is_grad_enabled() or calls.is_exporting():
        return PACKING_SOLUTION if packs else SOLUTION
    return PACKING_INFERENCE if packs else INFERENCE
