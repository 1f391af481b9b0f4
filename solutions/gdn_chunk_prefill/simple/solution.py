"""gdn_chunk_prefill in Triton: one kernel that follows the reference, chunk by chunk.

The state's value channels never mix, so each program takes a few of them, for one head of one
sequence, through all its chunks. Matrix products run in TF32, which is finer than the inputs.
"""

import triton
import triton.language as tl
from torch import Tensor, nn

CHUNK = tl.constexpr(64)
LOG2_CHUNK = tl.constexpr(6)
CHANNELS = 32  # value channels in each program


@triton.jit
def invert_unit_lower(a: tl.tensor) -> tl.tensor:
    """(I + a)⁻¹ for a strictly lower `a`, from the inverses of ever larger diagonal blocks."""
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(i == j, 1.0, 0.0)
    for level in range(LOG2_CHUNK):
        # [[P, 0], [C, Q]]⁻¹ has −Q⁻¹ C P⁻¹ in its corner.
        corners = tl.where((i ^ j) >> level == 1, a, 0.0)
        inverse -= tl.dot(tl.dot(inverse, corners), inverse)
    return inverse


@triton.jit
def delta_rule(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    g_ptr: tl.tensor,
    beta_ptr: tl.tensor,
    initial_state: tl.tensor,
    cu_seqlens: tl.tensor,
    output: tl.tensor,
    final_state: tl.tensor,
    H: int,
    Hv: int,
    K: tl.constexpr,
    V: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    sequence, head = tl.program_id(0), tl.program_id(1)
    key_head = head // (Hv // H)
    keys = tl.arange(0, K)
    values = tl.program_id(2) * CHANNELS + tl.arange(0, CHANNELS)
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]

    state_at = ((sequence * Hv + head) * V + values[None, :]) * K + keys[:, None]
    state = tl.load(initial_state + state_at)  # transposed: [K, CHANNELS]
    end = tl.load(cu_seqlens + sequence + 1)
    for start in range(tl.load(cu_seqlens + sequence), end, CHUNK):
        # Tokens past the end are loaded as zeros, which leave the state alone.
        t = (start + tl.arange(0, CHUNK)).to(tl.int64)
        live = t < end
        key_at = (t[:, None] * H + key_head) * K + keys[None, :]
        value_at = (t[:, None] * Hv + head) * V + values[None, :]
        q = tl.load(q_ptr + key_at, mask=live[:, None], other=0.0).to(tl.float32)
        k = tl.load(k_ptr + key_at, mask=live[:, None], other=0.0).to(tl.float32)
        v = tl.load(v_ptr + value_at, mask=live[:, None], other=0.0).to(tl.float32)
        g = tl.load(g_ptr + t * Hv + head, mask=live, other=0.0)
        beta = tl.load(beta_ptr + t * Hv + head, mask=live, other=0.0)[:, None]

        log_decay, log_total = tl.cumsum(g, axis=0), tl.sum(g, axis=0)
        from_start = tl.exp(log_decay)[:, None]
        to_end = tl.exp(log_total - log_decay)[:, None]
        between = tl.exp(tl.where(i >= j, log_decay[:, None] - log_decay[None, :], -float("inf")))

        a = tl.where(i > j, beta * tl.dot(k, tl.trans(k)) * between, 0.0)
        e = tl.dot(invert_unit_lower(a), beta * (v - from_start * tl.dot(k, state)))
        out = from_start * tl.dot(q, state) + tl.dot(tl.dot(q, tl.trans(k)) * between, e)
        tl.store(output + value_at, out * K**-0.5, mask=live[:, None])
        state = tl.exp(log_total) * state + tl.dot(tl.trans(k), to_end * e)
    tl.store(final_state + state_at, state)


class ModelNew(nn.Module):
    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        initial_state: Tensor,
        cu_seqlens: Tensor,
        chunk_indices: Tensor,
        chunk_offsets: Tensor,
        core_attn_out: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        inputs = [x.contiguous() for x in (q, k, v, g, beta, initial_state, cu_seqlens)]
        buffer = v.new_empty(v.shape) if core_attn_out is None else core_attn_out
        output = buffer.view(-1)[: v.numel()].view_as(v)
        final_state = initial_state.new_empty(initial_state.shape)
        sequences, Hv, V, K = initial_state.shape
        delta_rule[sequences, Hv, V // CHANNELS](
            *inputs, output, final_state, k.shape[2], Hv, K, V, CHANNELS, num_stages=1
        )
        return output, final_state
