"""hyenadna_classifier for Hopper: two kernels a layer, one along time and one across channels.

    convolve   short filter, gate, FFT convolution and gate, for one channel, in shared memory
    dense      out_proj, the MLP and the next layer's in_proj, for 128 tokens, within one SM

Each matrix product is three bfloat16 products, of the high and low halves of its float32 operands.
Layer 0's in_proj is a table of 16 rows, the last layer is finished only at the position that the
head reads, and the filters are made once, because they depend on the weights alone.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.cpp_extension import load_inline

LAYERS, WIDTH, INNER, ORDER, POSITIONS, PAD = 4, 256, 1024, 64, 32770, 4
TOKENS = 128  # in each step of the dense kernel
FFT_SIZE = 16384  # rows of more than half this go to cuFFT

CUDA_SOURCE = r"""
#include <c10/cuda/CUDAStream.h>
#include <cuda_runtime.h>
#include <torch/extension.h>

#include <cstdint>

constexpr int WIDTH = 256, INNER = 1024, VOCABULARY = 16;
constexpr float NORM_EPS = 1e-5f;

// 64 × 64 bfloat16 values, in the swizzled order of the tensor cores.
struct alignas(1024) Tile { uint4 pieces[64][8]; };

// 16 × 16 bfloat16 values, spread over a warp. As floats they are 8 to a thread, and float e is
// at row lane / 4 + 8 (e / 2 % 2) and column 2 (lane % 4) + e % 2 + 8 (e / 4).
struct Block { uint32_t pairs[4]; };

// ---- Hopper's instructions ----

#define INLINE __device__ __forceinline__
#define ACC4(d, i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define ACC16(d, i) ACC4(d, i), ACC4(d, i + 4), ACC4(d, i + 8), ACC4(d, i + 12)
#define ACC64(d) ACC16(d, 0), ACC16(d, 16), ACC16(d, 32), ACC16(d, 48)
#define PAIRS(b) "r"(b.pairs[0]), "r"(b.pairs[1]), "r"(b.pairs[2]), "r"(b.pairs[3])
#define WGMMA "wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {%0,%1,%2,%3,%4,%5,%6,%7," \
    "%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,"   \
    "%30,%31,%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51," \
    "%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63}, "

INLINE uint32_t address(const void* shared) { return __cvta_generic_to_shared(shared); }

INLINE void barrier_init(uint64_t& barrier, int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address(&barrier)), "r"(arrivals));
}
INLINE void arrive(uint64_t& barrier) {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address(&barrier)) : "memory");
}
INLINE void arrive_expecting(uint64_t& barrier, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
                 ::"r"(address(&barrier)), "r"(bytes) : "memory");
}
INLINE void await(uint64_t& barrier, int round) {
    asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1;"
                 "@!p bra again; }" ::"r"(address(&barrier)), "r"(round & 1) : "memory");
}
INLINE void sync_warpgroup(int id) {
    asm volatile("bar.sync %0, 128;" ::"r"(id) : "memory");
}
// Orders this thread's shared memory accesses before the copy engine's and the tensor cores'.
INLINE void fence_async() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}
template <int COUNT>
INLINE void set_registers() {
    if constexpr (COUNT > 128)
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
    else
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <typename T>
INLINE void fetch(T& to, const T& from, uint64_t& barrier) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1],"
                 "%2, [%3];" ::"r"(address(&to)), "l"(&from), "n"(sizeof(T)),
                 "r"(address(&barrier)) : "memory");
}
INLINE void prefetch(const float* line) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(line));
}
INLINE float power_of_2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
INLINE float reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
INLINE Block to_bfloat16(const float* x) {
    Block b;
    for (int i = 0; i < 4; ++i)
        asm volatile("cvt.rn.bf16x2.f32 %0, %2, %1;"
                     : "=r"(b.pairs[i]) : "f"(x[2 * i]), "f"(x[2 * i + 1]));
    return b;
}
INLINE void store(uint4* row, Block b) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%4], {%0,%1,%2,%3};"
                 ::PAIRS(b), "r"(address(row)) : "memory");
}
// A warpgroup starts d += a bᵀ, for a of 64 × 16 and b of 128 × 16.
INLINE void wgmma(float (&d)[64], uint64_t a, uint64_t b) {
    asm volatile(WGMMA "%64, %65, 1, 1, 1, 0, 0;" : ACC64(d) : "l"(a), "l"(b));
}
INLINE void wgmma(float (&d)[64], Block a, uint64_t b) {
    asm volatile(WGMMA "{%64,%65,%66,%67}, %68, 1, 1, 1, 0;" : ACC64(d) : PAIRS(a), "l"(b));
}
// Keeps the compiler from moving uses of `d` across the start or the end of a product.
INLINE void pin(float (&d)[64]) {
    asm volatile("" : ACC64(d)::"memory");
}
INLINE void wgmma_begin() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
INLINE void wgmma_commit() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
template <int PENDING>
INLINE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// ---- Across channels ----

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

INLINE int lane() { return threadIdx.x % 32; }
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

// ---- Along time ----

constexpr int FFT_SIZE = 32 * 32 * 16, FFT_THREADS = FFT_SIZE / 32;
constexpr int FFT_BYTES = FFT_SIZE / 16 * 17 * sizeof(float2);

// in_proj's result: [batch, 3 WIDTH, length], or with TABLE [3 WIDTH, VOCABULARY] and the tokens.
struct Projection {
    const float *z, *taps, *bias;
    const int* tokens;
    int batch, length;

    INLINE const float* row(int b, int channel) const {
        return z + (size_t(b) * 3 * WIDTH + channel) * length;
    }

    // The short filter at t to t + 3.
    template <bool TABLE>
    INLINE void filter(float (&out)[4], int b, int channel, int t) const {
        float4 now;
        float2 before = {};
        if constexpr (TABLE) {
            const float* table = z + channel * VOCABULARY;
            const int* at = tokens + b * length + t;
            const int4 ids = __ldg((const int4*)at);
            now = {table[ids.x], table[ids.y], table[ids.z], table[ids.w]};
            if (t) before = {table[at[-2]], table[at[-1]]};
        } else {
            now = __ldg((const float4*)(row(b, channel) + t));
            if (t) before = __ldg((const float2*)(row(b, channel) + t - 2));
        }
        const float in[6] = {before.x, before.y, now.x, now.y, now.z, now.w};
        for (int i = 0; i < 4; ++i) {
            out[i] = __ldg(bias + channel);
            for (int k = 0; k < 3; ++k) out[i] += __ldg(taps + 3 * channel + k) * in[i + k];
        }
    }

    template <bool TABLE>
    INLINE void gate(float (&u)[4], int b, int channel, int t) const {
        float x1[4];
        filter<TABLE>(x1, b, WIDTH + channel, t);
        filter<TABLE>(u, b, 2 * WIDTH + channel, t);
        for (int i = 0; i < 4; ++i) u[i] *= x1[i];
    }
};

INLINE float2 times(float2 a, float2 b) { return {a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x}; }

// cos(2π k / 32), for k from −8 to 16.
INLINE float cosine(int k) {
    constexpr float QUARTER[] = {1.0f,         0.980785280f, 0.923879533f,
                                 0.831469612f, 0.707106781f, 0.555570233f,
                                 0.382683432f, 0.195090322f, 0.0f};
    return k > 8 ? -QUARTER[16 - k] : QUARTER[k < 0 ? -k : k];
}

// A Fourier transform in one thread's registers. SIGN is −1 forwards and 1 backwards.
template <int SIGN, int N>
INLINE void fft(float2 (&x)[N]) {
    if constexpr (N > 1) {
        float2 even[N / 2], odd[N / 2];
#pragma unroll
        for (int k = 0; k < N / 2; ++k) even[k] = x[2 * k], odd[k] = x[2 * k + 1];
        fft<SIGN>(even), fft<SIGN>(odd);
#pragma unroll
        for (int k = 0; k < N / 2; ++k) {
            const float2 e = even[k], o = k ? float2{-SIGN * odd[k].y, SIGN * odd[k].x} : odd[k];
            if (k == 0 || 4 * k == N) {
                x[k] = {e.x + o.x, e.y + o.y}, x[k + N / 2] = {e.x - o.x, e.y - o.y};
            } else {
                const float c = cosine(32 / N * k), s = cosine(32 / N * k - 8);
                x[k] = {e.x + c * odd[k].x + s * o.x, e.y + c * odd[k].y + s * o.y};
                x[k + N / 2] = {2.0f * e.x - x[k].x, 2.0f * e.y - x[k].y};
            }
        }
    }
}

// One factor of 32 of a transform of SIZE, on values that lie SIZE / 32 apart, from `first` on.
// Only the first INPUTS are read, the rest being zero, and only the first OUTPUTS are written.
template <int SIGN, int SIZE, int INPUTS = 32, int OUTPUTS = 32>
INLINE void fft_pass(float2* first) {
    constexpr int STRIDE = SIZE / 32 / 16 * 17;
    float2 x[32] = {}, root;
    sincospif(SIGN * 2.0f / SIZE * (threadIdx.x % (SIZE / 32)), &root.y, &root.x);
#pragma unroll
    for (int k = 0; k < INPUTS; ++k) x[k] = first[k * STRIDE];
    if (SIGN < 0) fft<SIGN>(x);
    float2 twiddle = root;
#pragma unroll
    for (int k = 1; k < 32; ++k, twiddle = times(twiddle, root)) x[k] = times(x[k], twiddle);
    if (SIGN > 0) fft<SIGN>(x);
#pragma unroll
    for (int k = 0; k < OUTPUTS; ++k) first[k * STRIDE] = x[k];
}

// y = x0 · (h ∗ u) for one channel of two rows. The filter is real, so one row can be the real part
// of a complex signal and the other its imaginary part. The frequencies stay in the order in which
// the passes leave them, and `spectrum` has that order.
template <bool TABLE>
__global__ void __launch_bounds__(FFT_THREADS, 1)
convolve_kernel(const Projection in, const float2* __restrict__ spectrum, float* __restrict__ y,
                int processors) {
    extern __shared__ __align__(1024) unsigned char memory[];
    const auto signal = [&](int i) { return (float2*)memory + i + i / 16; };  // spread over banks
    const int pairs = (in.batch + 1) / 2, channel = blockIdx.x / pairs, thread = threadIdx.x;
    const int even = blockIdx.x % pairs * 2, rows[2] = {even, min(even + 1, in.batch - 1)};

#pragma unroll
    for (int n = 0; n < 4; ++n) {
        const int t = 4 * (n * FFT_THREADS + thread);
        float u[2][4];
        for (int r = 0; r < 2; ++r) in.gate<TABLE>(u[r], rows[r], channel, min(t, in.length - 4));
        // What lies past the end cannot reach an earlier position, so any finite value will do.
        for (int i = 0; i < 4; ++i) signal(t)[i] = {u[0][i], u[1][i]};
    }
    __syncthreads();

    // An SM holds one block, so it asks now for its x0, and for the next block's x1 and v.
    if (const int t = 32 * (thread / 2); !TABLE && t < in.length) {
        prefetch(in.row(thread % 2 ? rows[1] : rows[0], channel) + t);
        if (const int next = blockIdx.x + processors; next < gridDim.x) {
            const int b = min(next % pairs * 2 + thread % 2, in.batch - 1);
            for (int part = 1; part < 3; ++part)
                prefetch(in.row(b, part * WIDTH + next / pairs) + t);
        }
    }

    fft_pass<-1, FFT_SIZE, 16>(signal(thread));
    __syncthreads();
    // From here each half warp has a transform of 512 to itself.
    float2* own = signal(thread / 16 * 512);
    fft_pass<-1, 512>(own + thread % 16);
    __syncwarp();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        float2 x[16], *first = own + (16 * half + thread % 16) * 17;
        const float2* h = spectrum + channel * FFT_SIZE + 16 * half * FFT_THREADS + thread;
        for (int k = 0; k < 16; ++k) x[k] = first[k];
        fft<-1>(x);
        for (int k = 0; k < 16; ++k) x[k] = times(x[k], h[k * FFT_THREADS]);
        fft<1>(x);
        for (int k = 0; k < 16; ++k) first[k] = x[k];
    }
    __syncwarp();
    fft_pass<1, 512>(own + thread % 16);
    __syncthreads();
    fft_pass<1, FFT_SIZE, 32, 16>(signal(thread));

    float x0[4][2][4];
#pragma unroll
    for (int n = 0; n < 4; ++n) {
        const int t = min(4 * (n * FFT_THREADS + thread), in.length - 4);
        for (int r = 0; r < 2; ++r) in.filter<TABLE>(x0[n][r], rows[r], channel, t);
    }
    __syncthreads();
#pragma unroll
    for (int n = 0; n < 4; ++n) {
        const int t = 4 * (n * FFT_THREADS + thread);
        float (&out)[2][4] = x0[n];
        for (int i = 0; i < 4; ++i) out[0][i] *= signal(t)[i].x, out[1][i] *= signal(t)[i].y;
        for (int r = 0; r < 2; ++r)
            if (t < in.length && even + r < in.batch)
                __stcs((float4*)(y + (size_t(rows[r]) * WIDTH + channel) * in.length + t),
                       float4{out[r][0], out[r][1], out[r][2], out[r][3]});
    }
}

// The same at one position of each row, where the convolution is a dot product: a warp for each.
__global__ void convolve_last_kernel(const Projection in, const float* __restrict__ h,
                                     const int* __restrict__ last, float* __restrict__ y) {
    const int b = blockIdx.x, channel = blockIdx.y * 4 + threadIdx.x / 32, position = last[b];
    float sum = 0.0f, values[4];
#pragma unroll 4
    for (int t = 4 * lane(); t <= position; t += 128) {
        in.gate<false>(values, b, channel, t);
        for (int i = 0; i < 4; ++i)
            if (t + i <= position) sum += h[channel * in.length + position - t - i] * values[i];
    }
    for (int distance = 16; distance > 0; distance /= 2) sum += __shfl_xor_sync(~0u, sum, distance);
    in.filter<false>(values, b, channel, position / 4 * 4);
    for (int i = 0; i < 4; ++i)
        if (lane() == 0 && i == position % 4) y[b * WIDTH + channel] = values[i] * sum;
}

// ---- Host ----

constexpr auto SHARED_LIMIT = cudaFuncAttributeMaxDynamicSharedMemorySize;

void check_launch() {
    const cudaError_t error = cudaGetLastError();
    TORCH_CHECK(error == cudaSuccess, cudaGetErrorString(error));
}

Projection projection(const torch::Tensor& z, const torch::Tensor& taps, const torch::Tensor& bias,
                      const torch::Tensor& tokens) {
    return {z.data_ptr<float>(),    taps.data_ptr<float>(), bias.data_ptr<float>(),
            tokens.data_ptr<int>(), int(tokens.size(0)),    int(tokens.size(1))};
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

void convolve(torch::Tensor z, torch::Tensor taps, torch::Tensor bias, torch::Tensor tokens,
              torch::Tensor spectrum, torch::Tensor y, int64_t processors) {
    const Projection in = projection(z, taps, bias, tokens);
    const int blocks = (in.batch + 1) / 2 * WIDTH;
    const float2* h = (const float2*)spectrum.data_ptr();
    float* out = y.data_ptr<float>();
    const cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
    if (z.dim() == 2) {
        cudaFuncSetAttribute(convolve_kernel<true>, SHARED_LIMIT, FFT_BYTES);
        convolve_kernel<true><<<blocks, FFT_THREADS, FFT_BYTES, stream>>>(in, h, out, processors);
    } else {
        cudaFuncSetAttribute(convolve_kernel<false>, SHARED_LIMIT, FFT_BYTES);
        convolve_kernel<false><<<blocks, FFT_THREADS, FFT_BYTES, stream>>>(in, h, out, processors);
    }
    check_launch();
}

void convolve_last(torch::Tensor z, torch::Tensor taps, torch::Tensor bias, torch::Tensor tokens,
                   torch::Tensor h, torch::Tensor last, torch::Tensor y) {
    const Projection in = projection(z, taps, bias, tokens);
    const cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
    convolve_last_kernel<<<dim3(in.batch, WIDTH / 4), 128, 0, stream>>>(
        in, h.data_ptr<float>(), last.data_ptr<int>(), y.data_ptr<float>());
    check_launch();
}
"""

CPP_SOURCE = r"""
void dense(torch::Tensor slabs, torch::Tensor biases, torch::Tensor y, torch::Tensor x_in,
           torch::Tensor tokens, torch::Tensor last, torch::Tensor x_out, torch::Tensor z,
           bool final, int64_t processors);
void convolve(torch::Tensor z, torch::Tensor taps, torch::Tensor bias, torch::Tensor tokens,
              torch::Tensor spectrum, torch::Tensor y, int64_t processors);
void convolve_last(torch::Tensor z, torch::Tensor taps, torch::Tensor bias, torch::Tensor tokens,
                   torch::Tensor h, torch::Tensor last, torch::Tensor y);
"""

kernels = load_inline(
    name="hyenadna_classifier_tuned",
    cpp_sources=CPP_SOURCE,
    cuda_sources=CUDA_SOURCE,
    functions=["dense", "convolve", "convolve_last"],
    extra_cuda_cflags=["-O3", "-gencode=arch=compute_90a,code=sm_90a"],
)


def group(**members: nn.Module | Tensor) -> nn.Module:
    """A module that only holds its members, to give the weights the reference's names."""
    module = nn.Module()
    for name, member in members.items():
        setattr(module, name, member)
    return module


def layer_weights() -> nn.Module:
    sine = group(freq=nn.Parameter(torch.ones(1, ORDER)))
    filter_fn = group(
        bias=nn.Parameter(torch.zeros(WIDTH)),
        pos_emb=group(
            z=nn.Buffer(torch.zeros(1, POSITIONS, 5)), t=nn.Buffer(torch.zeros(1, POSITIONS, 1))
        ),
        implicit_filter=nn.ModuleList(
            [
                *(nn.Linear(5, ORDER), sine),
                *(nn.Linear(ORDER, ORDER), sine),
                *(nn.Linear(ORDER, ORDER), sine),
                nn.Linear(ORDER, WIDTH, bias=False),
            ]
        ),
        modulation=group(deltas=nn.Buffer(torch.zeros(1, 1, WIDTH))),
    )
    mixer = group(
        in_proj=nn.Linear(WIDTH, 3 * WIDTH),
        short_filter=nn.Conv1d(3 * WIDTH, 3 * WIDTH, 3, groups=3 * WIDTH),
        filter_fn=filter_fn,
        out_proj=nn.Linear(WIDTH, WIDTH),
    )
    mlp = group(fc1=nn.Linear(WIDTH, INNER), fc2=nn.Linear(INNER, WIDTH))
    return group(norm1=nn.LayerNorm(WIDTH), mixer=mixer, norm2=nn.LayerNorm(WIDTH), mlp=mlp)


def model_weights() -> nn.Module:
    backbone = group(
        embeddings=group(word_embeddings=nn.Embedding(16, WIDTH)),
        layers=nn.ModuleList(layer_weights() for _ in range(LAYERS)),
        ln_f=nn.LayerNorm(WIDTH),
    )
    return group(hyena=group(backbone=backbone), score=nn.Linear(WIDTH, 2, bias=False))


def long_filter(filter_fn: nn.Module, length: int) -> Tensor:
    """The taps, [length, WIDTH]. The skip term d · u is one more weight on the first tap."""
    h = filter_fn.pos_emb.z[0, :length]
    for module in filter_fn.implicit_filter:
        h = module(h) if isinstance(module, nn.Linear) else torch.sin(module.freq * h)
    decay = filter_fn.pos_emb.t[0, :length] * filter_fn.modulation.deltas[0].abs()
    h = h * (torch.exp(-decay) + 0.05)
    h[0] += filter_fn.bias
    return h


def into_slabs(weight: Tensor) -> Tensor:
    """[outputs, inputs] to [outputs / 128, inputs / 64] slabs, as the dense kernel reads them."""
    high = weight.bfloat16()
    halves = torch.stack([high, (weight - high.float()).bfloat16()])
    pieces = halves.view(2, len(weight) // 128, 128, -1, 8, 8).permute(1, 3, 0, 2, 4, 5)
    row, piece = (torch.arange(n, device=weight.device) for n in (128, 8))
    return pieces[:, :, :, row[:, None], piece ^ (row[:, None] % 8)].flatten(2)


def after_norm(linear: nn.Module, norm: nn.Module) -> tuple[Tensor, Tensor]:
    return linear.weight * norm.weight, linear.bias + linear.weight @ norm.bias


def pack_dense(layer: nn.Module, following: nn.Module) -> tuple[Tensor, Tensor]:
    """The slabs and the biases from one layer's out_proj to the next one's in_proj."""
    out_proj, fc2 = layer.mixer.out_proj, layer.mlp.fc2
    fc1, fc1_bias = after_norm(layer.mlp.fc1, layer.norm2)
    in_proj, in_bias = after_norm(following.mixer.in_proj, following.norm1)
    fc2_slabs = into_slabs(fc2.weight).transpose(0, 1).reshape(INNER // 128, 4, -1)
    mlp = torch.cat([into_slabs(fc1), fc2_slabs], dim=1)
    slabs = [into_slabs(out_proj.weight).flatten(), mlp.flatten(), into_slabs(in_proj).flatten()]
    return torch.cat(slabs), torch.cat([out_proj.bias, fc1_bias, fc2.bias, in_bias])


def scrambled_spectrum(h: Tensor) -> Tensor:
    """Frequency a + 32 (b + 16 c) + 1024 d goes to [c, d, a, b], where the FFT kernel has it."""
    spectrum = torch.fft.fft(h, FFT_SIZE, norm="forward")
    return spectrum.reshape(WIDTH, 16, 2, 16, 32).permute(0, 2, 1, 4, 3).contiguous()


def convolve_by_cufft(z: Tensor, short: nn.Module, h: Tensor) -> Tensor:
    x0, x1, v = short(F.pad(z, (2, 0))).chunk(3, dim=1)
    length = h.shape[1]
    spectrum = torch.fft.rfft(v * x1, 2 * length) * torch.fft.rfft(h, 2 * length)
    return (x0 * torch.fft.irfft(spectrum)[..., :length]).contiguous()


class Packed(NamedTuple):
    """All that depends on the weights and the length alone."""

    length: int
    processors: int
    table: Tensor  # layer 0's in_proj of each token, [3 WIDTH, 16]
    dense: list[tuple[Tensor, Tensor]]
    filters: list[Tensor]  # [WIDTH, length]
    spectra: list[Tensor]


def pack(backbone: nn.Module, length: int) -> Packed:
    layers, embeddings = backbone.layers, backbone.embeddings.word_embeddings.weight
    card = torch.cuda.get_device_properties(embeddings.device)
    if card.major != 9:
        raise RuntimeError(f"this solution needs an H100 or H200, not {card.name}")
    table = layers[0].mixer.in_proj(layers[0].norm1(embeddings)).T.contiguous()
    dense = [pack_dense(layers[i], layers[i + 1]) for i in range(LAYERS - 1)]
    taps = [long_filter(layer.mixer.filter_fn, length).T for layer in layers]
    filters = [F.pad(h, (0, length - h.shape[1])).contiguous() for h in taps]
    spectra = [scrambled_spectrum(h) for h in filters[:-1]]
    return Packed(length, card.multi_processor_count, table, dense, filters, spectra)


class ModelNew(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = model_weights()
        self.packed: Packed | None = None

    @torch.no_grad()
    def forward(self, input_ids: Tensor) -> Tensor:
        backbone = self.model.hyena.backbone
        last = (((input_ids == PAD).int().argmax(dim=1) - 1) % input_ids.shape[1]).int()
        # Every layer is causal, so tokens added at the end change nothing.
        tokens = F.pad(input_ids.int(), (0, -input_ids.shape[1] % TOKENS)).contiguous()
        batch, length = tokens.shape
        if self.packed is None or self.packed.length != length:
            self.packed = pack(backbone, length)
        _, processors, z_in, dense, filters, spectra = self.packed

        x_in = backbone.embeddings.word_embeddings.weight
        x = x_in.new_empty(batch, length, WIDTH)
        y, z = x.new_empty(batch, WIDTH, length), x.new_empty(batch, 3 * WIDTH, length)
        for i in range(LAYERS - 1):
            short = backbone.layers[i].mixer.short_filter
            if 2 * length <= FFT_SIZE:
                kernels.convolve(z_in, short.weight, short.bias, tokens, spectra[i], y, processors)
            else:
                y = convolve_by_cufft(z if i else z_in.T[tokens].mT, short, filters[i])
            kernels.dense(*dense[i], y, x_in, tokens, last, x, z, i == LAYERS - 2, processors)
            x_in, z_in = x, z

        layer = backbone.layers[-1]
        short, y = layer.mixer.short_filter, x.new_empty(batch, WIDTH)
        kernels.convolve_last(z, short.weight, short.bias, tokens, filters[-1], last, y)
        x = x[torch.arange(batch, device=x.device), last] + layer.mixer.out_proj(y)
        x = x + layer.mlp.fc2(F.gelu(layer.mlp.fc1(layer.norm2(x)), approximate="tanh"))
        return self.model.score(backbone.ln_f(x))
