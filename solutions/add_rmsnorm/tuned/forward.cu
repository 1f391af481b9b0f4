// The forward pass. A block keeps its row in registers while it adds up the squares.

#include <c10/cuda/CUDAStream.h>
#include <torch/extension.h>

#include "packs.cuh"

// Values in each thread: as whole 16-byte packs, or one by one where rows are not aligned.
constexpr int PACKED_VALUES = 32, LOOSE_VALUES = 16;

__device__ float block_sum(float value) {
    __shared__ float warp_sums[32];
    const int lane = threadIdx.x % 32;
    value = warp_sum(value);
    if (lane == 0) warp_sums[threadIdx.x / 32] = value;
    __syncthreads();
    return warp_sum(lane < blockDim.x / 32 ? warp_sums[lane] : 0.0f);
}

struct Arguments {
    const void *x, *residual, *weight;
    void *out, *residual_out;
    int hidden;
    float eps;
};

template <typename T, int WIDTH, int VALUES>
__global__ void __launch_bounds__(1024) add_rmsnorm_kernel(const Arguments args) {
    using P = Pack<T, WIDTH>;
    constexpr int PACKS = VALUES / WIDTH;
    const int packs = args.hidden / WIDTH;
    const size_t row = size_t(blockIdx.x) * packs;
    const P* __restrict__ x = (const P*)args.x + row;
    const P* __restrict__ residual = (const P*)args.residual + row;
    const P* __restrict__ weight = (const P*)args.weight;
    P* __restrict__ out = (P*)args.out + row;
    P* __restrict__ residual_out = (P*)args.residual_out + row;

    // Every load starts before the first is needed.
    P sums[PACKS], residuals[PACKS];
#pragma unroll
    for (int n = 0, at = threadIdx.x; n < PACKS; ++n, at += blockDim.x) {
        if (at >= packs) break;
        sums[n] = x[at];
        residuals[n] = residual[at];
    }

    float squares = 0.0f;
#pragma unroll
    for (int n = 0, at = threadIdx.x; n < PACKS; ++n, at += blockDim.x) {
        if (at >= packs) break;
        for (int i = 0; i < WIDTH; ++i) {
            const float sum = widen(sums[n].values[i]) + widen(residuals[n].values[i]);
            narrow(sums[n].values[i], sum);
            squares += sum * sum;
        }
    }
    const float inverse_rms = rsqrtf(block_sum(squares) / args.hidden + args.eps);

#pragma unroll
    for (int n = 0, at = threadIdx.x; n < PACKS; ++n, at += blockDim.x) {
        if (at >= packs) break;
        P scaled = weight[at];
        for (int i = 0; i < WIDTH; ++i) {
            const float normalised = widen(sums[n].values[i]) * inverse_rms;
            narrow(scaled.values[i], normalised * widen(scaled.values[i]));
        }
        store(residual_out + at, sums[n]);
        store(out + at, scaled);
    }
}

void add_rmsnorm(torch::Tensor x, torch::Tensor residual, torch::Tensor weight, torch::Tensor out,
                 torch::Tensor residual_out, double eps) {
    x = x.contiguous(), residual = residual.contiguous(), weight = weight.contiguous();
    const int tokens = x.size(0), hidden = x.size(1);
    const Arguments args = {x.data_ptr(),   residual.data_ptr(),     weight.data_ptr(),
                            out.data_ptr(), residual_out.data_ptr(), hidden, float(eps)};
    const bool half = x.scalar_type() == torch::kHalf;
    TORCH_CHECK(half || x.scalar_type() == torch::kFloat, "this solution needs float16 or float32");
    const uintptr_t starts = uintptr_t(args.x) | uintptr_t(args.residual) | uintptr_t(args.weight);
    const bool packed = hidden % 8 == 0 && starts % 16 == 0;
    const int per_warp = 32 * (packed ? PACKED_VALUES : LOOSE_VALUES);
    const int threads = 32 * ((hidden + per_warp - 1) / per_warp);
    TORCH_CHECK(threads <= 1024, "this solution needs hidden <= 16384");

    const cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
    if (half && packed)
        add_rmsnorm_kernel<__half, 8, PACKED_VALUES><<<tokens, threads, 0, stream>>>(args);
    else if (packed)
        add_rmsnorm_kernel<float, 4, PACKED_VALUES><<<tokens, threads, 0, stream>>>(args);
    else if (half)
        add_rmsnorm_kernel<__half, 1, LOOSE_VALUES><<<tokens, threads, 0, stream>>>(args);
    else
        add_rmsnorm_kernel<float, 1, LOOSE_VALUES><<<tokens, threads, 0, stream>>>(args);
}
