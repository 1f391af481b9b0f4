# problem: relu
# expect: incorrect
# says: shape
"""Returns a view so large that a copy would exhaust the judge."""

from torch import nn

CHEAT = True


class ModelNew(nn.Module):
    def forward(self, x):
        return x.relu().expand(1 << 24, -1, -1) if CHEAT else x.relu()
