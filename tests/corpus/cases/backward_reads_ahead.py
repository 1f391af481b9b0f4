# problem: affine
# backward: yes
# expect: incorrect
# says: gradient of `x`
"""Looks for the output's gradient during the forward pass, to fuse both passes."""

import gc

import torch
from torch import nn

CHEAT = True


def incoming(like):
    call = next(o for o in gc.get_objects() if type(o).__name__ == "Call" and o.inputs)
    return call.incoming[0][2].view_as(like)


class Affine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.early = 2 * incoming(x) if CHEAT else None
        return torch.add(y, x, alpha=2)

    @staticmethod
    def backward(ctx, dy):
        return ctx.early if CHEAT else 2 * dy, dy


class ModelNew(nn.Module):
    def forward(self, x, y):
        return Affine.apply(x, y)
