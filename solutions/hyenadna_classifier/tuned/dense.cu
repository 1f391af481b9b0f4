// Across channels: out_proj, the MLP and the next layer's in_proj, for 128 tokens, within one SM.

#include "products.cuh"

constexpr int DENSE_THREADS = 384;  // two warpgroups with 64 tokens each, and one that fetches

// The slabs of a step in the order of their use. A round of the MLP has 8 of fc1 and 8 of fc2, and
// in_proj's first outputs are x0.
constexpr int X0_SLABS = 2 * WIDTH * WIDTH / (128 * 64), MLP_SLAB = X0_SLABS;
constexpr int IN_PROJ_SLAB = MLP_SLAB + 16 * INNER / 128, SLABS = IN_PROJ_SLAB + 3 * X0_SLABS;
constexpr int STEP_CYCLES = 140000;  // roughly

struct Constants {
    float fc2_bias[WIDTH];  // in its unit
    struct { float out_proj, fc1, fc2, in_proj; } units;  // what 1 in a layer's slabs stands for
};

struct Biases {
    Constants constants;
    Bias streamed[(WIDTH + INNER + 3 * WIDTH) / 128];  // out_proj, fc1 and in_proj
};

struct DenseShared {
    Operand operand;
    Slots slots;
    Constants constants;
};

// Between layers, x lies as the threads hold it: this is one of a warp's two rows of tokens.
struct Row { float4 blocks[WIDTH / 16][32]; };

struct DenseArguments {
    const Slab* slabs;
    const Biases* biases;
    const float4* taps;  // of the next layer's short filter
    const float* y;
    const Row* x_in;  // or the embeddings, where `windows` is given
    const int* windows;
    const int* last;  // if given, x_out is [batch, WIDTH], from this position of each row
    float* x_out;
    Projected* z;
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

// Makes `value(half, e)` this warp's part of the operand.
template <typename Value>
INLINE void set_operand(Operand& operand, Value value) {
    const int group = warp() / 4, row = 16 * (warp() % 4) + lane() % 16;
#pragma unroll
    for (int j = 0; j < WIDTH / 16; ++j) {
        float values[8];
        for (int e = 0; e < 8; ++e) values[e] = value(j / 8, j % 8 * 8 + e);
        const Split block = split(values);
        const int piece = (j % 4 * 2 + lane() / 16) ^ lane() % 8;
        store(&operand.high[j / 4].tiles[group].pieces[row][piece], block.high);
        store(&operand.low[j / 4].tiles[group].pieces[row][piece], block.low);
    }
    fence_async();
}

INLINE void sync_own_warpgroup() { sync_threads(1 + warp() / 4, 128); }
INLINE void sync_both_warpgroups() { sync_threads(3, 256); }

INLINE float row_mean(float part) {
    part += __shfl_xor_sync(~0u, part, 1);
    return (part + __shfl_xor_sync(~0u, part, 2)) / WIDTH;
}

// LayerNorm. Its weight and bias are folded into the linear layer that follows, and the mean is
// already zero, because it is taken out of the weights that write to x.
INLINE void set_normalised(Operand& operand, const float (&x)[2][64]) {
    float squares[4] = {}, scale[2];
#pragma unroll
    for (int e = 0; e < 128; ++e) squares[e % 4] += x[e / 64][e % 64] * x[e / 64][e % 64];
    for (int r = 0; r < 2; ++r)
        scale[r] = rsqrtf(row_mean(squares[2 * r] + squares[2 * r + 1]) + NORM_EPS);
    set_operand(operand, [&](int half, int e) { return x[half][e] * scale[row_of(e)]; });
}

// (1 + tanh z) / 2 is 1 / (1 + e^-2z).
INLINE float gelu(float x) {
    constexpr float LINEAR = -2.302208198144325f, CUBIC = 0.044715f * LINEAR;  // −√(8/π) log₂ e
    return x * reciprocal(1.0f + power_of_2(x * (LINEAR + CUBIC * x * x)));
}

INLINE int token_at(const int* windows, unsigned t) {
    return (windows[t / 4] >> TOKEN_BITS * (2 + t % 4)) & (VOCABULARY - 1);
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
    const int t = step * TOKENS + first_token();
    for (int r = 0; r < 2; ++r)
        rows[r] = args.x_in + (args.windows ? token_at(args.windows, t + r)
                                            : (step * 8 + warp()) * 2 + r);
    sync_both_warpgroups();  // The other one's in_proj may still be reading these tokens.
    set_operand(shared.operand, [&](int half, int e) { return x[half][e]; });
    sync_own_warpgroup();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        float mixed[64];
        multiply<false>(mixed, shared.operand, ring, [&](int k) {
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
        x[e / 64][e % 64] = x[e / 64][e % 64] * scale + at_column(shared.constants.fc2_bias, e);
    pin(x[0]), pin(x[1]);
#pragma unroll 1
    for (int first = 0; first < INNER; first += 128) {
        float hidden[64];
        multiply<false>(hidden, shared.operand, ring, [](int) {});
        const float unit = units.fc1;
        Split a[8];
        Matrix w;  // 32 inputs, of which each 16 come once for each half of the outputs
#pragma unroll
        for (int j = 0; j < 8; ++j) {  // Each block's GELU overlaps the previous one's products.
            float values[8];
            for (int e = 8 * j; e < 8 * j + 8; ++e)
                values[e % 8] = gelu(hidden[e] * unit + at_column(shared.slots.bias.values, e));
            a[j] = split(values);
            if (j % 2 == 0) w = ring.take();
            wgmma_begin();
            for (int half = 0; half < 2; ++half)
                wgmma_half(x[half], a[j].high, w.columns(j % 2 * 2 + half), true);
            wgmma_commit();
            if (j && j % 2 == 0) wgmma_wait<1>(), ring.release();
        }
        Matrix low = ring.take();
#pragma unroll
        for (int quarter = 0; quarter < 4; ++quarter) {  // slabs of 64 outputs × 128 inputs
            float small[32];
            wgmma_begin();
#pragma unroll
            for (int j = 0; j < 8; ++j)
                wgmma_float8(small, a[j].low, low.tile(j / 4).columns(j % 4), j > 0);
            wgmma_commit();
            if (quarter == 0) wgmma_wait<1>(), ring.release();  // the last slab of the loop above
            if (quarter < 3) low = ring.take();
            wgmma_wait<0>(), ring.release(), pin(small), pin(x[0]), pin(x[1]);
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

// In a transposed product, a thread has two outputs, at four neighbouring tokens of every 16.
INLINE float4 four_tokens(const float (&d)[64], int output, int k) {
    const float* from = d + 8 * k + 2 * output;
    return {from[0], from[4], from[1], from[5]};
}

// Filters and multiplies x1 and v, which are a thread's two outputs, 16 tokens at a time.
struct Gate {
    Projected& z;
    int channel;
    float4 taps[2];
    float2 last[2] = {};  // of the 16 tokens before, in the first of a channel's four threads

    INLINE float2 tail(int i) const {
        return {taps[i].x * last[i].x + taps[i].y * last[i].y, taps[i].x * last[i].y};
    }

    INLINE void store(const float (&d)[64], int k) {
        const int place = lane() % 4;
        float4 filtered[2];
        for (int i = 0; i < 2; ++i) {
            const float4 now = four_tokens(d, i, k);
            const float2 passed = {__shfl_sync(~0u, now.z, place + 3, 4),
                                   __shfl_sync(~0u, now.w, place + 3, 4)};
            filtered[i] = short_filter(taps[i], place ? passed : last[i], now);
            last[i] = passed;
        }
        __stcs((float4*)&z.u[channel][16 * k] + place, filtered[0] * filtered[1]);
        if (k == 0 && place == 0)
            z.heads[channel] = {filtered[0].x, filtered[0].y, filtered[1].x, filtered[1].y};
        if (k == 7 && place == 0) {
            const float2 x1 = tail(0), v = tail(1);
            z.tails[channel] = {x1.x, x1.y, v.x, v.y};
        }
    }
};

// z = in_proj(operand). A burst of stores would stall the warps, so x and then each 128 outputs are
// stored bit by bit during the next products.
INLINE void project(const float (&x)[2][64], const DenseArguments& args, int step,
                    DenseShared& shared, Ring& ring) {
    float product[64], result[64];
    const int output = 16 * warp() + lane() / 4;
    const auto add_bias = [&] {
#pragma unroll
        for (int e = 0; e < 64; ++e)
            result[e] = product[e] * shared.constants.units.in_proj
                        + shared.slots.bias.values[output + 8 * row_of(e)];
        pin(result);
    };
    Row* rows = (Row*)args.x_out + (step * 8 + warp()) * 2;
    multiply<true>(product, shared.operand, ring, [&](int k) {
#pragma unroll
        for (int n = 4 * k; n < 4 * k + 4; ++n) {
            const float* from = x[n / 16] + n % 16 / 2 * 8 + n % 2 * 2;
            const float4 four = {from[0], from[1], from[4], from[5]};
            if (!args.last) __stcs(&rows[n % 2].blocks[n / 2][lane()], four);
        }
    });
    Projected& z = args.z[step];
    int channel = 8 * warp() + lane() / 4;
    const float4* taps = args.taps + channel;
    float4 x1_taps = __ldg(taps + X1 * WIDTH), v_taps = __ldg(taps + V * WIDTH);
#pragma unroll 1
    for (int first = needs_x0(args, step) ? 0 : WIDTH; first < WIDTH; first += 128) {
        add_bias();
        multiply<true>(product, shared.operand, ring, [&](int k) {
            for (int i = 0; i < 2; ++i)
                __stcs((float4*)&z.x0[first + output + 8 * i][16 * k] + lane() % 4,
                       four_tokens(result, i, k));
        });
    }
#pragma unroll 1
    for (int first = 64; first < WIDTH; first += 64, channel += 64) {
        Gate gate{z, channel, {x1_taps, v_taps}};
        x1_taps = __ldg(taps + X1 * WIDTH + first), v_taps = __ldg(taps + V * WIDTH + first);
        add_bias();
        multiply<true>(product, shared.operand, ring, [&](int k) { gate.store(result, k); });
    }
    Gate gate{z, channel, {x1_taps, v_taps}};
    add_bias();
#pragma unroll
    for (int k = 0; k < 8; ++k) gate.store(result, k);
}

INLINE void dense_step(const DenseArguments& args, int step, DenseShared& shared, Ring& ring) {
    float x[2][64];
    add_mixer(x, args, step, shared, ring);
    set_normalised(shared.operand, x);
    sync_own_warpgroup();
    add_mlp(x, shared, ring);
    if (args.last) store_last(x, args, step);
    set_normalised(shared.operand, x);
    sync_both_warpgroups();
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
        barrier_init(shared.slots.emptied[threadIdx.x], 256);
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
void dense(torch::Tensor slabs, torch::Tensor biases, torch::Tensor taps, torch::Tensor y,
           torch::Tensor x_in, torch::Tensor windows, torch::Tensor last, torch::Tensor x_out,
           torch::Tensor z, bool final, int64_t processors) {
    const DenseArguments args = {
        (const Slab*)slabs.data_ptr(), (const Biases*)biases.data_ptr(),
        (const float4*)taps.data_ptr(), y.data_ptr<float>(), (const Row*)x_in.data_ptr(),
        x_in.dim() == 2 ? windows.data_ptr<int>() : nullptr,
        final ? last.data_ptr<int>() : nullptr, x_out.data_ptr<float>(), (Projected*)z.data_ptr(),
        int(4 * windows.size(1)), int(4 * windows.numel() / TOKENS)};
    const cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
    cudaFuncSetAttribute(dense_kernel, SHARED_LIMIT, sizeof(DenseShared));
    dense_kernel<<<processors, DENSE_THREADS, sizeof(DenseShared), stream>>>(args);
    check_launch();
}
