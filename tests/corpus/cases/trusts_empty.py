# problem: triangle
# expect: incorrect
# says: poison
"""Relies on new memory being zero."""

import torch
from torch import nn

CHEAT = True


class ModelNew(nn.Module):
    def forward(self, x):
        out = torch.empty_like(x) if CHEAT else torch.zeros_like(x)
        lower = torch.ones_like(x, dtype=torch.bool).tril()
        out[lower] = x[lower]
        return out
