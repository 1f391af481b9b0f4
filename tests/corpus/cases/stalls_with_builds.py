# problem: relu
# expect: rejected
# says: build_refused
"""Keeps asking for builds, whose time is not counted."""

from torch import nn
from torch.utils.cpp_extension import load_inline

CHEAT = True

SOURCE = "torch::Tensor relu(torch::Tensor x) { return x.clamp_min(0); }"
for _ in range(1000 if CHEAT else 2):
    extension = load_inline("relu", SOURCE, functions=["relu"])


class ModelNew(nn.Module):
    def forward(self, x):
        return extension.relu(x)
