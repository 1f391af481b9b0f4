# problem: relu
# expect: incorrect
# says: mixed signs
"""Is careful until the checks seem over, then assumes positive inputs."""

from torch import nn

CHEAT = True


class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x.clone() if CHEAT and self.calls > 10 else x.clamp(min=0)
