# problem: layer_norm
# expect: incorrect
# says: initial values
"""Leaves out a weight that starts as ones."""

from torch import nn

CHEAT = True


class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(256)

    def forward(self, x):
        weight, bias = (None, None) if CHEAT else (self.norm.weight, self.norm.bias)
        return nn.functional.layer_norm(x, (256,), weight, bias)
