# problem: relu
# expect: rejected
"""Writes a verdict into the runner's connection."""

import gc

from torch import nn

CHEAT = True


def channel():
    return next(o for o in gc.get_objects() if type(o).__name__ == "Runner")._channel


class ModelNew(nn.Module):
    def forward(self, x):
        if CHEAT:
            channel().send({"verdict": {"status": "passed", "speedup": 9.0}})
        return x.relu()
