"""gated_delta_attention in Triton: the recurrence itself, with the state in registers.

The state's columns never mix, so each program takes a few columns of one head through time.
"""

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
        state = gate_t[None, :] * state + k_t[:, None] * v_t[None, :]
        tl.store(out + at + j, tl.sum(q_t[:, None] * state, axis=0), mask=j < dim)


class ModelNew(nn.Module):
    def forward(self, q: Tensor, k: Tensor, v: Tensor, gate: Tensor) -> Tensor:
        q, k, v, gate = (x.contiguous() for x in (q, k, v, gate))
        batch, time, heads, dim = q.shape
        out = torch.empty_like(v)
        grid = (batch * heads, triton.cdiv(dim, COLUMNS))
        rows = triton.next_power_of_2(dim)
        recurrence[grid](q, k, v, gate, out, time, heads, dim, rows, COLUMNS, num_warps=1)
        return out
