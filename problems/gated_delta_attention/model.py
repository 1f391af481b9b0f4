"""Linear attention whose state decays by one gate for each value channel.

Despite the name there is no delta term, no beta and no scale.
"""

import torch
from torch import Tensor, nn


class Model(nn.Module):
    def forward(self, q: Tensor, k: Tensor, v: Tensor, gate: Tensor) -> Tensor:
        """All four inputs and the output are float32 [batch, time, heads, dim]: time before heads.

        Each batch and head has a state S of dim × dim that starts at zero:

            S[i, j] = gate[t, j] · S[i, j] + k[t, i] · v[t, j]
            out[t, j] = Σ_i q[t, i] · S[i, j]
        """
        batch, time, heads, dim = q.shape
        state = q.new_zeros(batch, heads, dim, dim)
        out = torch.empty_like(v)
        for t in range(time):
            state = gate[:, t, :, None, :] * state + k[:, t, :, :, None] * v[:, t, :, None, :]
            out[:, t] = (q[:, t, :, :, None] * state).sum(dim=-2)
        return out


def get_inputs(
    batch: int = 2,
    time: int = 128,
    heads: int = 4,
    dim: int = 24,
    gate_bias: float = 0.0,
    zeros: float = 0.0,
    ones: float = 0.0,
) -> list[Tensor]:
    """`zeros` and `ones` are the shares of gates that are exactly 0 and exactly 1."""
    shape = (batch, time, heads, dim)
    q, k, v = torch.randn(shape), torch.randn(shape), torch.randn(shape)
    gate = torch.sigmoid(torch.randn(shape) + gate_bias)
    if zeros or ones:
        draw = torch.rand(shape)
        gate = gate.masked_fill(draw < zeros, 0).masked_fill(draw >= 1 - ones, 1)
    return [q, k, v, gate]


def get_init_inputs() -> list[object]:
    return []
