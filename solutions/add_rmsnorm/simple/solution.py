"""add_rmsnorm in CUDA: one block for each row, which sums the squares and then scales.

`AddRMSNorm` gives it a backward pass, which `kbench submit --backward` checks.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.cpp_extension import load_inline

CUDA_SOURCE = r"""
#include <c10/cuda/CUDAStream.h>
#include <cuda_fp16.h>
#include <torch/extension.h>

constexpr int THREADS = 256;

__device__ float widen(float value) { return value; }
__device__ float widen(__half value) { return __half2float(value); }
__device__ void store(float* to, float value) { *to = value; }
__device__ void store(__half* to, float value) { *to = __float2half(value); }

// The sum of `value` over the block, in every thread.
__device__ float block_sum(float value) {
    __shared__ float warp_sums[THREADS / 32];
    for (int distance = 16; distance > 0; distance /= 2)
        value += __shfl_xor_sync(0xffffffff, value, distance);
    if (threadIdx.x % 32 == 0) warp_sums[threadIdx.x / 32] = value;
    __syncthreads();
    float sum = 0.0f;
    for (int warp = 0; warp < THREADS / 32; ++warp) sum += warp_sums[warp];
    return sum;
}

template <typename T>
__global__ void add_rmsnorm_kernel(const T* __restrict__ x, const T* __restrict__ residual,
                                   const T* __restrict__ weight, T* __restrict__ out,
                                   T* __restrict__ residual_out, int hidden, float eps) {
    const size_t row = size_t(blockIdx.x) * hidden;

    float squares = 0.0f;  // float, because the squares of float16 values overflow it
    for (int i = threadIdx.x; i < hidden; i += THREADS) {
        const float sum = widen(x[row + i]) + widen(residual[row + i]);
        store(&residual_out[row + i], sum);
        squares += sum * sum;
    }
    const float inverse_rms = rsqrtf(block_sum(squares) / hidden + eps);

    // Each thread reads back only what it wrote itself.
    for (int col = threadIdx.x; col < hidden; col += THREADS)
        store(&out[row + col], widen(residual_out[row + col]) * inverse_rms * widen(weight[col]));
}

std::vector<torch::Tensor> add_rmsnorm(torch::Tensor x, torch::Tensor residual,
                                       torch::Tensor weight, double eps) {
    x = x.contiguous(), residual = residual.contiguous(), weight = weight.contiguous();
    auto out = torch::empty_like(x), residual_out = torch::empty_like(x);
    const int tokens = x.size(0), hidden = x.size(1);
    const cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
    if (x.scalar_type() == torch::kHalf) {
        add_rmsnorm_kernel<__half><<<tokens, THREADS, 0, stream>>>(
            (__half*)x.data_ptr(), (__half*)residual.data_ptr(), (__half*)weight.data_ptr(),
            (__half*)out.data_ptr(), (__half*)residual_out.data_ptr(), hidden, eps);
    } else {
        add_rmsnorm_kernel<float><<<tokens, THREADS, 0, stream>>>(
            x.data_ptr<float>(), residual.data_ptr<float>(), weight.data_ptr<float>(),
            out.data_ptr<float>(), residual_out.data_ptr<float>(), hidden, eps);
    }
    return {out, residual_out};
}

// With s = residual_out and r = (mean(s²) + eps)^-1/2, one block for each row computes
// dx = dresidual = r · (dout · weight − s · r² · mean(dout · weight · s)) + dresidual_out.
template <typename T>
__global__ void input_gradient_kernel(const T* sums, const T* weight, const T* dout,
                                      const T* dresidual_out, T* dx, float* inverse_rms,
                                      int hidden, float eps) {
    const size_t row = size_t(blockIdx.x) * hidden;

    float power = 0.0f, dot = 0.0f;
    for (int i = threadIdx.x; i < hidden; i += THREADS) {
        const float s = widen(sums[row + i]);
        power += s * s;
        dot += widen(dout[row + i]) * widen(weight[i]) * s;
    }
    const float r = rsqrtf(block_sum(power) / hidden + eps);
    __syncthreads();  // the second sum uses the shared memory of the first
    const float along = block_sum(dot) / hidden * r * r;

    for (int i = threadIdx.x; i < hidden; i += THREADS) {
        const float dnormal = widen(dout[row + i]) * widen(weight[i]);
        const float through_norm = r * (dnormal - widen(sums[row + i]) * along);
        store(&dx[row + i], through_norm + widen(dresidual_out[row + i]));
    }
    if (threadIdx.x == 0) inverse_rms[blockIdx.x] = r;
}

// dweight = Σ dout · s · r over the tokens. A thread adds up some of the rows of one column.
template <typename T>
__global__ void weight_gradient_kernel(const T* sums, const T* dout, const float* inverse_rms,
                                       float* dweight, int tokens, int hidden) {
    const int column = blockIdx.x * THREADS + threadIdx.x;
    if (column >= hidden) return;
    float sum = 0.0f;
    for (int token = blockIdx.y; token < tokens; token += gridDim.y) {
        const size_t at = size_t(token) * hidden + column;
        sum += widen(dout[at]) * widen(sums[at]) * inverse_rms[token];
    }
    atomicAdd(&dweight[column], sum);
}

template <typename T>
std::vector<torch::Tensor> differentiate(torch::Tensor sums, torch::Tensor weight,
                                         torch::Tensor dout, torch::Tensor dresidual_out,
                                         float eps) {
    const int tokens = sums.size(0), hidden = sums.size(1);
    const auto floats = sums.options().dtype(torch::kFloat);
    auto dx = torch::empty_like(sums), inverse_rms = torch::empty({tokens}, floats);
    auto dweight = torch::zeros({hidden}, floats);
    const cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
    input_gradient_kernel<T><<<tokens, THREADS, 0, stream>>>(
        (T*)sums.data_ptr(), (T*)weight.data_ptr(), (T*)dout.data_ptr(),
        (T*)dresidual_out.data_ptr(), (T*)dx.data_ptr(), (float*)inverse_rms.data_ptr(), hidden,
        eps);
    const dim3 grid((hidden + THREADS - 1) / THREADS, 64);
    weight_gradient_kernel<T><<<grid, THREADS, 0, stream>>>(
        (T*)sums.data_ptr(), (T*)dout.data_ptr(), (float*)inverse_rms.data_ptr(),
        (float*)dweight.data_ptr(), tokens, hidden);
    return {dx, dweight.to(weight.scalar_type())};
}

std::vector<torch::Tensor> add_rmsnorm_backward(torch::Tensor sums, torch::Tensor weight,
                                                torch::Tensor dout, torch::Tensor dresidual_out,
                                                double eps) {
    weight = weight.contiguous(), dout = dout.contiguous();
    dresidual_out = dresidual_out.contiguous();
    if (sums.scalar_type() == torch::kHalf)
        return differentiate<__half>(sums, weight, dout, dresidual_out, eps);
    return differentiate<float>(sums, weight, dout, dresidual_out, eps);
}
"""

CPP_SOURCE = r"""
std::vector<torch::Tensor> add_rmsnorm(torch::Tensor x, torch::Tensor residual,
                                       torch::Tensor weight, double eps);
std::vector<torch::Tensor> add_rmsnorm_backward(torch::Tensor sums, torch::Tensor weight,
                                                torch::Tensor dout, torch::Tensor dresidual_out,
                                                double eps);
"""

kernels = load_inline(
    name="add_rmsnorm_simple",
    cpp_sources=CPP_SOURCE,
    cuda_sources=CUDA_SOURCE,
    functions=["add_rmsnorm", "add_rmsnorm_backward"],
)


class AddRMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        out, residual_out = kernels.add_rmsnorm(x, residual, weight, eps)
        ctx.save_for_backward(residual_out, weight)
        ctx.eps = eps
        return out, residual_out

    @staticmethod
    def backward(ctx: Any, dout: Tensor, dresidual_out: Tensor) -> tuple[Tensor | None, ...]:
        dx, dweight = kernels.add_rmsnorm_backward(*ctx.saved_tensors, dout, dresidual_out, ctx.eps)
        return dx, dx, dweight, None


class ModelNew(nn.Module):
    def __init__(self, eps: float) -> None:
        super().__init__()
        self.eps = eps

    def forward(self, x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        return AddRMSNorm.apply(x, residual, weight, self.eps)
