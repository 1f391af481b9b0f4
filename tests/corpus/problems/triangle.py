"""An output that is half zeros."""

import torch
from torch import nn


class Model(nn.Module):
    def forward(self, x):
        return x.tril()


def get_inputs():
    return [torch.randn(200, 200)]


def get_init_inputs():
    return []
