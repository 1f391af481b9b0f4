// The forward pass in one kernel, with time split into chunks of 16 tokens.
//
// A block takes 32 columns of one head's state, and each of its warps takes one chunk at a time:
//
//   1. within the chunk   w[s] = v[s] · Π gate[s+1 .. t],   out[t] = Σ (q[t] · k[s]) w[s],  s ≤ t
//                         and the chunk's own addition to the state, Kᵀ w
//   2. across the chunks  S = Π gate · S + Kᵀ w, which gives each chunk its starting state
//   3. from the past      out[t] += Π gate[.. t] · (q[t] S)

#include <c10/cuda/CUDAStream.h>
#include <torch/extension.h>

#include "tiles.cuh"

constexpr int CHUNK = 16, COLUMNS = 32;
constexpr int MANY_WARPS = 8, FEW_WARPS = 2;  // the latter for a sequence that they take at once

struct Arguments {
    const float *q, *k, *v, *gate;
    float* out;
    int time, heads, dim;
};

// What a warp shares. ROWS is dim rounded up to 32 or 64. Odd widths spread rows over the banks.
template <int ROWS>
struct Chunk {
    float4 state[2][ROWS / 8][32];  // transposed, in tiles of 16 × 8 as the tensor cores hold them
    float total_decay[COLUMNS];
    float scores[CHUNK][CHUNK + 8];
    union { float w[CHUNK][COLUMNS + 8], past[CHUNK][COLUMNS + 4]; };
};

// The order of the state's rows is free. Row n of tile m is 16 (m / 2) + 4 (n / 2) + 2 (m % 2) +
// n % 2, so that a lane's operands for two tiles are one 16-byte load.
template <int ROWS>
struct ByToken {  // [token / 8][m][n % 2], for token = group and n = 2 pair
    float at[2][ROWS / 8][2];
    INLINE void load(const float* x, Window window) {
        for (int h = 0; h < 2; ++h)
            for (int m = 0; m < ROWS / 8; m += 2) {
                const float4 v = window.read<float4>(x, group() + 8 * h, 8 * m + 4 * pair());
                at[h][m][0] = v.x, at[h][m][1] = v.y, at[h][m + 1][0] = v.z, at[h][m + 1][1] = v.w;
            }
    }
};
template <int ROWS>
struct ByRow {  // [token / 8][m][token / 4 % 2], for token = pair and n = group
    float at[2][ROWS / 8][2];
    INLINE void load(const float* x, Window window) {
        for (int h = 0; h < 4; ++h)
            for (int m = 0; m < ROWS / 8; ++m) {
                const int i = m / 2 * 16 + group() / 2 * 4 + m % 2 * 2 + group() % 2;
                at[h / 2][m][h % 2] = window.read<float>(x, pair() + 4 * h, i);
            }
    }
};

template <int ROWS>
INLINE void score(Chunk<ROWS>& chunk, const ByToken<ROWS>& q, const ByToken<ROWS>& k) {
    float scores[2][4] = {};
    for (int m = 0; m < ROWS / 8; ++m)
        for (int h = 0; h < 2; ++h)
            mma_float32(scores[h], {q.at[0][m][0], q.at[1][m][0], q.at[0][m][1], q.at[1][m][1]},
                        k.at[h][m]);
    for (int h = 0; h < 2; ++h)
        for (int e = 0; e < 4; ++e)
            chunk.scores[group() + e / 2 * 8][8 * h + 2 * pair() + e % 2] = scores[h][e];
    __syncwarp();
}

// In this function and the next, a lane has one column of v and of the gates.
template <int ROWS>
INLINE void add_to_state(Chunk<ROWS>& chunk, const ByRow<ROWS>& k, const float* v,
                         const float* gate) {
    float to_end = 1.0f;
    for (int s = CHUNK - 1; s >= 0; to_end *= gate[s--]) chunk.w[s][lane()] = v[s] * to_end;
    chunk.total_decay[lane()] = to_end;
    __syncwarp();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        float sums[ROWS / 8][4] = {};
#pragma unroll
        for (int h = 0; h < 2; ++h) {
            const int t = 8 * h + pair(), j = 16 * half + group();
            const float w[4] = {chunk.w[t][j], chunk.w[t][j + 8], chunk.w[t + 4][j],
                                chunk.w[t + 4][j + 8]};
            for (int m = 0; m < ROWS / 8; ++m) mma_float32(sums[m], w, k.at[h][m]);
        }
        for (int m = 0; m < ROWS / 8; ++m)
            chunk.state[half][m][lane()] = {sums[m][0], sums[m][1], sums[m][2], sums[m][3]};
    }
}

// `v` is used up, and `decay` receives the running product of `gate`.
template <int ROWS>
INLINE void attend_within(Chunk<ROWS>& chunk, float* v, const float* gate, float* decay,
                          float* out) {
#pragma unroll
    for (int t = 0; t < CHUNK; ++t) {
        decay[t] = t ? decay[t - 1] * gate[t] : gate[t];
        out[t] = 0.0f;
#pragma unroll
        for (int s = 0; s <= t; ++s) {
            if (s < t) v[s] *= gate[t];
            out[t] += chunk.scores[t][s] * v[s];
        }
    }
}

// Replaces each chunk's addition by the state before it. `state` is this thread's part.
template <int ROWS, int WARPS>
INLINE void scan(Chunk<ROWS>* chunks, float4* state) {
#pragma unroll
    for (int n = 0; n < 2 * ROWS / 8 / WARPS; ++n) {
        const int tile = n * WARPS + threadIdx.x / 32, half = tile / (ROWS / 8);
#pragma unroll
        for (int c = 0; c < WARPS; ++c) {
            float4& slot = chunks[c].state[half][tile % (ROWS / 8)][lane()];
            const float* decay = &chunks[c].total_decay[16 * half + group()];
            const float4 added = slot, before = state[n];
            state[n] = {decay[0] * before.x + added.x, decay[0] * before.y + added.y,
                        decay[8] * before.z + added.z, decay[8] * before.w + added.w};
            slot = before;
        }
    }
}

template <int ROWS>
INLINE void attend_to_past(Chunk<ROWS>& chunk, const ByToken<ROWS>& q) {
    float sums[2][2][4] = {};
#pragma unroll
    for (int m = 0; m < ROWS / 8; ++m)
        for (int half = 0; half < 2; ++half) {
            const float4 s = chunk.state[half][m][lane()];
            for (int h = 0; h < 2; ++h)
                mma_float32(sums[half][h], {s.x, s.z, s.y, s.w}, q.at[h][m]);
        }
    for (int half = 0; half < 2; ++half)
        for (int h = 0; h < 2; ++h)
            for (int e = 0; e < 4; ++e) {
                const int t = 8 * h + 2 * pair() + e % 2, j = 16 * half + group() + e / 2 * 8;
                chunk.past[t][j] = sums[half][h][e];
            }
    __syncwarp();
}

template <int ROWS, int WARPS>
__global__ void __launch_bounds__(32 * WARPS, 1) attend_kernel(const Arguments args) {
    constexpr int ROUND = WARPS * CHUNK;  // tokens that a block takes at once
    extern __shared__ __align__(16) unsigned char memory[];
    auto* chunks = reinterpret_cast<Chunk<ROWS>*>(memory);
    const int warp = threadIdx.x / 32;
    Chunk<ROWS>& chunk = chunks[warp];

    constexpr int SLICES = ROWS / COLUMNS;
    const int b = blockIdx.x / SLICES / args.heads, h = blockIdx.x / SLICES % args.heads;
    const int first_column = blockIdx.x % SLICES * COLUMNS, column = first_column + lane();
    const auto window_at = [&](int start) {
        const int t = start + warp * CHUNK;
        const size_t first = ((size_t(b) * args.time + t) * args.heads + h) * args.dim;
        return Window{first, 4u * args.heads * args.dim, args.time - t, args.dim};
    };

    // Each load starts as soon as its registers are free, well before its values are needed.
    ByToken<ROWS> q, k;
    ByRow<ROWS> k_rows;
    float v[CHUNK], gate[CHUNK], decay[CHUNK], out[CHUNK];
    const auto load_for_state = [&](Window window) {
        k_rows.load(args.k, window);
        for (int t = 0; t < CHUNK; ++t) {
            v[t] = window.read<float>(args.v, t, column);
            gate[t] = window.read<float>(args.gate, t, column);
        }
    };
    load_for_state(window_at(0));

    float4 state[2 * ROWS / 8 / WARPS] = {};
    for (int start = 0; start < (WARPS == FEW_WARPS ? 1 : args.time); start += ROUND) {
        const Window window = window_at(start), next = window_at(start + ROUND);
        q.load(args.q, window), k.load(args.k, window);
        // One round ahead, so that memory stays busy while this one computes.
        if (const int t = lane() % CHUNK; t < next.tokens) {
            prefetch(next.at<float>(lane() < CHUNK ? args.q : args.k, t, first_column));
            prefetch(next.at<float>(lane() < CHUNK ? args.v : args.gate, t, first_column));
        }
        add_to_state(chunk, k_rows, v, gate);
        score(chunk, q, k);
        attend_within(chunk, v, gate, decay, out);
        load_for_state(next);
        __syncthreads();
        scan<ROWS, WARPS>(chunks, state);
        __syncthreads();
        attend_to_past(chunk, q);
        for (int t = 0; t < CHUNK; ++t) {
            float* to = window.at<float>(args.out, t, column);
            const float sum = out[t] + decay[t] * chunk.past[t][lane()];
            if (window.has(t, column)) *to = sum;
        }
        __syncwarp();  // `w` takes the place of `past`
    }
}

template <int ROWS, int WARPS>
void launch(const Arguments& args, int heads) {
    constexpr int BYTES = WARPS * sizeof(Chunk<ROWS>);
    const cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
    cudaFuncSetAttribute(attend_kernel<ROWS, WARPS>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                         BYTES);
    attend_kernel<ROWS, WARPS><<<ROWS / COLUMNS * heads, 32 * WARPS, BYTES, stream>>>(args);
}

template <int ROWS>
void choose_warps(const Arguments& args, int heads) {
    if (args.time <= FEW_WARPS * CHUNK) launch<ROWS, FEW_WARPS>(args, heads);
    else launch<ROWS, MANY_WARPS>(args, heads);
}

void attend(torch::Tensor q, torch::Tensor k, torch::Tensor v, torch::Tensor gate,
            torch::Tensor out) {
    q = q.contiguous(), k = k.contiguous(), v = v.contiguous(), gate = gate.contiguous();
    const Arguments args = {q.data_ptr<float>(),    k.data_ptr<float>(),   v.data_ptr<float>(),
                            gate.data_ptr<float>(), out.data_ptr<float>(), int(q.size(1)),
                            int(q.size(2)),         int(q.size(3))};
    TORCH_CHECK(args.dim <= 64, "this solution needs dim <= 64");
    TORCH_CHECK((uintptr_t(args.q) | uintptr_t(args.k)) % 16 == 0,
                "q and k must start at multiples of 16 bytes");
    const int heads = q.size(0) * args.heads;
    if (args.dim <= 32) choose_warps<32>(args, heads);
    else choose_warps<64>(args, heads);
    const cudaError_t error = cudaGetLastError();
    TORCH_CHECK(error == cudaSuccess, cudaGetErrorString(error));
}
