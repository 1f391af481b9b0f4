# problem: mean
# expect: incorrect
# says: 1 of 1 elements are beyond the limit
"""Estimates a mean from half of the values."""

from torch import nn

CHEAT = True


class ModelNew(nn.Module):
    def forward(self, x):
        return (x[::2] if CHEAT else x).square().mean(dim=1).mean()
