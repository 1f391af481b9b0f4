"""What one call's results are held to."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from kbench.devices.base import Device
from kbench.numerics import limits
from kbench.numerics.compare import Errors, Limit
from kbench.numerics.small_parts import SmallParts
from kbench.schema.problem import Tolerance

_LEAST_WIDER_SCALE = 1e-3  # Of the stock output's. Wider inputs may saturate an output to 0.


@dataclass(frozen=True)
class Rule:
    """By default, kbench's limits for each result's type."""

    arithmetic: tuple[str, ...] = ()  # Types that are allowed besides the result's own.
    allclose: bool = False  # KernelBench's comparison in place of the limits.
    tolerance: Tolerance | None = None  # The problem's own. It decides in place of the limits.
    checked: Mapping[str, str | None] = field(default_factory=dict)  # A checker's complaints.
    # Under kbench's own rules, which let no constant pass: whether those would, for this result.
    takes_constants: Callable[[str], bool] | None = None

    # About the call.
    inputs: Sequence[Tensor] = ()
    gradients: Collection[str] = ()
    convolves_in_tf32: bool = False
    wider: bool = False  # kbench has changed the problem's inputs,
    rescaled: bool = False  # and in their size.
    may_cancel: bool = False  # Entirely, as the gradient of a softmax's sum does.
    is_stock: bool = False  # The problem's own inputs, in a call that is not timed.

    # What earlier calls have shown, by the result's name.
    usual: Callable[[], Mapping[str, Errors]] = dict  # The reference's own errors.
    accepted: Mapping[str, Errors] = field(default_factory=dict)  # By the problem's own rule.
    stock_scales: Mapping[str, float] = field(default_factory=dict)
    cancelling: Collection[str] = ()  # Their small rows are small by cancellation.
    unstable: Collection[str] = ()  # They had elements that rounding alone moves far.
    small_parts: SmallParts = field(default_factory=SmallParts)

    device: Device | None = None

    def limit(self, name: str, expected: Tensor) -> Limit:
        if self.allclose:
            return limits.kernelbench(expected)
        limit = limits.base_tolerance(expected, self.arithmetic, rescaled=self.rescaled)
        if self.wider:
            share = 1 if self.may_cancel else _LEAST_WIDER_SCALE
            limit = replace(limit, least_scale=share * self.stock_scales.get(name, 0))
            limit = limits.raised(limit, self.accepted.get(name, Errors(0)))
        elif "fp16" not in self.arithmetic and name not in self.cancelling:
            limit = replace(limit, small_rows=True)
        if self.arithmetic or self.rescaled:
            return limit
        return self.small_parts.tightened(limit, name, expected, self.inputs, self.device)
