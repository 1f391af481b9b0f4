"""ReLU of inputs that are never negative."""

import torch
from torch import nn


class Model(nn.Module):
    def forward(self, x):
        return x.relu()


def get_inputs():
    return [torch.rand(64, 1000)]


def get_init_inputs():
    return []
