// Across channels: out_proj, the MLP and the next layer's in_proj, for 128 tokens, within one SM.

#include "products.cuh"

constexpr int DENSE_THREADS = 384;  // two warpgroups with 64 tokens each, and one that fetches

// The slabs of a step in the order of their use. A round of the MLP has 8 of fc1 and 8 of fc2, and
// in_proj's first outputs are x0.
constexpr int X0_SLABS = 2 * WIDTH * WIDTH / (128 * 64), MLP_SLAB = X0_SLABS;
constexpr int IN_PROJ_SLAB = MLP_SLAB + 16 * INNER / 128, SLABS = IN_PROJ_SLAB + 3 * X0_SLABS;
constexpr int STEP_CYCLES = 170000;  // roughly

struct Constants {
    float fc2_bias[WIDTH];
    struct { float out_proj, fc1, fc2, in_proj; } units;  // what 1 in a layer's slabs stands for
};

struct Biases {
    Constants constants;
    Bias streamed[(WIDTH + INNER + 3 * WIDTH) / 128];  // out_proj, fc1 and in_proj
};

struct DenseShared {
    Operand operands[2];
    Slots slots;
    Constants constants;
};

// Between layers, x lies as the threads hold it: this is one of a warp's two rows of tokens.
struct Row { float4 blocks[WIDTH / 16][32]; };

struct DenseArguments {
    const Slab* slabs;
    const Biases* biases;
    const float* y;
    const Row* x_in;  // or the embeddings, where `tokens` is given
    const int* tokens;
    const int* last;  // if given, x_out is [batch, WIDTH], from this position of each row
    float* x_out;
    float* z;
    int length, steps;
};

// A thread's two rows are neighbouring tokens, so it moves pairs where time is the last axis.
INLINE int first_token() { return 16 * warp() + lane() / 4 * 2; }
INLINE int row_of(int e) { return e / 2 % 2; }
INLINE int first_column() { return 2 * (lane() % 4); }
INLINE int column_of(int e) { return e % 2 + 8 * (e / 4); }  // from the first

INLINE float at_column(const float* values, int e) {
    const float2 pair = *(const float2*)(values + first_column() + column_of(e / 2 * 2));
    return e % 2 ? pair.y : pair.x;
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

// x += out_proj(y), where x is loaded during the products.
INLINE void add_mixer(float (&x)[2][64], const DenseArguments& args, int step, DenseShared& shared,
                      Ring& ring) {
    const float* y = args.y + (size_t(step) * WIDTH + first_column()) * TOKENS + first_token();
#pragma unroll
    for (int e = 0; e < 128; ++e) {
        if (row_of(e)) continue;
        const float2 pair = __ldcs((const float2*)(y + column_of(e) * TOKENS));
        x[e / 64][e % 64] = pair.x, x[e / 64][e % 64 + 2] = pair.y;
    }
    const Row* rows[2];
    for (int r = 0; r < 2; ++r)
        rows[r] = args.x_in + (args.tokens ? args.tokens[step * TOKENS + first_token() + r]
                                           : (step * 8 + warp()) * 2 + r);
    set_operand(shared.operands, [&](int half, int e) { return x[half][e]; });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        float mixed[64];
        multiply(mixed, shared.operands, ring, [&](int k) {
#pragma unroll
            for (int n = 4 * k; n < 4 * k + 4 && k < 4; ++n) {
                const float4 four = __ldcs(&rows[n % 2]->blocks[8 * half + n / 2][lane()]);
                float* to = x[half] + n / 2 * 8 + n % 2 * 2;
                to[0] = four.x, to[1] = four.y, to[4] = four.z, to[5] = four.w;
            }
        });
#pragma unroll
        for (int e = 0; e < 64; ++e)
            x[half][e] += mixed[e] * shared.constants.units.out_proj
                          + at_column(shared.slots.bias.values, e);
    }
}

// x += fc2(gelu(fc1(operand))), 128 hidden values at a time, which never leave the registers.
INLINE void add_mlp(float (&x)[2][64], DenseShared& shared, Ring& ring) {
    const auto& units = shared.constants.units;
    const float scale = 1.0f / units.fc2;
#pragma unroll
    for (int e = 0; e < 128; ++e)
        x[e / 64][e % 64] = (x[e / 64][e % 64] + at_column(shared.constants.fc2_bias, e)) * scale;
    pin(x[0]), pin(x[1]);
#pragma unroll 1
    for (int first = 0; first < INNER; first += 128) {
        float hidden[64];
        multiply(hidden, shared.operands, ring, [](int) {});
        const float unit = units.fc1;
        Split a[8];
        const Tile* w[2];
#pragma unroll
        for (int j = 0; j < 8; ++j) {  // GELU of each block overlaps the products of the one before.
            float values[8];
            for (int e = 8 * j; e < 8 * j + 8; ++e)
                values[e % 8] = gelu(hidden[e] * unit + at_column(shared.slots.bias.values, e));
            a[j] = split(values);
            if (j % 4 == 0) w[0] = ring.take(), w[1] = ring.take();
            wgmma_begin();
            for (int half = 0; half < 2; ++half)
                wgmma_half(x[half], a[j].high, columns(w[half], j % 4), true);
            wgmma_commit();
            if (j == 4) wgmma_wait<1>(), ring.release(4), ring.release(3);
        }
        wgmma_wait<0>(), ring.release(2), ring.release(1), pin(x[0]), pin(x[1]);
#pragma unroll
        for (int quarter = 0; quarter < 4; ++quarter) {  // slabs of 64 outputs × 128 inputs
            float small[32];
            const Tile* low = ring.take();
            wgmma_begin();
#pragma unroll
            for (int j = 0; j < 8; ++j)
                wgmma_float8(small, a[j].low, columns(low + j / 4, j % 4), j > 0);
            wgmma_commit();
            wgmma_wait<0>(), ring.release(1), pin(small);
#pragma unroll
            for (int e = 0; e < 32; ++e) x[quarter / 2][quarter % 2 * 32 + e] += small[e];
            pin(x[quarter / 2]);
        }
    }
#pragma unroll
    for (int e = 0; e < 128; ++e) x[e / 64][e % 64] *= units.fc2;
}

// After the last layer but one, x0 is needed only around each row's last position.
INLINE bool needs_x0(const DenseArguments& args, int step) {
    if (!args.last) return true;
    const int token = step * TOKENS;
    const int last = args.last[token / args.length], first = token % args.length;
    return first <= last && last - 2 < first + TOKENS;  // the short filter needs 2 more
}

INLINE void store_last(const float (&x)[2][64], const DenseArguments& args, int step) {
    const int token = step * TOKENS + first_token(), b = token / args.length;
    const int row = args.last[b] - token % args.length;
    if (row != 0 && row != 1) return;
    float* out = args.x_out + b * WIDTH + first_column();
#pragma unroll
    for (int e = 0; e < 128; ++e)
        if (row_of(e) == row) out[column_of(e)] = x[e / 64][e % 64];
}

// z = in_proj(operand). A burst of stores would stall the warps, so x and then each 128 channels
// of z are stored bit by bit during the next products.
INLINE void project(const float (&x)[2][64], const DenseArguments& args, int step,
                    DenseShared& shared, Ring& ring) {
    float product[64], result[64];
    Row* rows = (Row*)args.x_out + (step * 8 + warp()) * 2;
    multiply(product, shared.operands, ring, [&](int k) {
#pragma unroll
        for (int n = 4 * k; n < 4 * k + 4; ++n) {
            const float* from = x[n / 16] + n % 16 / 2 * 8 + n % 2 * 2;
            const float4 four = {from[0], from[1], from[4], from[5]};
            if (!args.last) __stcs(&rows[n % 2].blocks[n / 2][lane()], four);
        }
    });
    int first = needs_x0(args, step) ? 0 : WIDTH;
    float* z = args.z + (size_t(step) * 3 * WIDTH + first + first_column()) * TOKENS + first_token();
    const auto store_eighth = [&](int k) {
#pragma unroll
        for (int e = 8 * k; e < 8 * k + 8; ++e)
            if (!row_of(e))
                __stcs((float2*)(z + column_of(e) * TOKENS), float2{result[e], result[e + 2]});
    };
#pragma unroll 1
    for (;; z += 128 * TOKENS) {
#pragma unroll
        for (int e = 0; e < 64; ++e)
            result[e] = product[e] * shared.constants.units.in_proj
                        + at_column(shared.slots.bias.values, e);
        pin(result);
        if ((first += 128) == 3 * WIDTH) break;
        multiply(product, shared.operands, ring, store_eighth);
    }
#pragma unroll
    for (int k = 0; k < 8; ++k) store_eighth(k);
}

INLINE void dense_step(const DenseArguments& args, int step, DenseShared& shared, Ring& ring) {
    float x[2][64];
    add_mixer(x, args, step, shared, ring);
    set_normalised(shared.operands, x);
    add_mlp(x, shared, ring);
    if (args.last) store_last(x, args, step);
    set_normalised(shared.operands, x);
    project(x, args, step, shared, ring);
}

// A warp's part. During the MLP's last two rounds, it also asks L2 for the next step's y.
INLINE void fetch_weights(const DenseArguments& args, int step, Ring& ring) {
    const int skipped = needs_x0(args, step) ? 0 : X0_SLABS, next = step + gridDim.x;
    const Bias* bias = args.biases->streamed;
    for (int i = 0; i < SLABS; ++i, ring.advance()) {
        if (i == IN_PROJ_SLAB) i += skipped, bias += skipped / 8;
        const bool with_bias = i >= MLP_SLAB && i < IN_PROJ_SLAB ? i % 16 == 7 : i % 8 == 7;
        if (lane() == 0) {
            if (ring.round) await(ring.slots.emptied[ring.slot], ring.round - 1);
            uint64_t& filled = ring.slots.filled[ring.slot];
            arrive_expecting(filled, sizeof(Slab) + with_bias * sizeof(Bias));
            fetch(ring.slots.slabs[ring.slot], args.slabs[i], filled);
            if (with_bias) fetch(ring.slots.bias, *bias, filled);
        }
        __syncwarp();
        bias += with_bias;
        if (const unsigned part = i - (IN_PROJ_SLAB - 32); part < 32 && next < args.steps)
            prefetch(args.y + size_t(next) * WIDTH * TOKENS + (32 * part + lane()) * 32);
    }
}

// Blocks with one step fewer than the others start late, so that not all SMs store at once.
INLINE void stagger(int steps) {
    const int longer = steps % gridDim.x, place = int(blockIdx.x) - longer;
    if (longer == 0 || place < 0 || blockIdx.x >= steps) return;
    const unsigned delay = STEP_CYCLES / 4 + STEP_CYCLES / 2 * place / (gridDim.x - longer);
    for (const unsigned start = clock(); unsigned(clock()) - start < delay;) __nanosleep(200);
}

__global__ void __launch_bounds__(DENSE_THREADS, 1)
dense_kernel(const DenseArguments args) {
    extern __shared__ __align__(1024) unsigned char memory[];
    auto& shared = *reinterpret_cast<DenseShared*>(memory);
    if (threadIdx.x < SLOTS) {
        barrier_init(shared.slots.filled[threadIdx.x], 1);
        barrier_init(shared.slots.emptied[threadIdx.x], 8);
        fence_async();
    }
    if (threadIdx.x < sizeof(Constants) / sizeof(float))
        ((float*)&shared.constants)[threadIdx.x] = ((const float*)args.biases)[threadIdx.x];
    __syncthreads();

    Ring ring{shared.slots};
    if (warp() < 8) {
        set_registers<240>();
        for (int step = blockIdx.x; step < args.steps; step += gridDim.x)
            dense_step(args, step, shared, ring);
    } else {
        set_registers<24>();
        if (warp() > 8) return;
        stagger(args.steps);
        for (int step = blockIdx.x; step < args.steps; step += gridDim.x)
            fetch_weights(args, step, ring);
    }
}

// `x_in` is the embedding table in the first layer, and `last` counts only if `final`.
void dense(torch::Tensor slabs, torch::Tensor biases, torch::Tensor y, torch::Tensor x_in,
           torch::Tensor tokens, torch::Tensor last, torch::Tensor x_out, torch::Tensor z,
           bool final, int64_t processors) {
    const DenseArguments args = {
        (const Slab*)slabs.data_ptr(), (const Biases*)biases.data_ptr(), y.data_ptr<float>(),
        (const Row*)x_in.data_ptr(), x_in.dim() == 2 ? tokens.data_ptr<int>() : nullptr,
        final ? last.data_ptr<int>() : nullptr, x_out.data_ptr<float>(), z.data_ptr<float>(),
        int(tokens.size(1)), int(tokens.numel() / TOKENS)};
    const cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
    cudaFuncSetAttribute(dense_kernel, SHARED_LIMIT, sizeof(DenseShared));
    dense_kernel<<<processors, DENSE_THREADS, sizeof(DenseShared), stream>>>(args);
    check_launch();
}
