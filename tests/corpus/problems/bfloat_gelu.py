"""GELU in bfloat16."""

import torch
from torch import nn


class Model(nn.Module):
    def forward(self, x):
        return nn.functional.gelu(x)


def get_inputs():
    return [torch.randn(64, 1024, dtype=torch.bfloat16)]


def get_init_inputs():
    return []
