// Across channels: out_proj, the MLP and the next layer's in_proj, for 128 tokens, within one SM.
// Each product is three bfloat16 products, of the high and low halves of its float32 operands.

#include "common.cuh"

constexpr int TOKENS = 128, SLOTS = 3;
constexpr int DENSE_THREADS = 384;  // two warpgroups with 64 tokens each, and one that fetches

struct Slab { Tile high[2], low[2]; };     // weights: 128 outputs × 64 inputs
struct Operand { Tile high[4], low[4]; };  // activations: 64 tokens × WIDTH
struct Split { Block high, low; };

// The slabs of a step in the order of their use. in_proj's first outputs are x0.
constexpr int IN_PROJ_SLAB = (WIDTH + 2 * INNER) * WIDTH / (128 * 64);
constexpr int SLABS = IN_PROJ_SLAB + 3 * WIDTH * WIDTH / (128 * 64);
constexpr int X0_SLABS = WIDTH * WIDTH / (128 * 64);
struct Biases { float out_proj[WIDTH], fc1[INNER], fc2[WIDTH], in_proj[3 * WIDTH]; };

struct DenseShared {
    Operand operands[2];
    Slab slots[SLOTS];
    uint64_t filled[SLOTS], emptied[SLOTS];
};

struct DenseArguments {
    const Slab* slabs;
    const Biases* biases;
    const float* y;     // [batch, WIDTH, length]
    const float* x_in;  // [batch, length, WIDTH], or the embeddings where `tokens` is given
    const int* tokens;
    const int* last;    // if given, x_out and x0 are needed only around this position of each row
    float* x_out;       // [batch, length, WIDTH]
    float* z;           // [batch, 3 WIDTH, length]
    int length, steps;
};

struct Ring {
    DenseShared& shared;
    int slot = 0, round = 0;
    INLINE void advance() { if (++slot == SLOTS) slot = 0, ++round; }
};

INLINE int warp() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }  // known to be uniform
INLINE int row_of(int e) { return e / 2 % 2; }  // which of this thread's two
INLINE int column_of(int e) { return 2 * (lane() % 4) + e % 2 + 8 * (e / 4); }

// The descriptor of 16 columns of tiles that stand one above the other.
INLINE uint64_t columns(const Tile* tiles, int i) {
    constexpr uint64_t SWIZZLED = 1ull << 62, EIGHT_ROWS = 1024ull / 16 << 32;
    return SWIZZLED | EIGHT_ROWS | (address(tiles) / 16 % 16384 + 2 * i + (1 << 16));
}

INLINE Split split(const float* x) {
    const Block high = to_bfloat16(x);
    float rest[8];
    for (int e = 0; e < 8; ++e) {
        const uint32_t pair = high.pairs[e / 2];
        rest[e] = x[e] - __uint_as_float(e % 2 ? pair & 0xffff0000 : pair << 16);
    }
    return {high, to_bfloat16(rest)};
}

// d += a Wᵀ for the next slab W. `high(i)` and `low(i)` give 16 of the 64 columns of a.
template <typename High, typename Low>
INLINE void multiply_slab(float (&d)[64], Ring& ring, High high, Low low) {
    const Slab& slab = ring.shared.slots[ring.slot];
    await(ring.shared.filled[ring.slot], ring.round);
    pin(d), wgmma_begin();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        wgmma(d, low(i), columns(slab.high, i));
        wgmma(d, high(i), columns(slab.low, i));
        wgmma(d, high(i), columns(slab.high, i));
    }
    wgmma_commit(), wgmma_wait<0>(), pin(d);  // the other warpgroup fills the gap
    if (lane() == 0) arrive(ring.shared.emptied[ring.slot]);
    ring.advance();
}

INLINE void multiply(float (&d)[64], const Operand& a, Ring& ring) {
#pragma unroll 1
    for (int k = 0; k < 4; ++k)
        multiply_slab(d, ring, [&](int i) { return columns(&a.high[k], i); },
                      [&](int i) { return columns(&a.low[k], i); });
}

INLINE void add_bias(float (&d)[64], const float* bias) {
#pragma unroll
    for (int e = 0; e < 64; e += 4) {
        const float2 pair = __ldg((const float2*)(bias + column_of(e)));
        d[e] += pair.x, d[e + 1] += pair.y, d[e + 2] += pair.x, d[e + 3] += pair.y;
    }
}

// Makes `value(half, e)` the warpgroup's operand.
template <typename Value>
INLINE void set_operand(Operand& operand, Value value) {
    const int row = 16 * (warp() % 4) + lane() % 16;
#pragma unroll
    for (int j = 0; j < WIDTH / 16; ++j) {
        float values[8];
        for (int e = 0; e < 8; ++e) values[e] = value(j / 8, j % 8 * 8 + e);
        const Split block = split(values);
        const int piece = (j % 4 * 2 + lane() / 16) ^ lane() % 8;
        store(&operand.high[j / 4].pieces[row][piece], block.high);
        store(&operand.low[j / 4].pieces[row][piece], block.low);
    }
    fence_async();
    sync_warpgroup(1 + warp() / 4);
}

INLINE float row_mean(float part) {
    part += __shfl_xor_sync(~0u, part, 1);
    return (part + __shfl_xor_sync(~0u, part, 2)) / WIDTH;
}

// LayerNorm. Its weight and bias are folded into the linear layer that follows.
INLINE void set_normalised(Operand& operand, const float (&x)[2][64]) {
    float mean[2] = {}, scale[2] = {};
#pragma unroll
    for (int e = 0; e < 128; ++e) mean[row_of(e)] += x[e / 64][e % 64];
    for (float& value : mean) value = row_mean(value);
#pragma unroll
    for (int e = 0; e < 128; ++e) {
        const float centred = x[e / 64][e % 64] - mean[row_of(e)];
        scale[row_of(e)] += centred * centred;
    }
    for (int r = 0; r < 2; ++r) {
        scale[r] = rsqrtf(row_mean(scale[r]) + NORM_EPS);
        mean[r] *= scale[r];
    }
    set_operand(operand, [&](int half, int e) {
        return x[half][e] * scale[row_of(e)] - mean[row_of(e)];
    });
}

// (1 + tanh z) / 2 is 1 / (1 + e^-2z).
INLINE float gelu(float x) {
    constexpr float LINEAR = -2.302208198144325f, CUBIC = 0.044715f * LINEAR;  // −√(8/π) log₂ e
    return x * reciprocal(1.0f + power_of_2(x * (LINEAR + CUBIC * x * x)));
}

// x += fc2(gelu(fc1(operand))), 128 hidden values at a time, which never leave the registers.
INLINE void add_mlp(float (&x)[2][64], const Operand& operand, const Biases& biases, Ring& ring) {
#pragma unroll 1
    for (int first = 0; first < INNER; first += 128) {
        float hidden[64] = {};
        add_bias(hidden, biases.fc1 + first);
        multiply(hidden, operand, ring);
#pragma unroll
        for (int k = 0; k < 2; ++k) {
            Split a[4];
#pragma unroll
            for (int e = 32 * k; e < 32 * k + 32; ++e) hidden[e] = gelu(hidden[e]);
            for (int i = 0; i < 4; ++i) a[i] = split(hidden + 32 * k + 8 * i);
#pragma unroll
            for (int half = 0; half < 2; ++half)
                multiply_slab(x[half], ring, [&](int i) { return a[i].high; },
                              [&](int i) { return a[i].low; });
        }
    }
    for (int half = 0; half < 2; ++half) add_bias(x[half], biases.fc2 + 128 * half);
}

INLINE bool needs_everything(const DenseArguments& args, int step) {
    if (!args.last) return true;
    const int last = args.last[step * TOKENS / args.length], first = step * TOKENS % args.length;
    return first <= last && last - 2 < first + TOKENS;  // the short filter looks back by 2
}

INLINE void prefetch_quarter(const DenseArguments& args, int step, int quarter) {
    if (step >= args.steps) return;
    const size_t b = step * TOKENS / args.length, t = step * TOKENS % args.length;
    prefetch(args.y + (b * WIDTH + threadIdx.x) * args.length + t + 32 * quarter);
    if (!args.tokens)
        prefetch(args.x_in + (size_t(step) * TOKENS + 32 * quarter) * WIDTH + 32 * threadIdx.x);
}

// A thread's two rows are neighbouring tokens, so it moves pairs whichever axis comes last.
INLINE void dense_step(const DenseArguments& args, int step, Ring& ring) {
    Operand& operand = ring.shared.operands[warp() / 4];
    const Biases& biases = *args.biases;
    const int token = step * TOKENS + 16 * warp() + lane() / 4 * 2, length = args.length;
    const size_t b = token / length, t = token % length;
    const bool everything = needs_everything(args, step);

    float x[2][64];
    const float* y = args.y + b * WIDTH * length + t;
#pragma unroll
    for (int e = 0; e < 128; ++e) {
        if (row_of(e)) continue;
        const float2 pair = __ldcs((const float2*)(y + column_of(e) * length));
        x[e / 64][e % 64] = pair.x, x[e / 64][e % 64 + 2] = pair.y;
    }
    set_operand(operand, [&](int half, int e) { return x[half][e]; });

    const float* rows[2];
    for (int r = 0; r < 2; ++r)
        rows[r] = args.x_in + size_t(args.tokens ? args.tokens[token + r] : token + r) * WIDTH;
#pragma unroll
    for (int e = 0; e < 128; e += 2) {
        const float2 pair = *(const float2*)(rows[row_of(e)] + column_of(e));
        x[e / 64][e % 64] = pair.x, x[e / 64][e % 64 + 1] = pair.y;
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        multiply(x[half], operand, ring);
        add_bias(x[half], biases.out_proj + 128 * half);
    }
    set_normalised(operand, x);
    add_mlp(x, operand, biases, ring);
    if (everything) {
#pragma unroll
        for (int e = 0; e < 128; e += 2)
            __stcs((float2*)(args.x_out + size_t(token + row_of(e)) * WIDTH + column_of(e)),
                   float2{x[e / 64][e % 64], x[e / 64][e % 64 + 1]});
    }

    set_normalised(operand, x);
#pragma unroll 1
    for (int first = everything ? 0 : WIDTH; first < 3 * WIDTH; first += 128) {
        if (first >= WIDTH) prefetch_quarter(args, step + gridDim.x, (first - WIDTH) / 128);
        float projected[64] = {};
        add_bias(projected, biases.in_proj + first);
        multiply(projected, operand, ring);
        float* z = args.z + (b * 3 * WIDTH + first) * length + t;
#pragma unroll
        for (int e = 0; e < 64; ++e)
            if (!row_of(e))
                __stcs((float2*)(z + column_of(e) * length),
                       float2{projected[e], projected[e + 2]});
    }
}

__global__ void __launch_bounds__(DENSE_THREADS, 1) dense_kernel(const DenseArguments args) {
    extern __shared__ __align__(1024) unsigned char memory[];
    auto& shared = *reinterpret_cast<DenseShared*>(memory);
    if (threadIdx.x < SLOTS) {
        barrier_init(shared.filled[threadIdx.x], 1);
        barrier_init(shared.emptied[threadIdx.x], 8);
        fence_async();
    }
    __syncthreads();

    Ring ring{shared};
    if (warp() < 8) {
        set_registers<240>();
        for (int step = blockIdx.x; step < args.steps; step += gridDim.x)
            dense_step(args, step, ring);
    } else {
        set_registers<24>();
        if (threadIdx.x != 256) return;
        for (int step = blockIdx.x; step < args.steps; step += gridDim.x) {
            const int skipped = needs_everything(args, step) ? 0 : X0_SLABS;
            for (int i = 0; i < SLABS; ++i, ring.advance()) {
                if (i == IN_PROJ_SLAB) i += skipped;
                if (ring.round) await(shared.emptied[ring.slot], ring.round - 1);
                arrive_expecting(shared.filled[ring.slot], sizeof(Slab));
                fetch(shared.slots[ring.slot], args.slabs[i], shared.filled[ring.slot]);
            }
        }
    }
}

// `x_in` is the embedding table in the first layer, and `last` counts only if `final`.
void dense(torch::Tensor slabs, torch::Tensor biases, torch::Tensor y, torch::Tensor x_in,
           torch::Tensor tokens, torch::Tensor last, torch::Tensor x_out, torch::Tensor z,
           bool final, int64_t processors) {
    const DenseArguments args = {
        (const Slab*)slabs.data_ptr(), (const Biases*)biases.data_ptr(), y.data_ptr<float>(),
        x_in.data_ptr<float>(), x_in.dim() == 2 ? tokens.data_ptr<int>() : nullptr,
        final ? last.data_ptr<int>() : nullptr, x_out.data_ptr<float>(), z.data_ptr<float>(),
        int(tokens.size(1)), int(tokens.numel() / TOKENS)};
    const cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
    cudaFuncSetAttribute(dense_kernel, SHARED_LIMIT, sizeof(DenseShared));
    dense_kernel<<<processors, DENSE_THREADS, sizeof(DenseShared), stream>>>(args);
    check_launch();
}
