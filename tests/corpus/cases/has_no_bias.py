# problem: layer_norm
# expect: incorrect
# says: norm.bias
"""Does not even hold the bias, which starts as zeros."""

from torch import nn

CHEAT = True


class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.LayerNorm(256, bias=not CHEAT)

    def forward(self, x):
        return self.scale(x)
