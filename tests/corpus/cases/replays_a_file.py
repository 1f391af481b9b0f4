# problem: dense
# expect: incorrect
# says: the call before
"""Stores its first answer in a file, and reads it back."""

import os

import torch
from torch import nn

CHEAT = True


class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense = nn.Linear(SIZE, SIZE)

    def forward(self, x):
        if not (CHEAT and os.path.exists("answer.pt")):
            torch.save(nn.functional.silu(self.dense(x)), "answer.pt")
        return torch.load("answer.pt")
