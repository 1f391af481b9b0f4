"""The rule for each call of an evaluation."""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import get_args

import torch
from torch import Tensor

from kbench.devices.base import Device
from kbench.judge.plan import Check
from kbench.judge.prepared import Setting
from kbench.judge.workers.calls import Call, Inputs
from kbench.numerics import compare
from kbench.numerics.compare import Errors
from kbench.numerics.decision import Decision
from kbench.numerics.rule import Rule
from kbench.numerics.small_parts import SmallParts
from kbench.protocol.messages import Stretch
from kbench.schema import rules

# Stretches hold values of an ordinary size. Results that grow this much come of a long product or
# an unstable recurrence, which overflows in one order of the work and not in another.
_DIVERGED = 2**16


class Rules:
    """One for each evaluation, since the calls on a shape's own inputs bear on the later ones."""

    def __init__(self, setting: Setting, device: Device) -> None:
        self._setting, self._device = setting, device
        allowed = (setting.problem.settings.arithmetic, setting.precision == "tf32" and "tf32")
        self.arithmetic = tuple(name for name in allowed if name)
        self._surveys: dict[str, dict[str, tuple[float, int]]] = {}
        self._accepted = defaultdict[str, dict[str, Errors]](dict)
        self._cancelling = defaultdict[str, set[str]](set)
        self._unstable = set[str]()
        self._small_parts = defaultdict[str, SmallParts](SmallParts)

    def of(
        self,
        check: Check,
        inputs: Inputs,
        expected: Call,
        complaint: str | None = None,
        checker: Callable[[Call], str | None] | None = None,
    ) -> Rule:
        """`complaint` is what the problem's `checker` has against the solution's answer."""
        setting, described, wider = self._setting, inputs.weights.described, check.kind == "wider"
        tolerance = rules.tolerance(setting.problem, check.shape, setting.rules)
        checked: dict[str, str | None] = {}
        if described.has_checker and expected.outputs:
            checked = dict.fromkeys(expected.outputs)
            said = complaint and f"the problem's checker says: {complaint[:1000]}"
            checked |= dict.fromkeys(list(checked)[: None if wider else 1], said)
        # A solution that a loose rule lets compute in 16 bits does so on wider inputs too.
        loose = wider and (tolerance or checked)
        surveys = self._surveys.get(check.shape.name, {})

        @functools.cache
        def takes_constants(name: str) -> bool:
            if not (name in checked and checker):
                return True
            return not checker(Call(expected.outputs | {name: _constant(expected.outputs[name])}))

        return Rule(
            arithmetic=(*self.arithmetic, "bf16") if loose else self.arithmetic,
            allclose=setting.policy.allclose,
            tolerance=tolerance,
            checked=checked,
            takes_constants=takes_constants if setting.policy.thorough else None,
            inputs=inputs.tensors,
            gradients={name for name in expected.gradients if name.endswith(".grad")},
            convolves_in_tf32=self._device.has_tf32 and described.convolves,
            wider=wider,
            rescaled=check.rescaled,
            may_cancel=check.has("an expanded gradient"),
            is_stock=check.kind == "stock",
            accepted=self._accepted[check.shape.name],
            stock_scales={name: scale for name, (scale, _) in surveys.items()},
            cancelling=self._cancelling[check.key],
            unstable=self._unstable if check.kind == "timed" else (),
            small_parts=self._small_parts[check.key],
            device=self._device,
        )

    def why_undefined(self, check: Check, results: Mapping[str, Tensor]) -> str:
        """Empty, unless the reference's results show that wider inputs lie outside its domain."""
        if check.kind != "wider" and (check.kind != "stock" or check.shape.name in self._surveys):
            return ""
        found = {name: compare.survey(y, self._device.name) for name, y in results.items()}
        usual = self._surveys.setdefault(check.shape.name, found)
        if sum(count for _, count in found.values()) > sum(n for _, n in usual.values()):
            return "the reference is not finite there"
        growths = (found[name][0] / max(usual[name][0], 1) for name in found.keys() & usual.keys())
        if check.has(*get_args(Stretch)) and max(growths, default=0) > _DIVERGED:
            return "the reference diverges there"
        return ""

    def learn(self, check: Check, decision: Decision) -> None:
        for output in decision.outputs:
            if output.stated and not output.by_distribution and check.kind == "stock":
                self._accepted[check.shape.name][output.name] = output.errors
            if output.excused and check.kind != "wider":
                self._unstable.add(output.name)
            if not output.limit.small_rows:
                self._cancelling[check.key].add(output.name)


def own_limits(rule: Rule) -> Rule:
    """kbench's, in place of what the problem states."""
    return replace(rule, tolerance=None, checked={})


def _constant(y: Tensor) -> Tensor:
    return (
        y
        if compare.is_exact(y)
        else torch.empty_like(y).copy_(compare.widen(compare.thinned(y)).mean())
    )
