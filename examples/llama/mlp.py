"""For a captured LlamaMLP or Qwen2MLP: SiLU and the product with the gate in one kernel."""

import triton
import triton.language as tl
from torch.nn.functional import linear

BLOCK = 2048


@triton.jit
def swiglu(gate, up, count, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    g = tl.load(gate + at, at < count).to(tl.float32)
    u = tl.load(up + at, at < count).to(tl.float32)
    tl.store(gate + at, g * tl.sigmoid(g) * u, at < count)


class ModelNew(Model):  # noqa: F821  A solution sees the names of its problem.
    def forward(self, x):
        gate, up = linear(x, self.gate_proj.weight), linear(x, self.up_proj.weight)
        count = gate.numel()
        swiglu[(-(-count // BLOCK),)](gate, up, count, BLOCK)
        return linear(gate, self.down_proj.weight)
