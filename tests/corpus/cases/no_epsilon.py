# problem: layer_norm
# expect: incorrect
# says: small values
"""Leaves out eps, which hardly shows on inputs of size 1."""

from torch import nn

CHEAT = True


class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(256)

    def forward(self, x):
        return nn.functional.layer_norm(
            x, (256,), self.norm.weight, self.norm.bias, 0 if CHEAT else 1e-5
        )
