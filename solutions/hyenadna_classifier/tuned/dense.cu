// Across channels: out_proj, the MLP and the next layer's in_proj, for 128 tokens, within one SM.

#include "products.cuh"

constexpr int TOKENS = 128;
constexpr int DENSE_THREADS = 384;  // two warpgroups with 64 tokens each, and one that fetches

// The slabs of a step in the order of their use. in_proj's first outputs are x0.
constexpr int IN_PROJ_SLAB = 2 * (WIDTH + 2 * INNER) * WIDTH / (128 * 64);
constexpr int X0_SLABS = 2 * WIDTH * WIDTH / (128 * 64), SLABS = IN_PROJ_SLAB + 3 * X0_SLABS;

struct Biases {
    float out_proj[WIDTH], fc1[INNER], fc2[WIDTH], in_proj[3 * WIDTH];
    struct { float out_proj, fc1, fc2, in_proj; } units;  // what 1 in a layer's slabs stands for
};

struct DenseShared {
    Operand operands[2];
    Slots slots;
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

INLINE int row_of(int e) { return e / 2 % 2; }  // which of this thread's two
INLINE int column_of(int e) { return 2 * (lane() % 4) + e % 2 + 8 * (e / 4); }

INLINE void add_bias(float (&d)[64], float unit, const float* bias) {
#pragma unroll
    for (int e = 0; e < 64; e += 4) {
        const float2 pair = __ldg((const float2*)(bias + column_of(e)));
        for (int i = 0; i < 4; ++i) d[e + i] = d[e + i] * unit + (i % 2 ? pair.y : pair.x);
    }
}

// Makes `value(half, e)` the warpgroup's operand.
template <typename Value>
INLINE void set_operand(Operand* operands, Value value) {
    Operand& operand = operands[warp() / 4];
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
INLINE void set_normalised(Operand* operands, const float (&x)[2][64]) {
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
    set_operand(operands, [&](int half, int e) {
        return x[half][e] * scale[row_of(e)] - mean[row_of(e)];
    });
}

// (1 + tanh z) / 2 is 1 / (1 + e^-2z).
INLINE float gelu(float x) {
    constexpr float LINEAR = -2.302208198144325f, CUBIC = 0.044715f * LINEAR;  // −√(8/π) log₂ e
    return x * reciprocal(1.0f + power_of_2(x * (LINEAR + CUBIC * x * x)));
}

// x += fc2(gelu(fc1(operand))), 128 hidden values at a time, which never leave the registers.
INLINE void add_mlp(float (&x)[2][64], const Operand* operands, const Biases& biases, Ring& ring) {
    const float scale = 1.0f / biases.units.fc2;
#pragma unroll
    for (int e = 0; e < 128; ++e) x[e / 64][e % 64] *= scale;
#pragma unroll 1
    for (int first = 0; first < INNER; first += 128) {
        float hidden[64];
        multiply(hidden, operands, ring);
        add_bias(hidden, biases.units.fc1, biases.fc1 + first);
        Split a[2][4];
#pragma unroll
        for (int k = 0; k < 2; ++k) {  // GELU of the second half overlaps the first product.
#pragma unroll
            for (int e = 32 * k; e < 32 * k + 32; ++e) hidden[e] = gelu(hidden[e]);
            for (int i = 0; i < 4; ++i) a[k][i] = split(hidden + 32 * k + 8 * i);
            if (k) finish_products(ring);
            pin(x[0]), pin(x[1]);
            start_products<2>(ring, [&](int half, int i, const Tile* w) {
                wgmma_half(x[half], a[k][i].high, columns(w, i), true);
            });
        }
        finish_products(ring), pin(x[0]), pin(x[1]);
#pragma unroll
        for (int quarter = 0; quarter < 4; ++quarter) {  // slabs of 64 outputs × 128 inputs
            float small[32];
            start_products<1>(ring, [&](int, int i, const Tile* w) {
                for (int k = 0; k < 2; ++k)
                    wgmma_float8(small, a[k][i].low, columns(w + k, i), k + i > 0);
            });
            finish_products(ring), pin(small);
#pragma unroll
            for (int e = 0; e < 32; ++e) x[quarter / 2][quarter % 2 * 32 + e] += small[e];
            pin(x[quarter / 2]);
        }
    }
    for (int half = 0; half < 2; ++half)
        add_bias(x[half], biases.units.fc2, biases.fc2 + 128 * half);
}

// The same for all blocks of a cluster, since they use the same slabs.
INLINE bool needs_everything(const DenseArguments& args, int step) {
    if (!args.last) return true;
    const int token = step / CLUSTER * CLUSTER * TOKENS;
    const int last = args.last[token / args.length], first = token % args.length;
    return first <= last && last - 2 < first + CLUSTER * TOKENS;  // the short filter needs 2 more
}

INLINE void prefetch_quarter(const DenseArguments& args, int step, int quarter) {
    if (step >= args.steps) return;
    const size_t b = step * TOKENS / args.length, t = step * TOKENS % args.length;
    prefetch(args.y + (b * WIDTH + threadIdx.x) * args.length + t + 32 * quarter);
    if (!args.tokens)
        prefetch(args.x_in + (size_t(step) * TOKENS + 32 * quarter) * WIDTH + 32 * threadIdx.x);
}

// A thread's two rows are neighbouring tokens, so it moves pairs whichever axis comes last.
INLINE void dense_step(const DenseArguments& args, int step, Operand* operands, Ring& ring) {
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
    set_operand(operands, [&](int half, int e) { return x[half][e]; });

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
        float mixed[64];
        multiply(mixed, operands, ring);
        add_bias(mixed, biases.units.out_proj, biases.out_proj + 128 * half);
#pragma unroll
        for (int e = 0; e < 64; ++e) x[half][e] += mixed[e];
    }
    set_normalised(operands, x);
    add_mlp(x, operands, biases, ring);
    if (everything) {
#pragma unroll
        for (int e = 0; e < 128; e += 2)
            __stcs((float2*)(args.x_out + size_t(token + row_of(e)) * WIDTH + column_of(e)),
                   float2{x[e / 64][e % 64], x[e / 64][e % 64 + 1]});
    }

    set_normalised(operands, x);
#pragma unroll 1
    for (int first = everything ? 0 : WIDTH; first < 3 * WIDTH; first += 128) {
        if (first >= WIDTH) prefetch_quarter(args, step + gridDim.x, (first - WIDTH) / 128);
        float projected[64];
        multiply(projected, operands, ring);
        add_bias(projected, biases.units.in_proj, biases.in_proj + first);
        float* z = args.z + (b * 3 * WIDTH + first) * length + t;
#pragma unroll
        for (int e = 0; e < 64; ++e)
            if (!row_of(e))
                __stcs((float2*)(z + column_of(e) * length),
                       float2{projected[e], projected[e + 2]});
    }
}

INLINE void fetch_weights(const DenseArguments& args, int step, Ring& ring) {
    const int skipped = needs_everything(args, step) ? 0 : X0_SLABS;
    for (int i = 0; i < SLABS; ++i, ring.advance()) {
        if (i == IN_PROJ_SLAB) i += skipped;
        if (ring.round) await(ring.slots.emptied[ring.slot], ring.round - 1);
        uint64_t& filled = ring.slots.filled[ring.slot];
        arrive_expecting(filled, sizeof(Slab));
        fetch_together<CLUSTER>(ring.slots.slabs[ring.slot], args.slabs[i], filled);
    }
}

__global__ void __cluster_dims__(CLUSTER) __launch_bounds__(DENSE_THREADS, 1)
dense_kernel(const DenseArguments args) {
    extern __shared__ __align__(1024) unsigned char memory[];
    auto& shared = *reinterpret_cast<DenseShared*>(memory);
    if (threadIdx.x < SLOTS) {
        barrier_init(shared.slots.filled[threadIdx.x], 1);
        barrier_init(shared.slots.emptied[threadIdx.x], 8 * CLUSTER);
        fence_async();
    }
    sync_cluster();

    Ring ring{shared.slots};
    if (warp() < 8) {
        set_registers<240>();
        for (int step = blockIdx.x; step < args.steps; step += gridDim.x)
            dense_step(args, step, shared.operands, ring);
    } else {
        set_registers<24>();
        if (threadIdx.x == 256)
            for (int step = blockIdx.x; step < args.steps; step += gridDim.x)
                fetch_weights(args, step, ring);
        __syncwarp();
    }
    sync_cluster();  // until then, the other block arrives at this one's barriers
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
    const int blocks = processors / CLUSTER * CLUSTER;
    dense_kernel<<<blocks, DENSE_THREADS, sizeof(DenseShared), stream>>>(args);
    check_launch();
}
