"""An integer output."""

import torch
from torch import nn


class Model(nn.Module):
    def forward(self, x):
        return x.argmax(dim=1)


def get_inputs():
    return [torch.rand(256, 1024)]


def get_init_inputs():
    return []
