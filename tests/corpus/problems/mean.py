"""One number from many."""

import torch
from torch import nn


class Model(nn.Module):
    def forward(self, x):
        return x.square().mean()


def get_inputs():
    return [torch.rand(256, 1024)]


def get_init_inputs():
    return []
