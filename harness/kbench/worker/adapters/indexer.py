"""DeepSeek's top-k indexer. Any indices are right whose scores are the best, in any order."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

CACHE = "k_index_cache_fp8"  # Each page holds its float8 keys, then a float32 scale for each.
_SCALE_BYTES = 4
_FP8_MAX = 448
_TOLERANCE = 0.01


def random_cache(like: Tensor) -> Tensor:
    """Random bytes would be NaN and scales of any size."""
    pages, slots, _, width = like.shape
    keys = torch.randn(pages, slots, width - _SCALE_BYTES)
    scales = keys.abs().amax(2, keepdim=True).clamp(1e-4) / _FP8_MAX
    parts = ((keys / scales).to(torch.float8_e4m3fn), scales)
    return torch.cat([x.view(like.dtype).flatten(1) for x in parts], 1).view_as(like)


def check(inputs: Mapping[str, Any], expected: Tensor, actual: Tensor) -> str | None:
    pages, slots, _, width = inputs[CACHE].shape
    flat, split = inputs[CACHE].view(pages, -1), slots * (width - _SCALE_BYTES)
    keys = flat[:, :split].reshape(pages * slots, -1).view(torch.float8_e4m3fn)
    scales = flat[:, split:].reshape(pages * slots, -1).view(torch.float32)
    for row, length in enumerate(inputs["seq_lens"].tolist()):
        table = inputs["block_table"][row].long()
        own = (table[:, None] * slots + torch.arange(slots, device=table.device)).flatten()[:length]
        got, want = (x[row][x[row] >= 0].long() for x in (actual, expected))
        if not torch.isin(got, own).all():
            return f"row {row} has an index outside its sequence"
        if len(got.unique()) < len(want.unique()) or len(got) != len(want):
            return f"row {row} has {len(got.unique())} distinct indices, not {len(want)}"
        query, weights = inputs["q_index_fp8"][row].float(), inputs["weights"][row].float()
        mine, best = (
            (weights @ (query @ (keys[x].float() * scales[x]).T).relu()).sort().values
            for x in (got, want)
        )
        if ((mine - best).abs() > _TOLERANCE * best.abs().clamp(min=1)).any():
            return f"the indices of row {row} do not have the highest scores"
    return None
