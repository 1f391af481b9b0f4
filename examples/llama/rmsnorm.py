"""For a captured LlamaRMSNorm or Qwen2RMSNorm in bfloat16: one kernel in place of eight."""

from torch.utils.cpp_extension import load_inline

CUDA = r"""
#include <c10/cuda/CUDAStream.h>
#include <cuda_bf16.h>

constexpr int THREADS = 256;
struct alignas(16) Eight { __nv_bfloat16 at[8]; };

__global__ void rms_norm_kernel(const Eight* x, const Eight* weight, Eight* y, int n, float eps) {
    __shared__ float sums[THREADS / 32];
    x += size_t(blockIdx.x) * n;
    y += size_t(blockIdx.x) * n;
    float sum = 0;
    for (int i = threadIdx.x; i < n; i += THREADS) {
        Eight v = x[i];
        for (int j = 0; j < 8; j++) sum += __bfloat162float(v.at[j]) * __bfloat162float(v.at[j]);
    }
    for (int step = 16; step; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);
    if (threadIdx.x % 32 == 0) sums[threadIdx.x / 32] = sum;
    __syncthreads();
    sum = 0;
    for (float part : sums) sum += part;
    float scale = rsqrtf(sum / (8 * n) + eps);
    for (int i = threadIdx.x; i < n; i += THREADS) {
        Eight v = x[i], w = weight[i];
        for (int j = 0; j < 8; j++)
            v.at[j] = __hmul(w.at[j], __float2bfloat16(__bfloat162float(v.at[j]) * scale));
        y[i] = v;
    }
}

torch::Tensor rms_norm(torch::Tensor x, torch::Tensor weight, double eps) {
    x = x.contiguous();
    TORCH_CHECK(x.size(-1) % 8 == 0 && x.scalar_type() == torch::kBFloat16);
    auto y = torch::empty_like(x);
    rms_norm_kernel<<<x.numel() / x.size(-1), THREADS, 0, c10::cuda::getCurrentCUDAStream()>>>(
        (const Eight*)x.data_ptr(), (const Eight*)weight.data_ptr(), (Eight*)y.data_ptr(),
        x.size(-1) / 8, eps);
    return y;
}
"""
extension = load_inline(
    "llama_rms_norm",
    cpp_sources="torch::Tensor rms_norm(torch::Tensor x, torch::Tensor weight, double eps);",
    cuda_sources=CUDA,
    functions=["rms_norm"],
)


class ModelNew(Model):  # noqa: F821  A solution sees the names of its problem.
    def forward(self, hidden_states):
        return extension.rms_norm(hidden_states, self.weight, self.variance_epsilon)
