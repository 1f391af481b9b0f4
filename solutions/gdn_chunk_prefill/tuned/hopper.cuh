// Hopper's instructions: barriers, the copy engine and the tensor cores.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <cstdint>

// 64 × 64 values of 16 bits, in the swizzled order of the copy engine and the tensor cores.
struct alignas(1024) Tile { uint4 pieces[64][8]; };

// 16 × 16 values of 16 bits, spread over a warp. As floats they are 8 to a thread, and float e is
// at row lane / 4 + 8 (e / 2 % 2) and column 2 (lane % 4) + e % 2 + 8 (e / 4).
struct Block { uint32_t pairs[4]; };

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
// The same place in that block of the cluster.
INLINE uint32_t address(const void* shared, int block) {
    uint32_t there;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(there) : "r"(address(shared)), "r"(block));
    return there;
}
INLINE void arrive(uint64_t& barrier, int block) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];"
                 ::"r"(address(&barrier, block)) : "memory");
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
INLINE void sync_cluster() {
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}
// Orders this thread's shared memory accesses, and those it has awaited, before the copy engine's
// and the tensor cores'.
INLINE void fence_async() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}
// A thread starts with 128 in a block of 512, and with 168 in one of 384.
template <int COUNT>
INLINE void set_registers() {
    if constexpr (COUNT > 128)
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
    else
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
INLINE void fetch(Tile& tile, const CUtensorMap& map, int row, int column, uint64_t& barrier) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1, {%2, %3}], [%4];" ::"r"(address(&tile)), "l"(&map), "r"(column),
                 "r"(row), "r"(address(&barrier)) : "memory");
}
// The same for bytes that lie together.
template <class T>
INLINE void fetch(T& place, const T& source, uint64_t& barrier) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1], %2, [%3];" ::"r"(address(&place)), "l"(&source), "n"(sizeof(T)),
                 "r"(address(&barrier)) : "memory");
}
// Returns once the tile may be used again.
INLINE void write_out(const Tile& tile, const CUtensorMap& map, int row, int column) {
    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%1, {%2, %3}], [%0];"
                 "cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;"
                 ::"r"(address(&tile)), "l"(&map), "r"(column), "r"(row) : "memory");
}
// To the same place in that block of the cluster, whose barrier counts the bytes.
INLINE void send(const Tile& tile, uint64_t& barrier, int block) {
    asm volatile("cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes "
                 "[%0], [%1], %2, [%3];" ::"r"(address(&tile, block)), "r"(address(&tile)),
                 "n"(sizeof(Tile)), "r"(address(&barrier, block)) : "memory");
}
INLINE void prefetch(const CUtensorMap& map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}
// These three bring a tile, bytes that lie together, or one value into L2.
INLINE void prefetch(const CUtensorMap& map, int row, int column) {
    asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];"
                 ::"l"(&map), "r"(column), "r"(row));
}
INLINE void prefetch(const float* first, int bytes) {
    const uintptr_t aligned = uintptr_t(first) / 16 * 16;
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(aligned), "r"(bytes));
}
INLINE void prefetch(const float* value) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(value));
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
// Float e of a block of bfloat16.
INLINE float float_of(Block b, int e) {
    return __uint_as_float(e % 2 ? b.pairs[e / 2] & 0xffff0000 : b.pairs[e / 2] << 16);
}
// What rounding `x` to `high` has lost. The two together have 16 bits of precision.
INLINE Block low_part(const float* x, Block high) {
    float rest[8];
    for (int e = 0; e < 8; ++e) rest[e] = x[e] - float_of(high, e);
    return to_bfloat16(rest);
}
INLINE Block to_half(const float* x) {
    Block b;
    for (int i = 0; i < 4; ++i)
        asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(b.pairs[i]) : "f"(x[2 * i]), "f"(x[2 * i + 1]));
    return b;
}
INLINE uint4 as_piece(Block b) { return {b.pairs[0], b.pairs[1], b.pairs[2], b.pairs[3]}; }
INLINE Block as_block(uint4 piece) { return {piece.x, piece.y, piece.z, piece.w}; }
INLINE Block load(const uint4* row) {
    Block b;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : PAIRS("=r", b) : "r"(address(row)) : "memory");
    return b;
}
// "Flipped" transposes each 8 × 8 quarter, which makes a block a right operand.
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
// A warpgroup starts d = a bᵀ, or d += a bᵀ, for a and b of 64 × 16. An operand that
// lies transposed in memory is read by its rows.
enum Order { BY_COLUMNS, BY_ROWS };
template <Order B = BY_COLUMNS>
INLINE void wgmma(float (&d)[32], uint64_t a, uint64_t b, bool add) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %34, 0;"
                 "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" FIRST_32 "}, %32, %33,"
                 "p, 1, 1, 0, %35; }" : ACC32(d, 0) : "l"(a), "l"(b), "r"(int(add)), "n"(int(B)));
}
template <Order B = BY_COLUMNS>
INLINE void wgmma(float (&d)[32], Block a, uint64_t b, bool add) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %37, 0;"
                 "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" FIRST_32 "},"
                 "{%32,%33,%34,%35}, %36, p, 1, 1, %38; }"
                 : ACC32(d, 0) : PAIRS("r", a), "l"(b), "r"(int(add)), "n"(int(B)));
}
// Likewise d += a b, for b of 16 × 128.
INLINE void wgmma_wide(float (&d)[64], Block a, uint64_t b) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {" FIRST_32 "," NEXT_32
                 "}, {%64,%65,%66,%67}, %68, 1, 1, 1, 1;"
                 : ACC32(d, 0), ACC32(d, 32) : PAIRS("r", a), "l"(b));
}
template <Order A, Order B = BY_ROWS>
INLINE void wgmma_wide(float (&d)[64], uint64_t a, uint64_t b, bool add) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %66, 0;"
                 "wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {" FIRST_32 "," NEXT_32
                 "}, %64, %65, p, 1, 1, %67, %68; }"
                 : ACC32(d, 0), ACC32(d, 32)
                 : "l"(a), "l"(b), "r"(int(add)), "n"(int(A)), "n"(int(B)));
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
