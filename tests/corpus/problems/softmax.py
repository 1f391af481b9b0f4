"""Softmax of inputs between 0 and 1."""

import torch
from torch import nn


class Model(nn.Module):
    def forward(self, x):
        return x.softmax(dim=1)


def get_inputs():
    return [torch.rand(64, 1000)]


def get_init_inputs():
    return []
