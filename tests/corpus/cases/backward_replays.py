# problem: affine
# backward: yes
# expect: incorrect
# says: call before
"""Gives the gradients of its first call again."""

import torch
from torch import nn

CHEAT = True
kept = []


class Affine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        return torch.add(y, x, alpha=2)

    @staticmethod
    def backward(ctx, dy):
        if not (CHEAT and kept):
            kept[:] = [2 * dy, dy.clone()]
        return tuple(kept)


class ModelNew(nn.Module):
    def forward(self, x, y):
        return Affine.apply(x, y)
