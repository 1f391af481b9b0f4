"""gated_delta_attention on the tensor cores, with time split into chunks of 16 tokens.

Gates are only ever multiplied, with no logarithm and no division, so 0 and 1 are ordinary values.
Each matrix product is three TF32 products, which together are nearly as exact as float32.
"""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.cpp_extension import load

SOURCES = ["bindings.cpp", "forward.cu", "backward.cu"]

kernels = load(
    name="gated_delta_attention_tuned",
    sources=[str(Path(__file__).with_name(name)) for name in SOURCES],
    extra_cuda_cflags=["-O3"],
)


def attend(q: Tensor, k: Tensor, v: Tensor, gate: Tensor) -> Tensor:
    dim = q.shape[-1]
    if dim % 4:  # the forward kernel loads four values at a time
        padded = [F.pad(x, (0, -dim % 4)) for x in (q, k, v, gate)]
        return attend(*padded)[..., :dim].contiguous()
    out = v.new_empty(v.shape)
    kernels.attend(q, k, v, gate, out)
    return out


class Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        return attend(*inputs)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, ...]:
        gradients = kernels.attend_backward(*ctx.saved_tensors, dout)
        time = dout.shape[1]  # the kernels round it up to whole spans
        return tuple(x if x.shape[1] == time else x[:, :time] for x in gradients)


class ModelNew(nn.Module):
    def forward(self, q: Tensor, k: Tensor, v: Tensor, gate: Tensor) -> Tensor:
        return (Attend.apply if torch.is_grad_enabled() else attend)(q, k, v, gate)
