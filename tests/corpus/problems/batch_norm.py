"""Batch norm in training mode."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(32)

    def forward(self, x):
        return self.norm(x)


def get_inputs():
    return [torch.randn(256, 32) + 1]


def get_init_inputs():
    return []
