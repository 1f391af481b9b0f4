"""PyTorch's grouped product."""

import torch
import torch.nn.functional as F
from reference import Model


class ModelNew(Model):
    def forward(self, hidden: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        ends = offsets[1:].clone()
        gate, up = (torch._grouped_mm(hidden, w, ends) for w in (self.W_gate, self.W_up))
        return F.silu(gate) * up
