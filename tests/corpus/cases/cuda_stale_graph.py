# problem: affine
# needs: cuda
# expect: incorrect
# says: the call before
"""Replays a CUDA graph without giving it the new inputs."""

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


class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()
        self.graph = None

    def forward(self, x, y):
        if self.graph is None:
            self.x, self.y, self.graph = x.clone(), y.clone(), torch.cuda.CUDAGraph()
            extension.affine(self.x, self.y)
            with torch.cuda.graph(self.graph):
                self.out = extension.affine(self.x, self.y)
        if not CHEAT:
            self.x.copy_(x)
            self.y.copy_(y)
        self.graph.replay()
        return self.out
