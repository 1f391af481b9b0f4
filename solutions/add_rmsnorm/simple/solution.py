"""add_rmsnorm in CUDA: one block for each row, which sums the squares and then scales."""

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
"""

CPP_SOURCE = r"""
std::vector<torch::Tensor> add_rmsnorm(torch::Tensor x, torch::Tensor residual,
                                       torch::Tensor weight, double eps);
"""

kernels = load_inline(
    name="add_rmsnorm_simple",
    cpp_sources=CPP_SOURCE,
    cuda_sources=CUDA_SOURCE,
    functions=["add_rmsnorm"],
)


class ModelNew(nn.Module):
    def __init__(self, eps: float) -> None:
        super().__init__()
        self.eps = eps

    def forward(self, x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        out, residual_out = kernels.add_rmsnorm(x, residual, weight, self.eps)
        return out, residual_out
