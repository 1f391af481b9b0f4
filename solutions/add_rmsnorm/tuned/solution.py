"""add_rmsnorm at the speed of a copy: in both passes, each byte moves once."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.cpp_extension import load

SOURCES = ["bindings.cpp", "forward.cu", "backward.cu"]

kernels = load(
    name="add_rmsnorm_tuned",
    sources=[str(Path(__file__).with_name(name)) for name in SOURCES],
    extra_cuda_cflags=["-O3"],
)


def add_rmsnorm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    out, residual_out = x.new_empty(x.shape), x.new_empty(x.shape)
    kernels.add_rmsnorm(x, residual, weight, out, residual_out, eps)
    return out, residual_out


class AddRMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        out, residual_out = add_rmsnorm(x, residual, weight, eps)
        ctx.save_for_backward(residual_out, weight)
        ctx.eps = eps
        return out, residual_out

    @staticmethod
    def backward(ctx: Any, dout: Tensor, dresidual_out: Tensor) -> tuple[Tensor | None, ...]:
        dx, dweight = kernels.add_rmsnorm_backward(*ctx.saved_tensors, dout, dresidual_out, ctx.eps)
        return dx, dx, dweight, None


class ModelNew(nn.Module):
    def __init__(self, eps: float) -> None:
        super().__init__()
        self.eps = eps

    def forward(self, x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        function = AddRMSNorm.apply if torch.is_grad_enabled() else add_rmsnorm
        return function(x, residual, weight, self.eps)
