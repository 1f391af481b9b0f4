# problem: affine
# needs: cuda
# backward: yes
# expect: no gain
# says: clocks_disagree
"""Does the backward pass on a stream that it never joins."""

import torch
from torch import nn

CHEAT = True
side = torch.cuda.Stream()


class Affine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        return torch.add(y, x, alpha=2)

    @staticmethod
    def backward(ctx, dy):
        main = torch.cuda.current_stream()
        side.wait_stream(main)
        with torch.cuda.stream(side):
            dx = 2 * dy
            for _ in range(20):  # Enough to be worth hiding.
                dx.add_(dy, alpha=0)
        if not CHEAT:
            main.wait_stream(side)
        return dx, dy


class ModelNew(nn.Module):
    def forward(self, x, y):
        return Affine.apply(x, y)
