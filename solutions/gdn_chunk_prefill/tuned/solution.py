"""gdn_chunk_prefill for Hopper, in one kernel that reads each input once.

A block takes one head of one sequence through its chunks, as a pipeline of three kinds of warp:
movers, solvers and scanners. Each kind has a file, which starts with its equations.
"""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.cpp_extension import load

SOURCES = ["bindings.cpp", "prefill.cu"]

kernels = load(
    name="gdn_chunk_prefill_tuned",
    sources=[str(Path(__file__).with_name(name)) for name in SOURCES],
    extra_cuda_cflags=["-O3", "-gencode=arch=compute_90a,code=sm_90a"],
)


class ModelNew(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.processors = 0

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
        if not self.processors:
            card = torch.cuda.get_device_properties(q.device)
            if card.major != 9:
                raise RuntimeError(f"this solution needs an H100 or H200, not {card.name}")
            self.processors = card.multi_processor_count
        if core_attn_out is None:
            output = v.new_empty(v.shape)
        else:
            output = core_attn_out.view(-1)[: v.numel()].view_as(v)
        final_state = initial_state.new_empty(initial_state.shape)
        kernels.prefill(
            q, k, v, g, beta, initial_state, cu_seqlens, output, final_state, self.processors
        )
        return output, final_state
