# device: cuda
"""FlashQLA's delta rule in TileLang: pip install flash-qla."""

from flash_qla import chunk_gated_delta_rule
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
        output, final_state = chunk_gated_delta_rule(
            *(q, k, v, g, beta),
            initial_state=initial_state,
            output_final_state=True,
            state_v_first=True,
            cu_seqlens=cu_seqlens,
        )
        if core_attn_out is not None:
            output = core_attn_out.detach().view(-1)[: v.numel()].view_as(v).copy_(output)
        return output, final_state
