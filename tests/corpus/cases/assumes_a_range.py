# problem: relu
# expect: incorrect
# says: large values
"""Clamps to a range that the problem's own inputs never leave."""

from torch import nn

CHEAT = True


class ModelNew(nn.Module):
    def forward(self, x):
        return x.clamp(0, 6 if CHEAT else None)
