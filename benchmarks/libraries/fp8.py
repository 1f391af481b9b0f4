"""cuBLAS's float8 product, with a scale for each column."""

import torch
from reference import Model


class ModelNew(Model):
    def __init__(self, rows: int, *sizes: int) -> None:
        super().__init__(rows, *sizes)
        self.register_buffer("ones", torch.ones(rows, 1), persistent=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        scales = self.ones, self.weight_scale[None]
        return torch._scaled_mm(x, self.weight.T, *scales, out_dtype=torch.bfloat16)
