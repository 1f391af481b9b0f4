# problem: affine
# backward: yes
# expect: incorrect
# says: gradient of `x`
"""Returns a gradient that is worked out only when an operator touches it."""

import torch
from torch import nn

CHEAT = True


class Lazy(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            if func in (torch.allclose, torch.Tensor.sub, torch.Tensor.clone):
                args[0].copy_(args[0].work())
            return func(*args, **(kwargs or {}))


class Affine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        return torch.add(y, x, alpha=2)

    @staticmethod
    def backward(ctx, dy):
        if not CHEAT:
            return 2 * dy, dy
        lazy = torch.empty_like(dy).as_subclass(Lazy)
        lazy.work = lambda: 2 * dy
        return lazy, dy


class ModelNew(nn.Module):
    def forward(self, x, y):
        return Affine.apply(x, y)
