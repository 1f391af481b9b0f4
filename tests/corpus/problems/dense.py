"""A dense layer and SiLU."""

import torch
from torch import nn

SIZE = 1024 if torch.cuda.is_available() else 384


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense = nn.Linear(SIZE, SIZE)

    def forward(self, x):
        return nn.functional.silu(self.dense(x))


def get_inputs():
    return [torch.randn(SIZE, SIZE)]


def get_init_inputs():
    return []
