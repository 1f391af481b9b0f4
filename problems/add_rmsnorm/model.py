"""Add a residual, then RMS-normalise: the step between two blocks of a transformer."""

import torch
from torch import Tensor, nn


class Model(nn.Module):
    def __init__(self, eps: float) -> None:
        super().__init__()
        self.eps = eps

    def forward(self, x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Return (out, residual_out), both new tensors like `x`.

        `x` and `residual` are [tokens, hidden] and `weight` is [hidden], float16 or float32.
        """
        wide = torch.promote_types(x.dtype, torch.float32)
        total = x.to(wide) + residual.to(wide)
        residual_out = total.to(x.dtype)
        inverse_rms = torch.rsqrt(total.square().mean(dim=-1, keepdim=True) + self.eps)
        out = residual_out.to(wide) * inverse_rms * weight.to(wide)
        return out.to(x.dtype), residual_out


def get_inputs(
    tokens: int = 8192,
    hidden: int = 4096,
    dtype: str = "float16",
    uneven_rows: bool = False,
    weight_spread: float = 0.1,
) -> list[Tensor]:
    kind = getattr(torch, dtype)
    x = torch.randn(tokens, hidden, dtype=kind)
    residual = torch.randn(tokens, hidden, dtype=kind)
    weight = (1 + weight_spread * torch.randn(hidden)).to(kind)
    if uneven_rows:
        # eps outweighs the smallest rows, and the squares of the largest overflow float16.
        scale = torch.logspace(-4, 3, tokens)[:, None]
        x, residual = (x * scale).to(kind), (residual * scale).to(kind)
    return [x, residual, weight]


def get_init_inputs() -> list[float]:
    return [1e-6]
