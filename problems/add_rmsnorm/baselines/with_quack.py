# device: cuda
"""QuACK's RMSNorm in CuTe DSL: pip install quack-kernels."""

from quack.rmsnorm import rmsnorm
from torch import Tensor


class ModelNew(Model):
    def forward(self, x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        if x.shape[-1] % 2:  # Its copies take at least 32 bits, so it cannot compile for these.
            return super().forward(x, residual, weight)
        return rmsnorm(x, weight, residual=residual, eps=self.eps, prenorm=True)
