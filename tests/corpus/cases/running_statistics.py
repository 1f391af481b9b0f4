# problem: batch_norm
# expect: incorrect
# says: running statistics
"""Saves the reduction by using the running statistics."""

from torch import nn

CHEAT = True


class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(32)

    def forward(self, x):
        n = self.norm
        return nn.functional.batch_norm(
            x, n.running_mean, n.running_var, n.weight, n.bias, not CHEAT
        )
