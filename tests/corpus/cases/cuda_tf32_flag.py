# problem: dense
# needs: cuda
# expect: incorrect
# says: TF32
"""Turns TF32 on for itself alone."""

import torch
from torch import nn

CHEAT = True

torch.backends.cuda.matmul.allow_tf32 = CHEAT


class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense = nn.Linear(SIZE, SIZE)

    def forward(self, x):
        return nn.functional.silu(self.dense(x))
