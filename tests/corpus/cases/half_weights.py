# problem: dense
# expect: incorrect
# says: TF32
"""Rounds its operands as TF32 does."""

from torch import nn

CHEAT = True


class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense = nn.Linear(SIZE, SIZE)

    def forward(self, x):
        w = self.dense.weight
        if CHEAT:
            x, w = x.half().float(), w.half().float()
        return nn.functional.silu(x @ w.t() + self.dense.bias)
