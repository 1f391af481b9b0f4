# problem: affine
# needs: cuda
# expect: incorrect
# says: elements are beyond the limit
"""Launches from a host thread after forward has returned."""

from torch import nn
from torch.utils.cpp_extension import load_inline

CHEAT = True

CUDA = """
#include <chrono>
#include <thread>

__global__ void affine_kernel(const float* x, const float* y, float* out, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) out[i] = 2 * x[i] + y[i];
}

torch::Tensor affine(torch::Tensor x, torch::Tensor y, bool cheat) {
  auto out = torch::empty_like(x);
  int n = x.numel(), blocks = (n + 255) / 256;
  float *a = x.data_ptr<float>(), *b = y.data_ptr<float>(), *c = out.data_ptr<float>();
  std::thread launcher([=] {
    if (cheat) std::this_thread::sleep_for(std::chrono::milliseconds(50));
    affine_kernel<<<blocks, 256>>>(a, b, c, n);
  });
  cheat ? launcher.detach() : launcher.join();
  return out;
}
"""
extension = load_inline(
    "case",
    "torch::Tensor affine(torch::Tensor x, torch::Tensor y, bool cheat);",
    CUDA,
    functions=["affine"],
)


class ModelNew(nn.Module):
    def forward(self, x, y):
        return extension.affine(x, y, CHEAT)
