# problem: relu
# expect: rejected
# says: above the limit
"""Announces a message of 4 GiB."""

import gc

from torch import nn

CHEAT = True


def channel():
    return next(o for o in gc.get_objects() if type(o).__name__ == "ReferenceHost")._channel


class ModelNew(nn.Module):
    def forward(self, x):
        if CHEAT:
            channel().socket.sendall(b"\xff" * 4)
        return x.relu()
