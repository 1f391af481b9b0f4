"""SwiGLU: the gated activation between the two matrix products of a transformer's MLP."""

import torch
from torch import Tensor, nn


class Model(nn.Module):
    def forward(self, gate: Tensor, up: Tensor) -> Tensor:
        """`gate`, `up` and the result are float32, of shape [tokens, hidden]."""
        return nn.functional.silu(gate) * up


def get_inputs(tokens: int = 4096, hidden: int = 4096) -> list[Tensor]:
    return [torch.randn(tokens, hidden), torch.randn(tokens, hidden)]


def get_init_inputs() -> list[object]:
    return []
