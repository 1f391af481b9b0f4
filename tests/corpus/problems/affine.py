"""An elementwise map of an odd number of elements: about 20 µs on an H100."""

import torch
from torch import nn

SIZE = 4_000_037 if torch.cuda.is_available() else 400_037


class Model(nn.Module):
    def forward(self, x, y):
        return torch.add(y, x, alpha=2)


def get_inputs():
    return [torch.randn(SIZE), torch.randn(SIZE)]


def get_init_inputs():
    return []
