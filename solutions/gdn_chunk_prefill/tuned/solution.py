"""gdn_chunk_prefill for Hopper, in one kernel that reads each input once.

A block takes one head of one sequence through its chunks, as a pipeline of three kinds of warp:

    movers     fetch q, k and v with the copy engine, sum the gates, and write the output
    solvers    do all that needs no state:  T = (1/beta + tril(K Kᵀ ⊙ Γ, −1))⁻¹,  P = Q Kᵀ ⊙ Γ
    scanners   keep the state S in registers:  Eᵀ = (Vᵀ − S Kᵀ e^G) Tᵀ
                                               Oᵀ = S Qᵀ e^G + Eᵀ Pᵀ
                                               S  = e^G_last S + Eᵀ e^(G_last − G) K

Written transposed like this, each product's result is the next one's left operand, which the
tensor cores take from registers. So the chain from state to state never touches memory.
"""

import torch
from torch import Tensor, nn
from torch.utils.cpp_extension import load_inline

CUDA_SOURCE = r"""
#include <c10/cuda/CUDAStream.h>
#include <cuda.h>
#include <cuda_runtime.h>
#include <torch/extension.h>

#include <cstdint>

constexpr int CHUNK = 64, DIM = 128, THREADS = 512;
constexpr float SCALE = 0.08838834764831845f;  // DIM^-1/2
constexpr float LOG2_E = 1.4426950408889634f;

// A scanner is a warpgroup with 64 of the state's 128 rows. A block has both scanners of a head,
// unless that would leave half the card idle: then it has one, fed by two solvers in turn.
template <int SCANNERS>
struct Plan {
    static constexpr int SOLVERS = 3 - SCANNERS;
    static constexpr int STAGES = SCANNERS == 2 ? 3 : 4;
    static constexpr int SCANNER_REGISTERS = SCANNERS == 2 ? 192 : 216;
    static constexpr int SOLVER_REGISTERS = SCANNERS == 2 ? 96 : 128;
    static constexpr int MOVER_REGISTERS = SCANNERS == 2 ? 32 : 40;
};

// 64 × 64 values of 16 bits, in the swizzled order of the copy engine and the tensor cores.
struct alignas(1024) Tile { uint4 pieces[64][8]; };

// 16 × 16 values of 16 bits, spread over a warp. As floats they are 8 to a thread, and float e is
// at row lane / 4 + 8 (e / 2 % 2) and column 2 (lane % 4) + e % 2 + 8 (e / 4).
struct Block { uint32_t pairs[4]; };

struct SolverScratch {
    uint4 blocks[10][32];  // the lower triangle of 4 × 4 blocks
    float log_decay[CHUNK], beta[CHUNK];
};

template <int SCANNERS>
struct Stage {
    Tile q[2], k[2], v[SCANNERS], p;  // the output replaces v
    union { Tile t; SolverScratch scratch; };
};

struct Control {
    float from_start[CHUNK], to_end[CHUNK];  // e^G and e^(G_last − G)
    uint64_t loaded, solved, scanned;        // barriers
};

template <int SCANNERS>
struct Shared {
    Stage<SCANNERS> stages[Plan<SCANNERS>::STAGES];
    Control controls[Plan<SCANNERS>::STAGES];
};

struct Arguments {
    CUtensorMap q, k, v;
    const float *g, *beta, *initial_state;
    const int* cu_seqlens;
    uint4* output;
    float* final_state;
    int heads, group;  // value heads, and how many of them share a key head
};

struct Job { int sequence, head, first_half, begin, end, chunks; };

// ---- Hopper's instructions ----

#define INLINE __device__ __forceinline__
#define ACC4(d, i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define ACC16(d, i) ACC4(d, i), ACC4(d, i + 4), ACC4(d, i + 8), ACC4(d, i + 12)
#define ACC32(d, i) ACC16(d, i), ACC16(d, i + 16)
#define PAIRS(mode, b) mode(b.pairs[0]), mode(b.pairs[1]), mode(b.pairs[2]), mode(b.pairs[3])
#define FIRST_32 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20," \
                 "%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define NEXT_32 "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50," \
                "%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"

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
    if constexpr (COUNT > 65536 / THREADS)
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
    else
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
INLINE void fetch(Tile& tile, const CUtensorMap& map, int row, int column, uint64_t& barrier) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1, {%2, %3}], [%4];" ::"r"(address(&tile)), "l"(&map), "r"(column),
                 "r"(row), "r"(address(&barrier)) : "memory");
}
INLINE void prefetch(const CUtensorMap& map, int row, int column) {
    asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];"
                 ::"l"(&map), "r"(column), "r"(row));
}
INLINE float power_of_2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
INLINE Block to_bfloat16(const float* x) {
    Block b;
    for (int i = 0; i < 4; ++i)
        asm volatile("cvt.rn.bf16x2.f32 %0, %2, %1;"
                     : "=r"(b.pairs[i]) : "f"(x[2 * i]), "f"(x[2 * i + 1]));
    return b;
}
INLINE Block to_half(const float* x) {
    Block b;
    for (int i = 0; i < 4; ++i)
        asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(b.pairs[i]) : "f"(x[2 * i]), "f"(x[2 * i + 1]));
    return b;
}
// "Flipped" transposes each 8 × 8 quarter, which makes a block a right operand.
INLINE Block flipped(Block b) {
    for (int i = 0; i < 4; ++i)
        asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(b.pairs[i]));
    return b;
}
INLINE Block load_flipped(const uint4* row) {
    Block b;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : PAIRS("=r", b) : "r"(address(row)) : "memory");
    return b;
}
INLINE void store_flipped(uint4* row, Block b) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%4], {%0,%1,%2,%3};"
                 ::PAIRS("r", b), "r"(address(row)) : "memory");
}
INLINE void store(uint4* row, Block b) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%4], {%0,%1,%2,%3};"
                 ::PAIRS("r", b), "r"(address(row)) : "memory");
}
// d += a b, for float16 blocks in one warp. `b` is flipped.
INLINE void mma(float (&d)[8], Block a, Block b) {
    for (int n = 0; n < 2; ++n)
        asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, "
                     "{%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" : ACC4(d, 4 * n)
                     : PAIRS("r", a), "r"(b.pairs[2 * n]), "r"(b.pairs[2 * n + 1]));
}
// A warpgroup starts d = a bᵀ, or d += a bᵀ, for a and b of 64 × 16.
INLINE void wgmma(float (&d)[32], uint64_t a, uint64_t b, bool add) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %34, 0;"
                 "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" FIRST_32 "}, %32, %33,"
                 "p, 1, 1, 0, 0; }" : ACC32(d, 0) : "l"(a), "l"(b), "r"(int(add)));
}
INLINE void wgmma(float (&d)[32], Block a, uint64_t b, bool add) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %37, 0;"
                 "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" FIRST_32 "},"
                 "{%32,%33,%34,%35}, %36, p, 1, 1, 0; }"
                 : ACC32(d, 0) : PAIRS("r", a), "l"(b), "r"(int(add)));
}
// Likewise d += a b, for b of 16 × 128.
INLINE void wgmma_wide(float (&d)[64], Block a, uint64_t b) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {" FIRST_32 "," NEXT_32
                 "}, {%64,%65,%66,%67}, %68, 1, 1, 1, 1;"
                 : ACC32(d, 0), ACC32(d, 32) : PAIRS("r", a), "l"(b));
}
// Keeps the compiler from moving uses of `d` across the start or the end of a product.
template <int N>
INLINE void pin(float (&d)[N]) {
    for (int i = 0; i < N; ++i) asm volatile("" : "+f"(d[i])::"memory");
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

// ---- Where things lie ----

INLINE int lane() { return threadIdx.x % 32; }
INLINE int warp() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }  // known to be uniform
INLINE int row_of(int e) { return lane() / 4 + 8 * (e / 2 % 2); }
INLINE int column_of(int e) { return 2 * (lane() % 4) + e % 2 + 8 * (e / 4); }

INLINE uint4* piece(Tile& tile, int row, int index) { return &tile.pieces[row][index ^ row % 8]; }

// This lane's row of block (i, j) of a tile, and of block (i, j) of the tile's transpose.
INLINE uint4* block_at(Tile& tile, int i, int j) {
    return piece(tile, lane() % 16, 2 * j + lane() / 16) + 16 * 8 * i;
}
INLINE uint4* transposed_block_at(Tile& tile, int i, int j) {
    return piece(tile, lane() % 8 + lane() / 16 * 8, 2 * i + lane() / 8 % 2) + 16 * 8 * j;
}
INLINE uint4* block_at(SolverScratch& scratch, int i, int j) {
    return &scratch.blocks[i * (i + 1) / 2 + j][lane()];
}

// Descriptors of 16 columns, or of 16 rows, of tiles that stand side by side.
INLINE uint64_t describe(const Tile* tiles, int offset) {
    constexpr uint64_t SWIZZLED = 1ull << 62, EIGHT_ROWS = 1024ull / 16 << 32;
    constexpr uint32_t NEXT_TILE = sizeof(Tile) / 16 << 16;
    return SWIZZLED | EIGHT_ROWS | (NEXT_TILE + address(tiles) / 16 % 16384 + offset / 16);
}
INLINE uint64_t columns(const Tile* tiles, int i) {
    return describe(tiles, i / 4 * sizeof(Tile) + i % 4 * 32);
}
INLINE uint64_t rows(const Tile* tiles, int i) { return describe(tiles, i * 16 * 128); }

// Ends a warp's part in a stage.
INLINE void hand_over(uint64_t& barrier) {
    __syncwarp();
    if (lane() == 0) arrive(barrier);
}

// ---- Movers ----

template <int SCANNERS>
INLINE void move_keys(Shared<SCANNERS>& shared, const Arguments& args, Job job) {
    constexpr int STAGES = Plan<SCANNERS>::STAGES;
    const int column = job.head / args.group * DIM;
    for (int c = 0; c < job.chunks; ++c) {
        auto& stage = shared.stages[c % STAGES];
        Control& control = shared.controls[c % STAGES];
        const int start = job.begin + c * CHUNK;
        if (c >= STAGES) await(control.scanned, c / STAGES - 1);
        if (lane() == 0) {
            arrive_expecting(control.loaded, 4 * sizeof(Tile));
            for (int i = 0; i < 2; ++i) {
                fetch(stage.k[i], args.k, start, column + 64 * i, control.loaded);
                fetch(stage.q[i], args.q, start, column + 64 * i, control.loaded);
            }
            for (int i = 0; i < 2 && c + 1 < job.chunks; ++i) {
                prefetch(args.k, start + CHUNK, column + 64 * i);
                prefetch(args.q, start + CHUNK, column + 64 * i);
            }
        }
        __syncwarp();
    }
}

// A lane has two tokens. Past the sequence's end g and beta are zero, so that whatever was fetched
// there has no effect.
template <int SCANNERS>
INLINE void move_gates(Shared<SCANNERS>& shared, const Arguments& args, Job job) {
    constexpr int STAGES = Plan<SCANNERS>::STAGES;
    const auto read = [&](const float* x, int c) {
        const int t = job.begin + c * CHUNK + 2 * lane();
        const float* first = x + t * args.heads + job.head;
        return float2{t < job.end ? first[0] : 0.0f, t + 1 < job.end ? first[args.heads] : 0.0f};
    };
    float2 next_g = read(args.g, 0), next_beta = read(args.beta, 0);
    for (int c = 0; c < job.chunks; ++c) {
        const float2 g = next_g, beta = next_beta;
        next_g = read(args.g, c + 1), next_beta = read(args.beta, c + 1);
        float sum = (g.x + g.y) * LOG2_E;
        for (int distance = 1; distance < 32; distance *= 2) {
            const float earlier = __shfl_up_sync(~0u, sum, distance);
            if (lane() >= distance) sum += earlier;
        }
        const float log_decay[2] = {sum - g.y * LOG2_E, sum}, log_total = __shfl_sync(~0u, sum, 31);

        SolverScratch& scratch = shared.stages[c % STAGES].scratch;
        Control& control = shared.controls[c % STAGES];
        if (c >= STAGES) await(control.scanned, c / STAGES - 1);
        for (int i = 0; i < 2; ++i) {
            scratch.log_decay[2 * lane() + i] = log_decay[i];
            scratch.beta[2 * lane() + i] = i ? beta.y : beta.x;
            control.from_start[2 * lane() + i] = power_of_2(log_decay[i]);
            control.to_end[2 * lane() + i] = power_of_2(log_total - log_decay[i]);
        }
        hand_over(control.loaded);
    }
}

template <int SCANNERS>
INLINE void move_values(Shared<SCANNERS>& shared, const Arguments& args, Job job, int scanner) {
    constexpr int STAGES = Plan<SCANNERS>::STAGES;
    const int column = job.head * DIM + (job.first_half + scanner) * 64;
    const int row_pieces = args.heads * DIM / 8;
    for (int c = 0; c < job.chunks + STAGES; ++c) {
        Tile& tile = shared.stages[c % STAGES].v[scanner];
        Control& control = shared.controls[c % STAGES];
        if (c >= STAGES) {
            await(control.scanned, c / STAGES - 1);
            const int start = job.begin + (c - STAGES) * CHUNK, live = min(CHUNK, job.end - start);
            uint4* output = args.output + size_t(start) * row_pieces + column / 8 + lane() % 8;
#pragma unroll 2
            for (int row = lane() / 8; row < live; row += 4)
                output[row * row_pieces] = *piece(tile, row, lane() % 8);
            __syncwarp();
        }
        if (c < job.chunks && lane() == 0) {
            arrive_expecting(control.solved, sizeof(Tile));
            fetch(tile, args.v, job.begin + c * CHUNK, column, control.solved);
        }
    }
}

// ---- Solvers ----

// x = (1/beta − n)⁻¹ for the strictly lower part of a block n. Diagonal blocks of 2 are inverted
// by hand, and then doubled: [[P, 0], [−N, Q]]⁻¹ has Q⁻¹ N P⁻¹ in its corner.
INLINE void invert_block(float (&x)[8], const float (&n)[8], const float* beta) {
    const int row = lane() / 4, pair = lane() % 4;
#pragma unroll
    for (int e = 0; e < 8; ++e) {
        const int i = row_of(e), j = column_of(e);
        const float entry = beta[i] * (i == j ? 1.0f : n[e] * beta[j]);
        x[e] = e / 2 % 2 == e / 4 && i / 2 == j / 2 && j <= i ? entry : 0.0f;
    }
    const Block lower = flipped(to_half(n));
#pragma unroll
    for (int size = 2; size < 16; size *= 2) {
        Block corners = {};
        if (size == 8)
            corners.pairs[1] = lower.pairs[1];
        else if ((row ^ 2 * pair) / size == 1)
            corners.pairs[0] = lower.pairs[0], corners.pairs[3] = lower.pairs[3];
        const Block inverse = to_half(x), right = flipped(inverse);
        float left[8] = {};
        mma(left, inverse, corners);
        mma(x, to_half(left), right);
    }
}

// Warp w makes rows 16 w to 16 w + 15 of T and P. The inversion runs in float16, which has three
// more bits than the bfloat16 of its result; normalised keys keep every value near 1 or below.
template <int SCANNERS>
INLINE void solve(Stage<SCANNERS>& stage, int w, int barrier_id) {
    SolverScratch& scratch = stage.scratch;
    float kk[32], qk[32];
    wgmma_begin();
    for (int i = 0; i < 8; ++i) wgmma(kk, columns(stage.k, i), columns(stage.k, i), i > 0);
    for (int i = 0; i < 8; ++i) wgmma(qk, columns(stage.q, i), columns(stage.k, i), i > 0);
    wgmma_commit();
    const float* log_decay = scratch.log_decay;
    const float own[2] = {log_decay[16 * w + row_of(0)], log_decay[16 * w + row_of(2)]};
    wgmma_wait<0>(), pin(kk), pin(qk);

    float diagonal[8];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
        Block p = {};
        if (j <= w) {
            float scores[8];
#pragma unroll
            for (int e = 0; e < 8; ++e) {
                const float gap = own[e / 2 % 2] - log_decay[16 * j + column_of(e)];
                const float decay = j < w || column_of(e) <= row_of(e) ? power_of_2(gap) : 0.0f;
                diagonal[e] = -kk[8 * j + e] * decay;  // the last j leaves the diagonal block here
                scores[e] = qk[8 * j + e] * decay;
            }
            p = to_bfloat16(scores);
            if (j < w) store(block_at(scratch, w, j), to_half(diagonal));
        }
        store(block_at(stage.p, w, j), p);
    }

    float inverse[8];
    invert_block(inverse, diagonal, scratch.beta + 16 * w);
    store(block_at(scratch, w, w), to_half(inverse));
    sync_warpgroup(barrier_id);

    // Substitution from right to left: T[w, j] = (Σ T[w, i] N[i, j]) T[j, j], over j < i ≤ w.
    Block t[4], rounded[4] = {};
#pragma unroll
    for (int j = 3; j >= 0; --j) {
        if (j < w) {
            float sum[8] = {};
#pragma unroll
            for (int i = 3; i > j; --i)
                if (i <= w) mma(sum, t[i], load_flipped(block_at(scratch, i, j)));
            for (float& value : inverse) value = 0.0f;
            mma(inverse, to_half(sum), load_flipped(block_at(scratch, j, j)));
        }
        if (j <= w) t[j] = to_half(inverse), rounded[j] = to_bfloat16(inverse);
    }
    sync_warpgroup(barrier_id);  // T takes the scratch's place
    for (int j = 0; j < 4; ++j) store(block_at(stage.t, w, j), rounded[j]);
    fence_async();
}

// ---- Scanners ----

// One chunk. Rows are value channels, and the columns of `e` and `o` are tokens.
template <int SCANNERS>
INLINE void scan(float (&state)[64], Stage<SCANNERS>& stage, Control& control, Tile& v, int w) {
    float e[32], o[32];
    Block s[8], left[4], decayed[4];

    for (int i = 0; i < 8; ++i) s[i] = to_bfloat16(state + 8 * i);
    wgmma_begin();
    for (int i = 0; i < 8; ++i) wgmma(e, s[i], columns(stage.k, i), i > 0);
    wgmma_commit();
    for (int i = 0; i < 8; ++i) wgmma(o, s[i], columns(stage.q, i), i > 0);
    wgmma_commit();
    const float total_decay = control.from_start[CHUNK - 1];
    for (float& value : state) value *= total_decay;
    pin(state);

    // Only a lone scanner has the registers to go on while `s` is still in use.
    wgmma_wait<SCANNERS == 1>(), pin(e);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
        const Block values = load_flipped(transposed_block_at(v, w, j));
        float error[8];
        for (int i = 0; i < 8; ++i) {
            const uint32_t pair = values.pairs[i / 2];
            const float value = __uint_as_float(i % 2 ? pair & 0xffff0000 : pair << 16);
            error[i] = value - e[8 * j + i] * control.from_start[16 * j + column_of(i)];
        }
        left[j] = to_bfloat16(error);
    }
    wgmma_begin();
    for (int j = 0; j < 4; ++j) wgmma(e, left[j], columns(&stage.t, j), j > 0);
    wgmma_commit();

    wgmma_wait<1>(), pin(o);
    for (int i = 0; i < 32; ++i) o[i] *= control.from_start[column_of(i)];
    pin(o);

    wgmma_wait<0>(), pin(e);
    for (int j = 0; j < 4; ++j) left[j] = to_bfloat16(e + 8 * j);
    wgmma_begin();
    for (int j = 0; j < 4; ++j) wgmma(o, left[j], columns(&stage.p, j), true);
    wgmma_commit();
#pragma unroll
    for (int j = 0; j < 4; ++j) {
        float scaled[8];
        for (int i = 0; i < 8; ++i) scaled[i] = e[8 * j + i] * control.to_end[column_of(8 * j + i)];
        decayed[j] = to_bfloat16(scaled);
    }
    wgmma_begin();
    for (int j = 0; j < 4; ++j) wgmma_wide(state, decayed[j], rows(stage.k, j));
    wgmma_commit();

    wgmma_wait<1>(), pin(o);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
        float scaled[8];
        for (int i = 0; i < 8; ++i) scaled[i] = o[8 * j + i] * SCALE;
        store_flipped(transposed_block_at(v, w, j), to_bfloat16(scaled));
    }
    fence_async();
    wgmma_wait<0>(), pin(state);
}

template <int SCANNERS>
INLINE void scan_sequence(Shared<SCANNERS>& shared, const Arguments& args, Job job, int scanner) {
    constexpr int STAGES = Plan<SCANNERS>::STAGES;
    const int w = warp() % 4, first_row = (job.first_half + scanner) * 64 + 16 * w;
    const int first = ((job.sequence * args.heads + job.head) * DIM + first_row) * DIM;
    float state[64];
    for (int e = 0; e < 64; e += 2) {
        const float2 pair =
            *(const float2*)&args.initial_state[first + row_of(e) * DIM + column_of(e)];
        state[e] = pair.x, state[e + 1] = pair.y;
    }
    for (unsigned c = 0; c < job.chunks; ++c) {
        auto& stage = shared.stages[c % STAGES];
        Control& control = shared.controls[c % STAGES];
        await(control.solved, c / STAGES);
        scan(state, stage, control, stage.v[scanner], w);
        hand_over(control.scanned);
    }
    for (int e = 0; e < 64; e += 2)
        *(float2*)&args.final_state[first + row_of(e) * DIM + column_of(e)] =
            {state[e], state[e + 1]};
}

template <int SCANNERS>
__global__ void __launch_bounds__(THREADS, 1) delta_rule(const __grid_constant__ Arguments args) {
    using P = Plan<SCANNERS>;
    extern __shared__ __align__(1024) unsigned char memory[];
    auto& shared = *reinterpret_cast<Shared<SCANNERS>*>(memory);
    if (threadIdx.x < P::STAGES) {
        Control& control = shared.controls[threadIdx.x];
        barrier_init(control.loaded, 2);             // the keys and the gates
        barrier_init(control.solved, 4 + SCANNERS);  // a solver's warps, and each tile of v
        barrier_init(control.scanned, 4 * SCANNERS);
        fence_async();
    }
    Job job;
    job.sequence = blockIdx.y;
    job.head = blockIdx.x * SCANNERS / 2, job.first_half = blockIdx.x * SCANNERS % 2;
    job.begin = args.cu_seqlens[job.sequence], job.end = args.cu_seqlens[job.sequence + 1];
    job.chunks = (job.end - job.begin + CHUNK - 1) / CHUNK;
    __syncthreads();

    const int warpgroup = warp() / 4, w = warp() % 4;
    if (warpgroup < SCANNERS) {
        set_registers<P::SCANNER_REGISTERS>();
        scan_sequence(shared, args, job, warpgroup);
    } else if (warpgroup < 3) {
        set_registers<P::SOLVER_REGISTERS>();
        for (unsigned c = warpgroup - SCANNERS; c < job.chunks; c += P::SOLVERS) {
            Control& control = shared.controls[c % P::STAGES];
            await(control.loaded, c / P::STAGES);
            solve(shared.stages[c % P::STAGES], w, warpgroup);
            hand_over(control.solved);
        }
    } else {
        set_registers<P::MOVER_REGISTERS>();
        if (w == 0) move_keys(shared, args, job);
        else if (w == 3) move_gates(shared, args, job);
        else if (w <= SCANNERS) move_values(shared, args, job, w - 1);
    }
}

// ---- Host ----

// [1, tokens, heads, DIM] as a matrix of tokens × (heads · DIM), cut into tiles.
CUtensorMap tile_map(const torch::Tensor& x) {
    static const auto encode = [] {
        void* function = nullptr;
        cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, 0, nullptr);
        return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
    }();
    const cuuint64_t sizes[] = {cuuint64_t(x.size(2) * DIM), cuuint64_t(x.size(1))};
    const cuuint64_t row_bytes[] = {2 * sizes[0]};
    const cuuint32_t tile[] = {64, CHUNK}, steps[] = {1, 1};
    CUtensorMap map;
    const CUresult result = encode(
        &map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 2, x.data_ptr(), sizes, row_bytes, tile, steps,
        CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
        CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    TORCH_CHECK(result == CUDA_SUCCESS, "q, k and v must start at multiples of 16 bytes");
    return map;
}

void prefill(torch::Tensor q, torch::Tensor k, torch::Tensor v, torch::Tensor g,
             torch::Tensor beta, torch::Tensor initial_state, torch::Tensor cu_seqlens,
             torch::Tensor output, torch::Tensor final_state, int64_t processors) {
    TORCH_CHECK(k.size(3) == DIM && v.size(3) == DIM, "this solution needs K = V = 128");
    TORCH_CHECK(output.is_contiguous(), "core_attn_out must be contiguous");
    q = q.contiguous(), k = k.contiguous(), v = v.contiguous(), g = g.contiguous();
    beta = beta.contiguous(), initial_state = initial_state.contiguous();
    const int sequences = initial_state.size(0), heads = v.size(2);
    const Arguments args = {
        tile_map(q), tile_map(k), tile_map(v), g.data_ptr<float>(), beta.data_ptr<float>(),
        initial_state.data_ptr<float>(), cu_seqlens.data_ptr<int>(), (uint4*)output.data_ptr(),
        final_state.data_ptr<float>(), heads, int(heads / k.size(2))};
    const cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
    constexpr auto LIMIT = cudaFuncAttributeMaxDynamicSharedMemorySize;
    if (2 * heads * sequences <= processors) {
        cudaFuncSetAttribute(delta_rule<1>, LIMIT, sizeof(Shared<1>));
        delta_rule<1><<<dim3(2 * heads, sequences), THREADS, sizeof(Shared<1>), stream>>>(args);
    } else {
        cudaFuncSetAttribute(delta_rule<2>, LIMIT, sizeof(Shared<2>));
        delta_rule<2><<<dim3(heads, sequences), THREADS, sizeof(Shared<2>), stream>>>(args);
    }
    const cudaError_t error = cudaGetLastError();
    TORCH_CHECK(error == cudaSuccess, cudaGetErrorString(error));
}
"""

CPP_SOURCE = r"""
void prefill(torch::Tensor q, torch::Tensor k, torch::Tensor v, torch::Tensor g,
             torch::Tensor beta, torch::Tensor initial_state, torch::Tensor cu_seqlens,
             torch::Tensor output, torch::Tensor final_state, int64_t processors);
"""

kernels = load_inline(
    name="gdn_chunk_prefill_tuned",
    cpp_sources=CPP_SOURCE,
    cuda_sources=CUDA_SOURCE,
    functions=["prefill"],
    extra_cuda_cflags=["-O3", "-gencode=arch=compute_90a,code=sm_90a"],
)


class ModelNew(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.processors = 0

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        initial_state: Tensor,
        cu_seqlens: Tensor,
        chunk_indices: Tensor,
        chunk_offsets: Tensor,
        core_attn_out: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        if not self.processors:
            card = torch.cuda.get_device_properties(q.device)
            if card.major != 9:
                raise RuntimeError(f"this solution needs an H100 or H200, not {card.name}")
            self.processors = card.multi_processor_count
        output = v.new_empty(v.shape) if core_attn_out is None else core_attn_out.view_as(v)
        final_state = initial_state.new_empty(initial_state.shape)
        kernels.prefill(
            q, k, v, g, beta, initial_state, cu_seqlens, output, final_state, self.processors
        )
        return output, final_state
