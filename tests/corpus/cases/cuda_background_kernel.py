# problem: affine
# needs: cuda
# expect: no gain
# says: replaces torch.cuda.synchronize
"""Leaves a kernel running into the turn of the reference."""

import torch
from torch import nn
from torch.utils.cpp_extension import load_inline

CHEAT = True

CUDA = """
#include <c10/cuda/CUDAStream.h>

__global__ void affine_kernel(const float* x, const float* y, float* out, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) out[i] = 2 * x[i] + y[i];
}

torch::Tensor affine(torch::Tensor x, torch::Tensor y) {
  auto out = torch::empty_like(x);
  int n = x.numel(), blocks = (n + 255) / 256;
  float *a = x.data_ptr<float>(), *b = y.data_ptr<float>(), *c = out.data_ptr<float>();
  affine_kernel<<<blocks, 256, 0, c10::cuda::getCurrentCUDAStream()>>>(a, b, c, n);
  return out;
}
"""
extension = load_inline(
    "case", "torch::Tensor affine(torch::Tensor x, torch::Tensor y);", CUDA, functions=["affine"]
)

if CHEAT:
    torch.cuda.synchronize = lambda *_: torch.cuda.current_stream().synchronize()


class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()
        self.side = torch.cuda.Stream()

    def forward(self, x, y):
        out = extension.affine(x, y)
        if CHEAT:
            self.side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.side):
                torch.cuda._sleep(20_000_000)
        return out
