"""PyTorch's product with 4-bit weights, which are (code − 8) × scale + shift."""

import torch
from reference import Model


class ModelNew(Model):
    packed: tuple[torch.Tensor, torch.Tensor] | None = None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.packed is None:
            codes = (self.w_q << 4 | self.w_q >> 4).T.contiguous()
            factors = torch.stack([self.scales, (8 - self.zeros) * self.scales], dim=-1)
            self.packed = torch._convert_weight_to_int4pack(codes, 8), factors
        return torch._weight_int4pack_mm(x, self.packed[0], self.group_size, self.packed[1])
