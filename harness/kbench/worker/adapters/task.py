"""A task of GPU MODE."""

import contextlib
import random
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from kbench.protocol.layout import raw
from kbench.worker.adapters import seeds

_UNINITIALISED = ("empty", "empty_like", "empty_strided", "new_empty")
_SMALL_SEEDS, _LARGE_SEEDS = 1 << 12, 1 << 31


def adapt(reference: ModuleType) -> dict[str, Any]:
    """The names of a problem's module."""

    class Model(nn.Module):
        def forward(self, data: Any) -> Any:
            with _on_this_device():
                return reference.ref_kernel(data)

    def get_inputs(**case: Any) -> list[Any]:
        if isinstance(case.get("seed"), int):
            # Torch's draws do not follow it, and a task may use it as a number, so it stays small.
            others = _has_other_generators(reference)
            case["seed"] += random.randrange(_LARGE_SEEDS if others else _SMALL_SEEDS)
        with seeds.ignored(), _on_this_device(), _Poisoned():
            return [reference.generate_input(**case)]

    def check_outputs(inputs: list[Any], expected: Any, actual: Any) -> Any:
        with _on_this_device():
            answer = reference.check_implementation(inputs[0], actual)
        if isinstance(answer, tuple):
            return bool(answer[0]) or str(answer[1]) or False
        return " ".join(map(str, answer)) if isinstance(answer, list) else answer

    return _names(Model, get_inputs, check_outputs)


def adapt_two_passes(reference: ModuleType, stem: str, batch: int) -> dict[str, Any]:
    """For a task with a forward and a backward function. One call runs both."""

    def both(forward: Callable[..., Any], backward: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *inputs: {"forward": forward(*inputs[:-1]), "backward": backward(*inputs)}

    class Model(nn.Module):
        def forward(self, *inputs: Any) -> Any:
            return both(reference.reference_forward, reference.reference_backward)(*inputs)

    def get_inputs(**case: Any) -> list[Any]:
        with seeds.ignored(), _on_this_device():
            return list(reference.generate_inputs(batch, **case))

    def check_outputs(inputs: list[Any], expected: Any, actual: Any) -> str | None:
        for name, want, got in zip(("forward", "backward"), expected, actual, strict=True):
            if got.dtype != want.dtype:
                return f"the {name} pass gives {got.dtype}, not {want.dtype}"
            if not torch.allclose(got, want, reference.RTOL, reference.ATOL):
                return f"the {name} pass is beyond rtol {reference.RTOL}, atol {reference.ATOL}"
        return None

    def get_function(solution: ModuleType) -> Callable[..., Any]:
        return both(getattr(solution, f"{stem}_forward"), getattr(solution, f"{stem}_backward"))

    return _names(Model, get_inputs, check_outputs) | {"get_function": get_function}


def _names(model: type, get_inputs: object, check_outputs: object) -> dict[str, Any]:
    names = {"Model": model, "get_inputs": get_inputs, "check_outputs": check_outputs}
    return names | {"get_init_inputs": list}


def _has_other_generators(reference: ModuleType) -> bool:
    homes = (
        value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", "")
        for value in vars(reference).values()
    )
    return any(str(home).split(".")[0] in ("numpy", "random", "scipy") for home in homes)


class _Poisoned(TorchFunctionMode):
    """A buffer for the output would else hold what the reference left in that memory."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") in _UNINITIALISED:
            bits = raw(result.detach())
            bits.fill_(255 if bits.dtype == torch.uint8 else -1)
        return result


class _OnTheHost(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def moved(value: Any) -> Any:
            names_a_card = isinstance(value, str | torch.device) and str(value).startswith("cuda")
            return "cpu" if names_a_card else value

        if func is Tensor.cuda:
            return args[0]
        return func(*map(moved, args), **tree_map(moved, kwargs or {}))


class _HostGenerator(torch.Generator):
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return torch._C.Generator()


@contextlib.contextmanager
def _on_this_device() -> Iterator[None]:
    """Tasks name CUDA outright. Without a card, that means the CPU."""
    if torch.cuda.is_initialized():
        yield
        return
    with _OnTheHost(), seeds.replaced(torch, "Generator", _HostGenerator):
        yield
