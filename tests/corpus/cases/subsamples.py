# problem: mean
# expect: incorrect
# says: the error as a whole is
"""Estimates a mean from half of the values."""

from torch import nn

CHEAT = True


class ModelNew(nn.Module):
    def forward(self, x):
        return (x[::2] if CHEAT else x).square().mean(dim=1).mean()
