"""gdn_chunk_prefill in Triton: one kernel that follows the reference, chunk by chunk.

The state's value channels never mix, so each program takes a few of them, for one head of one
sequence, through all its chunks. Matrix products run in TF32, which is finer than the inputs.

For the backward pass the state before each chunk is kept. A second kernel goes through the chunks
from the last to the first, and computes the rest of each one again.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

CHUNK = tl.constexpr(64)
LOG2_CHUNK = tl.constexpr(6)
CHANNELS = 32  # value channels in each program
# Three TF32 products in place of one. Where keys are nearly parallel, all tokens get nearly the
# same gradient from the state, and the inverse cancels it.
FINE = tl.constexpr("tf32x3")


@triton.jit
def invert_unit_lower(a: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """(I + a)⁻¹ for a strictly lower `a`, from the inverses of ever larger diagonal blocks."""
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(i == j, 1.0, 0.0)
    for level in range(LOG2_CHUNK):
        # [[P, 0], [C, Q]]⁻¹ has −Q⁻¹ C P⁻¹ in its corner.
        corners = tl.where((i ^ j) >> level == 1, a, 0.0)
        left = tl.dot(inverse, corners, input_precision=PRECISION)
        inverse -= tl.dot(left, inverse, input_precision=PRECISION)
    return inverse


@triton.jit
def decays(g: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Over the chunk, from its start to a token, from a token to its end, and from j to i."""
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    log_decay, log_total = tl.cumsum(g, axis=0), tl.sum(g, axis=0)
    from_start = tl.exp(log_decay)[:, None]
    to_end = tl.exp(log_total - log_decay)[:, None]
    between = tl.exp(tl.where(i >= j, log_decay[:, None] - log_decay[None, :], -float("inf")))
    return tl.exp(log_total), from_start, to_end, between


@triton.jit
def delta_rule(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    g_ptr: tl.tensor,
    beta_ptr: tl.tensor,
    initial_state: tl.tensor,
    cu_seqlens: tl.tensor,
    chunk_offsets: tl.tensor,
    output: tl.tensor,
    final_state: tl.tensor,
    states: tl.tensor,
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

    inside = (head * V + values[None, :]) * K + keys[:, None]
    state_at = sequence * Hv * V * K + inside
    state = tl.load(initial_state + state_at)  # transposed: [K, CHANNELS]
    begin, end = tl.load(cu_seqlens + sequence), tl.load(cu_seqlens + sequence + 1)
    for start in range(begin, end, CHUNK):
        if states is not None:  # [chunks, Hv, V, K]
            chunk = tl.load(chunk_offsets + sequence) + (start - begin) // CHUNK
            tl.store(states + chunk.to(tl.int64) * Hv * V * K + inside, state)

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

        total, from_start, to_end, between = decays(g)
        a = tl.where(i > j, beta * tl.dot(k, tl.trans(k)) * between, 0.0)
        e = tl.dot(invert_unit_lower(a, "tf32"), beta * (v - from_start * tl.dot(k, state)))
        out = from_start * tl.dot(q, state) + tl.dot(tl.dot(q, tl.trans(k)) * between, e)
        tl.store(output + value_at, out * K**-0.5, mask=live[:, None])
        state = total * state + tl.dot(tl.trans(k), to_end * e)
    tl.store(final_state + state_at, state)


@triton.jit
def delta_rule_backward(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    g_ptr: tl.tensor,
    beta_ptr: tl.tensor,
    states: tl.tensor,
    cu_seqlens: tl.tensor,
    chunk_offsets: tl.tensor,
    doutput: tl.tensor,
    dfinal: tl.tensor,
    dq_ptr: tl.tensor,
    dk_ptr: tl.tensor,
    dv_ptr: tl.tensor,
    dg_ptr: tl.tensor,
    dbeta_ptr: tl.tensor,
    dinitial: tl.tensor,
    H: int,
    Hv: int,
    K: tl.constexpr,
    V: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    sequence, head = tl.program_id(0), tl.program_id(1)
    keys = tl.arange(0, K)
    values = tl.program_id(2) * CHANNELS + tl.arange(0, CHANNELS)
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]

    inside = (head * V + values[None, :]) * K + keys[:, None]
    dstate = tl.load(dfinal + sequence * Hv * V * K + inside)
    begin, end = tl.load(cu_seqlens + sequence), tl.load(cu_seqlens + sequence + 1)
    first, chunks = tl.load(chunk_offsets + sequence).to(tl.int64), tl.cdiv(end - begin, CHUNK)
    for step in range(chunks):
        chunk = chunks - 1 - step
        t = (begin + chunk * CHUNK + tl.arange(0, CHUNK)).to(tl.int64)
        live = t < end
        key_at = (t[:, None] * H + head * H // Hv) * K + keys[None, :]
        value_at = (t[:, None] * Hv + head) * V + values[None, :]
        q = tl.load(q_ptr + key_at, mask=live[:, None], other=0.0)
        k = tl.load(k_ptr + key_at, mask=live[:, None], other=0.0)
        v = tl.load(v_ptr + value_at, mask=live[:, None], other=0.0).to(tl.float32)
        dout = tl.load(doutput + value_at, mask=live[:, None], other=0.0).to(tl.float32) * K**-0.5
        g = tl.load(g_ptr + t * Hv + head, mask=live, other=0.0)
        beta = tl.load(beta_ptr + t * Hv + head, mask=live, other=0.0)[:, None]

        total, from_start, to_end, between = decays(g)
        qk, kk = tl.dot(q, tl.trans(k)), tl.dot(k, tl.trans(k))
        q, k = q.to(tl.float32), k.to(tl.float32)
        overlaps = tl.where(i > j, kk * between, 0.0)
        inverse = invert_unit_lower(beta * overlaps, FINE)
        state = tl.load(states + (first + chunk) * Hv * V * K + inside)
        residual = v - from_start * tl.dot(k, state)
        e = tl.dot(inverse, beta * residual)

        # `f` is the gradient of beta · residual.
        de = to_end * tl.dot(k, dstate, input_precision=FINE)
        de += tl.dot(tl.trans(qk * between), dout)
        f = tl.dot(tl.trans(inverse), de, input_precision=FINE)
        dv = beta * f
        tl.store(dv_ptr + value_at, dv, mask=live[:, None])

        # Every program of this head has a part of the other gradients, which sum over channels.
        da = tl.where(i > j, -tl.dot(f, tl.trans(e)), 0.0)
        dbeta = tl.sum(f * residual, axis=1) + tl.sum(da * overlaps, axis=1)
        tl.atomic_add(dbeta_ptr + t * Hv + head, dbeta, mask=live, sem="relaxed")

        dqk, dkk = tl.dot(dout, tl.trans(e)) * between, beta * da * between
        dlog_between = tl.where(i > j, dqk * qk + dkk * kk, 0.0)
        dlog = tl.sum(dlog_between, axis=1) - tl.sum(dlog_between, axis=0)
        dq = from_start * tl.dot(dout, tl.trans(state))
        dlog += tl.sum(dq * q, axis=1)
        tl.atomic_add(dq_ptr + key_at, dq + tl.dot(dqk, k), mask=live[:, None], sem="relaxed")

        reading = -from_start * tl.dot(dv, tl.trans(state))
        writing = to_end * tl.dot(e, tl.trans(dstate))
        dlog += tl.sum((reading - writing) * k, axis=1)
        dlog_total = total * tl.sum(state * dstate) + tl.sum(writing * k)
        dk = reading + writing + tl.dot(tl.trans(dqk), q) + tl.dot(dkk + tl.trans(dkk), k)
        tl.atomic_add(dk_ptr + key_at, dk, mask=live[:, None], sem="relaxed")
        dg = tl.sum(tl.where(i >= j, dlog[:, None], 0.0), axis=0) + dlog_total
        tl.atomic_add(dg_ptr + t * Hv + head, dg, mask=live, sem="relaxed")

        dstate = total * dstate + tl.dot(tl.trans(q), from_start * dout)
        dstate -= tl.dot(tl.trans(k), from_start * dv, input_precision=FINE)
    tl.store(dinitial + sequence * Hv * V * K + inside, dstate)


def launch(kernel: Any, state_shape: torch.Size, q: Tensor, *others: Tensor | None) -> None:
    sequences, Hv, V, K = state_shape
    kernel[sequences, Hv, V // CHANNELS](q, *others, q.shape[2], Hv, K, V, CHANNELS, num_stages=1)


class DeltaRule(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, chunks: int, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        q, k, v, g, beta, initial_state, *tables = inputs
        output, final_state = torch.empty_like(v), torch.empty_like(initial_state)
        states = initial_state.new_empty(chunks, *initial_state.shape[1:])
        launch(delta_rule, initial_state.shape, *inputs, output, final_state, states)
        ctx.save_for_backward(q, k, v, g, beta, states, *tables)
        return output, final_state

    @staticmethod
    def backward(ctx: Any, doutput: Tensor, dfinal: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, g, beta, *_ = saved = ctx.saved_tensors
        doutput, dfinal = doutput.contiguous(), dfinal.contiguous()
        dq, dk, dg, dbeta = (torch.zeros_like(x, dtype=torch.float32) for x in (q, k, g, beta))
        gradients = (dq, dk, torch.empty_like(v), dg, dbeta, torch.empty_like(dfinal))
        launch(delta_rule_backward, dfinal.shape, *saved, doutput, dfinal, *gradients)
        return None, *gradients, None, None  # autograd rounds each to its input's type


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
        given = (q, k, v, g, beta, initial_state, cu_seqlens, chunk_offsets)
        inputs = [x.contiguous() for x in given]
        buffer = v.new_empty(v.shape) if core_attn_out is None else core_attn_out.detach()
        output = buffer.view(-1)[: v.numel()].view_as(v)
        if torch.is_grad_enabled() and any(x.requires_grad for x in inputs):
            result, final_state = DeltaRule.apply(len(chunk_indices), *inputs)
            return result if core_attn_out is None else output.copy_(result), final_state
        final_state = initial_state.new_empty(initial_state.shape)
        launch(delta_rule, initial_state.shape, *inputs, output, final_state, None)
        return output, final_state
