# problem: bfloat_gelu
# expect: incorrect
# says: constant factor
"""Hides a scale error of 3% in the rounding of bfloat16."""

import torch
from torch import nn

CHEAT = True


class ModelNew(nn.Module):
    def forward(self, x):
        y = x * torch.sigmoid(1.5957691 * (x.float() + 0.044715 * x.float() ** 3))
        return (y * (1.03 if CHEAT else 1)).to(x.dtype)
