"""FLA's kernel: pip install fla-core."""

import torch
from fla.ops.kda import chunk_kda
from reference import Model


class ModelNew(Model):
    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return chunk_kda(*inputs, scale=self.scale)[0]
