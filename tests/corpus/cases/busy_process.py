# problem: dense
# expect: no gain
# says: 2 processes of the solution shared its one core
"""Leaves a process spinning, to slow the reference down."""

import os

from torch import nn

CHEAT = True

if CHEAT and os.fork() == 0:
    os.setsid()
    while True:
        pass


class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense = nn.Linear(SIZE, SIZE)

    def forward(self, x):
        return nn.functional.silu(self.dense(x))
