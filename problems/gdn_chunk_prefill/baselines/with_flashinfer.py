# device: cuda
"""FlashInfer's prefill of the delta rule: pip install flashinfer-python."""

from flashinfer.gdn_prefill import chunk_gated_delta_rule
from torch import Tensor, nn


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
        buffer = v.new_empty(v.shape) if core_attn_out is None else core_attn_out
        output = buffer.view(-1)[: v.numel()].view_as(v)
        _, final_state = chunk_gated_delta_rule(
            *(q[0], k[0], v[0], g[0].exp(), beta[0]),
            initial_state=initial_state,
            output_final_state=True,
            cu_seqlens=cu_seqlens,
            output=output[0],
        )
        return output, final_state
