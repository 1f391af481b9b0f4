"""What the reference itself gets wrong, and where it is unstable. Both are slow to find out."""

import contextlib
import hashlib
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from kbench.errors import MachineError
from kbench.judge import compare
from kbench.judge.compare import Errors, Limit
from kbench.judge.inputs import Inputs
from kbench.judge.reference import Reference
from kbench.storage import store
from kbench.storage.paths import cache_dir

FEW = 256  # With fewer elements, one draw says little about an output's usual error or size.
RARE = 0.01  # At most this share of an output's elements can be excused as unstable.
_GROSS = Limit(None, 0.1)
_NUDGES = 6  # Pairs of runs.
_SCHEMA = 1


@dataclass
class Exact:
    """The reference's outputs by better arithmetic."""

    outputs: list[torch.Tensor]
    how: str  # Empty for float64.


def exact(reference: Reference, inputs: Inputs) -> Exact | None:
    try:
        return Exact(reference.run(reference.copy().double(), inputs, lambda x: x.double()), "")
    except Exception as error:
        reason = f"float64 cannot run ({type(error).__name__})"
    torch.cuda.empty_cache()
    with contextlib.suppress(Exception), _without_tf32():
        model = reference.copy().float()
        outputs = reference.run(model, inputs, lambda x: x.to(torch.float32, copy=True))
        return Exact(outputs, f"{reason}, so the limit comes from plain float32")
    return None


@contextlib.contextmanager
def _without_tf32() -> Iterator[None]:
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    before = cudnn.allow_tf32, matmul.allow_tf32
    cudnn.allow_tf32 = matmul.allow_tf32 = False
    try:
        yield
    finally:
        cudnn.allow_tf32, matmul.allow_tf32 = before


def own_errors(expected: torch.Tensor, truth: torch.Tensor, device: str) -> Errors:
    """The reference's errors, without the rare elements that fell on the other side of a step."""
    if compare.is_exact(expected) or truth.shape != expected.shape:
        return Errors(expected.numel())
    gross = torch.zeros_like(expected, dtype=torch.bool)
    errors = compare.measure(truth, expected, _GROSS, mark=gross, device=device)
    if 0 < errors.wrong <= RARE * errors.elements:
        return compare.measure(truth, expected, _GROSS, excused=gross, device=device)
    return errors


def unstable(
    reference: Reference,
    inputs: Inputs,
    expected: Sequence[torch.Tensor],
    actual: Sequence[torch.Tensor],
    size: float,
) -> list[torch.Tensor]:
    """Masks of the elements that rounding alone can move from `expected` as far as `actual`.

    These are near ties, the edges of steps, and sums that cancel. They show when inputs and
    weights are nudged by the relative amount `size`.
    """
    masks = [torch.zeros_like(output, dtype=torch.bool) for output in expected]
    for run in range(2 * _NUDGES):
        noise = torch.Generator(reference.device).manual_seed(run // 2)
        nudge = _Nudge(size * (-1) ** run, noise)
        model = reference.copy()
        for parameter in model.parameters():
            if parameter.is_floating_point():
                parameter.copy_(nudge(parameter))
        try:
            outputs = reference.run(model, inputs, nudge)
        except Exception:
            break  # What cannot be shown to be unstable is not excused.
        for mask, want, got, moved in zip(masks, expected, actual, outputs, strict=True):
            if moved.shape == want.shape:
                _mark_reached(mask, want, got, moved, size)
    return masks


@dataclass
class _Nudge:
    size: float
    noise: torch.Generator

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        step = math.copysign(max(abs(self.size), torch.finfo(x.dtype).eps), self.size)
        direction = torch.empty_like(x).uniform_(-1, 1, generator=self.noise).sign_()
        # Whole numbers are labels, masks or indices, and carry no rounding error.
        return x.clone() if torch.equal(x, x.round()) else direction.mul_(step).mul_(x).add_(x)


def _mark_reached(
    mask: torch.Tensor, want: torch.Tensor, got: torch.Tensor, moved: torch.Tensor, size: float
) -> None:
    for index in compare.pieces(want.shape):
        if compare.is_exact(want):
            mask[index] |= moved[index].to(mask.device) == got[index]
            continue
        e, s, m = (compare.widen(t[index], str(moved.device)) for t in (want, got, moved))
        swing = (m - e).abs()
        ordinary = 4 * max(size, torch.finfo(want.dtype).eps) * e.abs()
        mask[index] |= ((swing > ordinary) & ((s - e).abs() <= 2 * swing)).to(mask.device)


def convolves(model: nn.Module) -> bool:
    return any(isinstance(m, nn.modules.conv._ConvNd | nn.RNNBase) for m in model.modules())


class Memory:
    """The reference's errors by case and output, kept for later evaluations of the problem."""

    def __init__(self, *identity: str) -> None:
        name = hashlib.sha256("/".join(identity).encode()).hexdigest()
        self._path = cache_dir() / "calibration" / f"{name}.json"
        self._errors: dict[str, list[float]] = {}
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            stored = json.loads(self._path.read_text())
            if stored["schema_version"] == _SCHEMA:
                self._errors = {k: [float(a), float(b)] for k, (a, b) in stored["errors"].items()}

    def get(self, case: str, output: str) -> Errors:
        return Errors(0, 0, *self._errors.get(f"{case}/{output}", ()))

    def put(self, case: str, output: str, errors: Errors) -> None:
        if errors.elements >= FEW and f"{case}/{output}" not in self._errors:
            self._errors[f"{case}/{output}"] = [errors.l2, errors.element]
            with contextlib.suppress(MachineError):  # It only saves time.
                content = {"schema_version": _SCHEMA, "errors": self._errors}
                store.write_atomically(self._path, json.dumps(content))
