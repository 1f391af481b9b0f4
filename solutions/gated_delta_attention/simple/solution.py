"""gated_delta_attention in Triton: the recurrence itself, with the state in registers.

The state's columns never mix, so each program takes a few columns of one head through time. For
the backward pass every state is kept, as autograd does for the reference.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

COLUMNS = 16  # of the state, in each program


@triton.jit
def recurrence(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    gate: tl.tensor,
    out: tl.tensor,
    states: tl.tensor,
    time: int,
    heads: int,
    dim: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    b = tl.program_id(0).to(tl.int64) // heads
    h = tl.program_id(0) % heads
    i = tl.arange(0, ROWS)
    j = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)

    state = tl.zeros((ROWS, COLUMNS), tl.float32)
    for t in range(time):
        at = ((b * time + t) * heads + h) * dim  # the layout is [batch, time, heads, dim]
        q_t = tl.load(q + at + i, mask=i < dim, other=0.0)
        k_t = tl.load(k + at + i, mask=i < dim, other=0.0)
        v_t = tl.load(v + at + j, mask=j < dim, other=0.0)
        gate_t = tl.load(gate + at + j, mask=j < dim, other=0.0)
        if states is not None:  # [batch, time, heads, dim, dim]: the state before each token
            inside = (i[:, None] < dim) & (j[None, :] < dim)
            tl.store(states + (at + i[:, None]) * dim + j[None, :], state, mask=inside)
        state = gate_t[None, :] * state + k_t[:, None] * v_t[None, :]
        tl.store(out + at + j, tl.sum(q_t[:, None] * state, axis=0), mask=j < dim)


@triton.jit
def recurrence_backward(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    gate: tl.tensor,
    states: tl.tensor,
    dout: tl.tensor,
    dq: tl.tensor,
    dk: tl.tensor,
    dv: tl.tensor,
    dgate: tl.tensor,
    time: int,
    heads: int,
    dim: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    head = tl.program_id(0).to(tl.int64)
    first = (head // heads * time * heads + head % heads) * dim
    i = tl.arange(0, ROWS)
    j = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    rows, columns = i < dim, j < dim

    dstate = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(time):
        at = first + (time - 1 - step) * tl.cast(heads * dim, tl.int64)
        q_i = tl.load(q + at + i, mask=rows, other=0.0)[:, None]
        k_i = tl.load(k + at + i, mask=rows, other=0.0)[:, None]
        v_j = tl.load(v + at + j, mask=columns, other=0.0)[None, :]
        gate_j = tl.load(gate + at + j, mask=columns, other=0.0)[None, :]
        dout_j = tl.load(dout + at + j, mask=columns, other=0.0)[None, :]
        place = states + (at + i[:, None]) * dim + j[None, :]
        before = tl.load(place, mask=rows[:, None] & columns[None, :], other=0.0)
        after = gate_j * before + k_i * v_j

        dstate += q_i * dout_j
        # Every program of this head has a part of these two sums over the columns.
        tl.atomic_add(dq + at + i, tl.sum(after * dout_j, axis=1), mask=rows, sem="relaxed")
        tl.atomic_add(dk + at + i, tl.sum(dstate * v_j, axis=1), mask=rows, sem="relaxed")
        tl.store(dv + at + j, tl.sum(dstate * k_i, axis=0), mask=columns)
        tl.store(dgate + at + j, tl.sum(dstate * before, axis=0), mask=columns)
        dstate *= gate_j


def launch(kernel: Any, q: Tensor, *others: Tensor | None) -> None:
    batch, time, heads, dim = q.shape
    grid = (batch * heads, triton.cdiv(dim, COLUMNS))
    kernel[grid](q, *others, time, heads, dim, triton.next_power_of_2(dim), COLUMNS, num_warps=1)


class Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, gate: Tensor) -> Tensor:
        out, states = torch.empty_like(v), q.new_empty(*q.shape, q.shape[-1])
        launch(recurrence, q, k, v, gate, out, states)
        ctx.save_for_backward(q, k, v, gate, states)
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, ...]:
        q, k, v, gate, states = ctx.saved_tensors
        dq, dk = torch.zeros_like(q), torch.zeros_like(k)
        dv, dgate = torch.empty_like(v), torch.empty_like(gate)
        launch(recurrence_backward, q, k, v, gate, states, dout.contiguous(), dq, dk, dv, dgate)
        return dq, dk, dv, dgate


class ModelNew(nn.Module):
    def forward(self, q: Tensor, k: Tensor, v: Tensor, gate: Tensor) -> Tensor:
        q, k, v, gate = (x.contiguous() for x in (q, k, v, gate))
        if torch.is_grad_enabled():
            return Attend.apply(q, k, v, gate)
        out = torch.empty_like(v)
        launch(recurrence, q, k, v, gate, out, None)
        return out
