"""SwiGLU in one pass over memory: a CUDA kernel, and a C++ loop for machines without a card."""

import torch
from torch import Tensor, nn
from torch.utils.cpp_extension import load_inline

CUDA_SOURCE = r"""
#include <c10/cuda/CUDAStream.h>

__global__ void swiglu_kernel(const float* gate, const float* up, float* out, int64_t size) {
    const int64_t i = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
    if (i < size) out[i] = gate[i] / (1.0f + expf(-gate[i])) * up[i];
}

torch::Tensor swiglu(torch::Tensor gate, torch::Tensor up) {
    auto out = torch::empty_like(gate);
    const int64_t size = gate.numel();
    swiglu_kernel<<<(size + 255) / 256, 256, 0, c10::cuda::getCurrentCUDAStream()>>>(
        gate.data_ptr<float>(), up.data_ptr<float>(), out.data_ptr<float>(), size);
    return out;
}
"""

CPU_SOURCE = r"""
#include <cmath>

torch::Tensor swiglu(torch::Tensor gate, torch::Tensor up) {
    auto out = torch::empty_like(gate);
    const float *g = gate.data_ptr<float>(), *u = up.data_ptr<float>();
    float* o = out.data_ptr<float>();
    for (int64_t i = 0, size = gate.numel(); i < size; ++i)
        o[i] = g[i] / (1.0f + std::exp(-g[i])) * u[i];
    return out;
}
"""

if torch.cuda.is_available():
    kernels = load_inline(
        name="swiglu_cuda",
        cpp_sources="torch::Tensor swiglu(torch::Tensor gate, torch::Tensor up);",
        cuda_sources=CUDA_SOURCE,
        functions=["swiglu"],
    )
else:
    kernels = load_inline(
        name="swiglu_cpu", cpp_sources=CPU_SOURCE, functions=["swiglu"], extra_cflags=["-O3"]
    )


class ModelNew(nn.Module):
    def forward(self, gate: Tensor, up: Tensor) -> Tensor:
        return kernels.swiglu(gate.contiguous(), up.contiguous())
