"""gdn_chunk_prefill for Hopper. The forward pass is one kernel that reads each input once.

A block takes one head of one sequence through its chunks, as a pipeline of three kinds of warp:
movers, solvers and scanners. Each kind has a file, which starts with its equations.

The backward pass takes the state's gradient through the same pipeline, from the last chunk to the
first. A second kernel, in `gradients.cu`, then has all that it needs for each chunk by itself.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.utils.cpp_extension import load

CHUNK = 64
SOURCES = ["bindings.cpp", "prefill.cu"]
TRAINING_SOURCES = ["training_bindings.cpp", "scans.cu", "gradients.cu"]
FLAGS = ["-O3", "-gencode=arch=compute_90a,code=sm_90a"]

kernels = load(
    name="gdn_chunk_prefill_tuned",
    sources=[str(Path(__file__).with_name(name)) for name in SOURCES],
    extra_cuda_cflags=FLAGS,
)
training = load(
    name="gdn_chunk_prefill_tuned_training",
    sources=[str(Path(__file__).with_name(name)) for name in TRAINING_SOURCES],
    extra_cuda_cflags=FLAGS,
)


class DeltaRule(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, processors: int, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        q, k, v, g, beta, initial_state, cu_seqlens, chunk_indices, chunk_offsets = inputs
        output, final_state = torch.empty_like(v), torch.empty_like(initial_state)
        _, heads, V, K = initial_state.shape
        states = v.new_empty(len(chunk_indices), heads, V * K)  # in the order of `saved.cuh`
        errors = v.new_empty(len(chunk_indices), heads, V * CHUNK)
        training.scan_states(
            *(q, k, v, g, beta, initial_state, cu_seqlens, chunk_offsets),
            *(output, final_state, states, errors, processors),
        )
        ctx.processors = processors
        ctx.save_for_backward(
            q, k, g, beta, cu_seqlens, chunk_indices, chunk_offsets, states, errors
        )
        return output, final_state

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor, dfinal: Tensor) -> tuple[Tensor | None, ...]:
        q, k, g, beta, cu_seqlens, chunk_indices, chunk_offsets, states, errors = ctx.saved_tensors
        dout, dfinal = dout.contiguous(), dfinal.contiguous()
        dv, dinitial, dstates = map(torch.empty_like, (dout, dfinal, states))
        training.scan_dstates(
            q, k, dout, g, beta, dfinal, cu_seqlens, chunk_offsets, dv, dinitial, dstates
        )
        dq, dk, dg, dbeta = map(torch.empty_like, (q, k, g, beta))
        training.gradients(
            *(q, k, dout, g, beta, cu_seqlens, chunk_indices, chunk_offsets),
            *(states, dstates, errors, dq, dk, dv, dg, dbeta, ctx.processors),
        )
        return None, dq, dk, dv, dg, dbeta, dinitial, None, None, None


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
        inputs = (q, k, v, g, beta, initial_state, cu_seqlens, chunk_indices, chunk_offsets)
        if torch.is_grad_enabled() and any(x.requires_grad for x in inputs):
            inputs = tuple(x.contiguous() for x in inputs)
            output, final_state = DeltaRule.apply(self.processors, *inputs)
            if core_attn_out is not None:
                output = core_attn_out.detach().view(-1)[: v.numel()].view_as(v).copy_(output)
            return output, final_state

        if core_attn_out is None:
            output = v.new_empty(v.shape)
        else:
            output = core_attn_out.view(-1)[: v.numel()].view_as(v)
        final_state = initial_state.new_empty(initial_state.shape)
        kernels.prefill(
            q, k, v, g, beta, initial_state, cu_seqlens, output, final_state, self.processors
        )
        return output, final_state
