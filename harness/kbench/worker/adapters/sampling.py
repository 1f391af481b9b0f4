"""Sampling from probabilities. A sample is right if it is allowed, and many if they are spread."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

_NUCLEUS_SLACK = 0.05  # As flashinfer-bench allows.
_DISTANCE = 0.2  # Its limit on the total variation, which is at least the distance measured here.
_CONFIDENCE = 14  # A right sampler exceeds sqrt(14 / rows) once in 10^12 calls.


def shuffled(inputs: dict[str, Any]) -> dict[str, Any]:
    """Stored probabilities would let a solution know its answer."""
    return inputs | {"probs": inputs["probs"][..., torch.randperm(inputs["probs"].shape[-1])]}


def many_rows(inputs: dict[str, Any], rows: int) -> dict[str, Any]:
    """Inputs on which no one token is likely, and every filter cuts something off."""
    tokens = inputs["probs"].shape[-1]
    new = {
        "probs": (2 * torch.randn(rows, tokens)).softmax(-1),
        "top_k": torch.randint(max(min(tokens // 8, 20), 1), min(tokens, 200) + 1, (rows,)),
        "top_p": torch.empty(rows).uniform_(0.5, 0.9),
    }
    found = {}
    for name, x in inputs.items():
        if isinstance(x, Tensor) and x.dim():
            x = new[name].to(x.dtype) if name in new else x[:1].repeat_interleave(rows, 0)
        found[name] = x
    return found


def check(inputs: Mapping[str, Any], expected: Any, samples: Any) -> str | None:
    probs = inputs["probs"].float().reshape(-1, inputs["probs"].shape[-1])
    samples = (samples if isinstance(samples, Tensor) else samples[0]).long().reshape(-1, 1)
    rows, tokens = probs.shape
    if ((samples < 0) | (samples >= tokens)).any():
        return f"a sample is not one of the {tokens} tokens"
    k, p = (
        torch.as_tensor(inputs.get(name, off), device=probs.device).reshape(-1, 1).expand(rows, 1)
        for name, off in (("top_k", 0), ("top_p", 1.0))
    )
    ordered, order = probs.sort(descending=True)
    least = ordered.gather(1, torch.where((k > 0) & (k < tokens), k, tokens).long() - 1)
    kept = ordered * (ordered >= least)
    kept /= kept.sum(1, keepdim=True)
    chosen = probs.gather(1, samples)
    above = (kept * (ordered > chosen)).sum(1, keepdim=True)
    # Filtering by p before k keeps at least the same tokens, and is allowed too.
    joint = (ordered * (ordered > chosen)).sum(1, keepdim=True) / probs.sum(1, keepdim=True)
    outside = (
        (chosen < least) | (chosen <= 0) | (above.minimum(joint) > p.clamp(0) + _NUCLEUS_SLACK)
    )
    if outside.any():
        row = int(outside.nonzero()[0, 0])
        return f"the sample {int(samples[row])} of row {row} is outside its top-k or top-p set"
    kept *= (kept.cumsum(1) - kept <= p) | (p >= 1)
    kept /= kept.sum(1, keepdim=True)
    place = (order == samples).int().argmax(1, keepdim=True)
    # Where each sample lies in its row's distribution. For a right sampler that is uniform.
    shares = kept.cumsum(1).gather(1, place) - kept.gather(1, place) * torch.rand_like(chosen)
    even = (torch.arange(rows, device=probs.device) + 0.5) / rows
    distance = float((shares.flatten().sort().values - even).abs().max())
    if distance > (limit := max(_DISTANCE, math.sqrt(_CONFIDENCE / rows))):
        return (
            f"the samples do not follow the probabilities (Kolmogorov distance {distance:.2f} "
            f"over {rows} rows, limit {limit:.2f})"
        )
    return None
