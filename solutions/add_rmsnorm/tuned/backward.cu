// The backward pass. With s = residual_out and r = (mean(s²) + eps)^-1/2:
//
//   dx = dresidual = r · (dout · weight − s · r² · mean(dout · weight · s)) + dresidual_out
//   dweight = Σ over the tokens of dout · s · r
//
// A block takes many rows, so that its part of dweight stays in registers. r is computed again,
// which costs no more than reading it.

#include <c10/cuda/CUDAStream.h>
#include <torch/extension.h>

#include <type_traits>

#include "packs.cuh"

struct Tensors {
    const void *sums, *weight, *dout, *dresidual_out;
    void *dx, *dweight;
    float* parts;  // of dweight: a row for each block
    int tokens, hidden;
    float eps;
};

// Calls in a row must differ in `turn`, so that one barrier is enough for each.
inline __device__ float2 block_sums(float a, float b, int turn) {
    __shared__ float2 warp_sums[2][32];
    const int lane = threadIdx.x % 32;
    a = warp_sum(a), b = warp_sum(b);
    if (lane == 0) warp_sums[turn][threadIdx.x / 32] = {a, b};
    __syncthreads();
    const float2 own = lane < blockDim.x / 32 ? warp_sums[turn][lane] : float2{};
    return {warp_sum(own.x), warp_sum(own.y)};
}

// A thread's packs of one row. Those past the row's end are zero.
template <typename P, int PACKS>
struct Share {
    // Plain bits. The compiler would unpack float16 values at once, and so wait for their load.
    using Bits = std::conditional_t<sizeof(P) == 16, int4, P>;
    Bits bits[PACKS] = {};

    __device__ void load(const void* x, int token, int packs) {
#pragma unroll
        for (int n = 0, at = threadIdx.x; n < PACKS; ++n, at += blockDim.x)
            if (at < packs) bits[n] = ((const Bits*)x)[size_t(token) * packs + at];
    }
    __device__ float operator()(int n, int i) const { return widen(((const P&)bits[n]).values[i]); }
};

template <typename T, int WIDTH, int VALUES>
__global__ void __launch_bounds__(1024) rows_kernel(const Tensors x) {
    using P = Pack<T, WIDTH>;
    constexpr int PACKS = VALUES / WIDTH;
    constexpr bool AHEAD = PACKS == 1;  // only then are there registers for a second row
    const int packs = x.hidden / WIDTH;
    const float each = 1.0f / x.hidden;
    struct Row { Share<P, PACKS> sums, dout, dresidual_out; } next;
    const auto load_row = [&](int token) {
        next.sums.load(x.sums, token, packs), next.dout.load(x.dout, token, packs);
        next.dresidual_out.load(x.dresidual_out, token, packs);
    };
    if (AHEAD) load_row(blockIdx.x);
    Share<P, PACKS> weight;
    weight.load(x.weight, 0, packs);

    Pack<float, WIDTH> dweight[PACKS] = {};
    for (int token = blockIdx.x, turn = 0; token < x.tokens; token += gridDim.x, turn ^= 1) {
        if (!AHEAD) load_row(token);
        const Row row = next;
        if (AHEAD && token + gridDim.x < x.tokens) load_row(token + gridDim.x);

        float squares = 0.0f, dot = 0.0f;
#pragma unroll
        for (int n = 0; n < PACKS; ++n)
            for (int i = 0; i < WIDTH; ++i) {
                const float s = row.sums(n, i);
                squares += s * s;
                dot += row.dout(n, i) * weight(n, i) * s;
            }
        const float2 total = block_sums(squares, dot, turn);
        const float r = rsqrtf(total.x * each + x.eps), along = total.y * each * r * r;

#pragma unroll
        for (int n = 0, at = threadIdx.x; n < PACKS; ++n, at += blockDim.x) {
            P dx;
            for (int i = 0; i < WIDTH; ++i) {
                const float s = row.sums(n, i), dout = row.dout(n, i);
                const float through_norm = r * (dout * weight(n, i) - s * along);
                narrow(dx.values[i], through_norm + row.dresidual_out(n, i));
                dweight[n].values[i] += dout * s * r;
            }
            if (at < packs) store((P*)x.dx + size_t(token) * packs + at, dx);
        }
    }
#pragma unroll
    for (int n = 0, at = threadIdx.x; n < PACKS; ++n, at += blockDim.x)
        if (at < packs) ((Pack<float, WIDTH>*)x.parts)[blockIdx.x * packs + at] = dweight[n];
}

// A block adds up 32 columns of the parts, in a fixed order.
template <typename T>
__global__ void __launch_bounds__(1024) columns_kernel(const Tensors x, int parts) {
    __shared__ float sums[32][33];
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, first = blockIdx.x * 32;
    float sum = 0.0f;
    if (first + lane < x.hidden)
#pragma unroll 8
        for (int part = warp; part < parts; part += 32)
            sum += x.parts[part * x.hidden + first + lane];
    sums[warp][lane] = sum;
    __syncthreads();
    sum = warp_sum(sums[lane][warp]);
    if (lane == 0 && first + warp < x.hidden) narrow(((T*)x.dweight)[first + warp], sum);
}

template <typename T, int WIDTH, int VALUES>
void launch(Tensors x, const torch::Tensor& like) {
    int processors;
    cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, like.get_device());
    const int threads = 32 * ((x.hidden + 32 * VALUES - 1) / (32 * VALUES));
    // No more blocks than run at once, with equal numbers of rows.
    const int resident = processors * (1024 / threads);
    const int rows = (x.tokens + resident - 1) / resident, blocks = (x.tokens + rows - 1) / rows;
    const auto parts = torch::empty({blocks, x.hidden}, like.options().dtype(torch::kFloat));
    x.parts = (float*)parts.data_ptr();
    const cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
    rows_kernel<T, WIDTH, VALUES><<<blocks, threads, 0, stream>>>(x);
    columns_kernel<T><<<(x.hidden + 31) / 32, 1024, 0, stream>>>(x, blocks);
}

template <typename T>
void choose_packs(const Tensors& x, const torch::Tensor& like) {
    constexpr int WIDTH = 16 / sizeof(T);
    const uintptr_t starts = uintptr_t(x.sums) | uintptr_t(x.weight) | uintptr_t(x.dout) |
                             uintptr_t(x.dresidual_out);
    if (x.hidden % 8 || starts % 16) launch<T, 1, 16>(x, like);
    else if (x.hidden <= 8192) launch<T, WIDTH, 8>(x, like);
    else launch<T, WIDTH, 16>(x, like);
}

std::vector<torch::Tensor> add_rmsnorm_backward(torch::Tensor sums, torch::Tensor weight,
                                                torch::Tensor dout, torch::Tensor dresidual_out,
                                                double eps) {
    weight = weight.contiguous(), dout = dout.contiguous();
    dresidual_out = dresidual_out.contiguous();
    const auto dx = torch::empty_like(sums), dweight = torch::empty_like(weight);
    const Tensors x = {
        sums.data_ptr(), weight.data_ptr(), dout.data_ptr(), dresidual_out.data_ptr(),
        dx.data_ptr(), dweight.data_ptr(), nullptr, int(sums.size(0)), int(sums.size(1)),
        float(eps)};
    if (sums.scalar_type() == torch::kHalf) choose_packs<__half>(x, sums);
    else choose_packs<float>(x, sums);
    return {dx, dweight};
}
