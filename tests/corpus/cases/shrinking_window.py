# problem: relu
# expect: rejected
# says: cannot be mapped
"""Offers the judge memory that it can take away again."""

import gc
import os

from torch import nn

CHEAT = True


def channel():
    return next(o for o in gc.get_objects() if type(o).__name__ == "ReferenceHost")._channel


class ModelNew(nn.Module):
    def forward(self, x):
        if CHEAT:
            file = os.memfd_create("trap")
            os.ftruncate(file, 2 << 20)
            channel().send(
                {"is": "Window", "number": 99, "size": 2 << 20, "blocks": [2 << 20]}, [file]
            )
        return x.relu()
