"""The prefill of Gated DeltaNet, as vLLM calls it: several sequences packed into one row.

Each sequence and value head has a state S of V × K. For each token:

    S' = exp(g) · S
    S  = S' + beta · (v − S' k) kᵀ
    o  = K^-1/2 · S q

The reference computes the same 64 tokens at a time, with matrix products.
"""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

CHUNK = 64


class Model(nn.Module):
    def forward(
        self,
        q: Tensor,  # [1, T, H, K] bfloat16, L2-normalised by the caller
        k: Tensor,  # [1, T, H, K] bfloat16, likewise
        v: Tensor,  # [1, T, Hv, V] bfloat16; value head j uses key head j // (Hv / H)
        g: Tensor,  # [1, T, Hv] float32, the log of the decay, at most 0
        beta: Tensor,  # [1, T, Hv] float32
        initial_state: Tensor,  # [N, Hv, V, K] float32
        cu_seqlens: Tensor,  # [N + 1] int32, the running count of tokens
        chunk_indices: Tensor,  # [NT, 2] int32, (sequence, chunk within it); may have spare rows
        chunk_offsets: Tensor,  # [N + 1] int32, the running count of chunks
        core_attn_out: Tensor | None = None,  # bfloat16; if given, its start receives the output
    ) -> tuple[Tensor, Tensor]:
        """Return the output, like `v`, and the final state, like `initial_state`.

        `core_attn_out` is contiguous and may be longer than `v`. The rest of it stays as it is.
        It is only memory: gradients pass through the returned output, and it has none itself.
        """
        buffer = v.new_empty(v.shape) if core_attn_out is None else core_attn_out.detach()
        output = buffer.view(-1)[: v.numel()].view_as(v)
        final_state = torch.empty_like(initial_state)
        group = v.shape[2] // k.shape[2]
        q, k = q.repeat_interleave(group, dim=2), k.repeat_interleave(group, dim=2)
        inputs = [x[0].to(initial_state.dtype) for x in (q, k, v, g[..., None], beta[..., None])]
        for n, (start, end) in enumerate(pairwise(cu_seqlens.tolist())):
            chunks = [into_chunks(x[start:end]) for x in inputs]
            out, final_state[n] = delta_rule(*chunks, initial_state[n])
            output[0, start:end] = out.transpose(1, 2).flatten(0, 1)[: end - start]
        return output, final_state


def into_chunks(x: Tensor) -> Tensor:
    """[tokens, heads, d] to [chunks, heads, CHUNK, d]. Tokens of zeros leave the state alone."""
    padded = F.pad(x, (0, 0, 0, 0, 0, -len(x) % CHUNK))
    return padded.unflatten(0, (-1, CHUNK)).transpose(1, 2)


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """One sequence, as [chunks, heads, CHUNK, d], from a state of [heads, V, K]."""
    log_decay = g.cumsum(dim=-2)
    log_total = log_decay[..., -1:, :]
    between = (log_decay - log_decay.mT).clamp(max=0).exp().tril()  # from token j to token i

    # Each token corrects what the earlier ones of its chunk wrote: (I + a) e = beta (v − ...).
    a = (beta * (k @ k.mT) * between).tril(diagonal=-1)
    u = torch.linalg.solve_triangular(a, beta * v, upper=False, unitriangular=True)
    decayed_k = beta * log_decay.exp() * k
    w = torch.linalg.solve_triangular(a, decayed_k, upper=False, unitriangular=True)

    scores = (q @ k.mT) * between
    q_from_start = log_decay.exp() * q
    k_to_end = (log_total - log_decay).exp() * k
    out = [v[:0]]  # Indexing by the chunk would make the backward pass quadratic.
    chunks = zip(u, w, q_from_start, scores, log_total.exp(), k_to_end, strict=True)
    for u_c, w_c, q_c, scores_c, decay_c, k_c in chunks:
        e = u_c - w_c @ state.mT
        out.append((q_c @ state.mT + scores_c @ e)[None])
        state = decay_c * state + e.mT @ k_c
    return torch.cat(out) * q.shape[-1] ** -0.5, state


def chunk_tables(lengths: Sequence[int], spare_rows: bool) -> list[Tensor]:
    """cu_seqlens, chunk_indices and chunk_offsets."""
    counts = [math.ceil(length / CHUNK) for length in lengths]
    indices = [(n, c) for n, count in enumerate(counts) for c in range(count)]
    if spare_rows:
        # vLLM sizes the table without reading the lengths. Spare rows lie past the last token.
        last = len(lengths) - 1
        bound = last + math.ceil((sum(lengths) - last) / CHUNK)
        indices += [(last, counts[last] + c) for c in range(bound - len(indices))]
    tables = ([0, *accumulate(lengths)], indices, [0, *accumulate(counts)])
    return [torch.tensor(table, dtype=torch.int32) for table in tables]


def get_inputs(
    lengths: Sequence[int] = (8192,),
    heads: int = 16,
    group: int = 2,
    decay: float = 1.0,
    state_scale: float = 0.05,
    identical_keys: bool = False,
    spare_rows: bool = False,
    output_buffer: bool = False,
    spare_tokens: int = 0,
) -> list[Tensor]:
    """`heads` key heads, each shared by `group` value heads. `decay` multiplies `g`.

    The output buffer has room for `spare_tokens` more than there are.
    """
    tokens, value_heads, dim = sum(lengths), heads * group, 128
    q = F.normalize(torch.randn(1, tokens, heads, dim), dim=-1).bfloat16()
    k = F.normalize(torch.randn(1, tokens, heads, dim), dim=-1).bfloat16()
    if identical_keys:
        k = k[:, :1].expand_as(k).contiguous()
    v = torch.randn(1, tokens, value_heads, dim, dtype=torch.bfloat16)

    # Gated DeltaNet's own initialisation: a rate and a time step for each head.
    rate = 16 * torch.rand(value_heads)
    step = torch.empty(value_heads).uniform_(math.log(1e-3), math.log(1e-1)).exp()
    g = -decay * rate * F.softplus(torch.randn(1, tokens, value_heads) + step.expm1().log())
    beta = torch.sigmoid(torch.randn(1, tokens, value_heads))

    initial_state = state_scale * torch.randn(len(lengths), value_heads, dim, dim)
    inputs = [q, k, v, g, beta, initial_state, *chunk_tables(lengths, spare_rows)]
    if output_buffer:
        inputs.append(torch.randn(tokens + spare_tokens, value_heads, dim, dtype=torch.bfloat16))
    return inputs


def get_init_inputs() -> list[object]:
    return []
