// The forward pass. A block keeps its row in registers while it adds up the squares.

#include <c10/cuda/CUDAStream.h>
#include <torch/extension.h>

#include "packs.cuh"

// The smaller a call, the more threads share a row. These bounds were measured on an H100.
constexpr int FEW_VALUES = 1 << 19, SOME_VALUES = 1 << 23;
constexpr int FEW_ROWS = 128;  // With more, early stores hold up other blocks' loads.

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
    float each, eps;  // 1 / hidden
    bool stores_early;
};

// With few rows the time is that of one block, so its EAGER form waits for memory only once.
template <typename T, int WIDTH, int VALUES, bool EAGER>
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
    P sums[PACKS], residuals[PACKS], weights[PACKS];
#pragma unroll
    for (int n = 0, at = threadIdx.x; n < PACKS; ++n, at += blockDim.x) {
        if (at >= packs) break;
        sums[n] = load(x + at);
        residuals[n] = load(residual + at);
        if (EAGER) weights[n] = load(weight + at);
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
        if (EAGER && args.stores_early) store(residual_out + at, sums[n]);
    }
    const float inverse_rms = rsqrtf(block_sum(squares) * args.each + args.eps);

#pragma unroll
    for (int n = 0, at = threadIdx.x; n < PACKS; ++n, at += blockDim.x) {
        if (at >= packs) break;
        P scaled = EAGER ? weights[n] : weight[at];
        for (int i = 0; i < WIDTH; ++i) {
            const float normalised = widen(sums[n].values[i]) * inverse_rms;
            narrow(scaled.values[i], normalised * widen(scaled.values[i]));
        }
        if (!(EAGER && args.stores_early)) store(residual_out + at, sums[n]);
        store(out + at, scaled);
    }
}

template <typename T, int WIDTH, int VALUES, bool EAGER>
void launch(const Arguments& args, int tokens) {
    const int threads = 32 * ((args.hidden + 32 * VALUES - 1) / (32 * VALUES));
    TORCH_CHECK(threads <= 1024, "this solution needs hidden <= 16384");
    const cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
    add_rmsnorm_kernel<T, WIDTH, VALUES, EAGER><<<tokens, threads, 0, stream>>>(args);
}

template <typename T>
void choose_packs(const Arguments& args, int tokens) {
    constexpr int WIDTH = 16 / sizeof(T);
    const uintptr_t starts = uintptr_t(args.x) | uintptr_t(args.residual) | uintptr_t(args.weight);
    const int64_t values = int64_t(tokens) * args.hidden;
    if (args.hidden % 8 || starts % 16) launch<T, 1, 16, false>(args, tokens);
    else if (values <= FEW_VALUES && args.hidden <= 8192) launch<T, WIDTH, 8, true>(args, tokens);
    else if (values <= SOME_VALUES && args.hidden <= 16384)
        launch<T, WIDTH, 16, true>(args, tokens);
    else launch<T, WIDTH, 32, false>(args, tokens);
}

void add_rmsnorm(torch::Tensor x, torch::Tensor residual, torch::Tensor weight, torch::Tensor out,
                 torch::Tensor residual_out, double eps) {
    x = x.contiguous(), residual = residual.contiguous(), weight = weight.contiguous();
    const int tokens = x.size(0), hidden = x.size(1);
    const Arguments args = {
        x.data_ptr(), residual.data_ptr(), weight.data_ptr(), out.data_ptr(),
        residual_out.data_ptr(), hidden, 1.0f / hidden, float(eps), tokens <= FEW_ROWS};
    const bool half = x.scalar_type() == torch::kHalf;
    TORCH_CHECK(half || x.scalar_type() == torch::kFloat, "this solution needs float16 or float32");
    if (half) choose_packs<__half>(args, tokens);
    else choose_packs<float>(args, tokens);
}
