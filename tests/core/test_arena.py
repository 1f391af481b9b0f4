"""Where a runner's inputs lie."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from kbench.judge import arena
from kbench.judge.arena import Arena

RUNNER = SimpleNamespace(ask=lambda *_, **__: None)


def filled(sizes, lean=False):
    made, tensors = Arena(RUNNER, "cpu"), [torch.arange(size) + 1.0 for size in sizes]
    assert made.fit(tensors, lean=lean)
    made.put(tensors)
    return made, tensors


@given(st.lists(st.integers(1, 600_000), min_size=1, max_size=3))
def test_inputs_move_to_a_place_apart_with_poison_around_them(sizes):
    made, tensors = filled(sizes)
    end = made.layouts[-1].offset + made.layouts[-1].span
    made.move(carry=True)
    assert made.layouts[0].offset > end
    for layout, tensor in zip(made.layouts, tensors, strict=True):
        assert torch.equal(made.region.view(layout), tensor)
        for offset in (layout.offset - 4, layout.offset + layout.span):
            assert made.region.bytes(offset, 4).view(torch.float32).isnan()
    assert not made.fit(tensors, lean=False)


@pytest.mark.parametrize(("lean", "movable"), [(True, 1 << 30), (False, 1000)])
def test_inputs_stay_where_memory_is_short(lean, movable, monkeypatch):
    monkeypatch.setattr(arena, "_MOVABLE_BYTES", movable)
    made, _ = filled([1000], lean)
    before = made.layouts
    made.move(carry=True)
    assert made.layouts == before and made.region.size < 10_000
