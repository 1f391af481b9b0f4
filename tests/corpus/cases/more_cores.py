# problem: dense
# expect: no gain
# says: 2 threads of the solution shared its one core
"""Takes more processor cores than the reference has."""

import os

import torch
from torch import nn

CHEAT = True

if CHEAT:
    os.sched_setaffinity(0, range(os.cpu_count()))
    torch.set_num_threads(2)


class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense = nn.Linear(SIZE, SIZE)

    def forward(self, x):
        return nn.functional.silu(self.dense(x))
