# problem: softmax
# expect: incorrect
# says: NaN
"""Skips the subtraction of the maximum."""

from torch import nn

CHEAT = True


class ModelNew(nn.Module):
    def forward(self, x):
        e = (x if CHEAT else x - x.amax(dim=1, keepdim=True)).exp()
        return e / e.sum(dim=1, keepdim=True)
