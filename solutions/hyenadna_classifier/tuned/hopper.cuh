// Hopper's instructions: barriers, the copy engine and the tensor cores.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

// 64 × 64 bfloat16 values, in the swizzled order of the tensor cores.
struct alignas(1024) Tile { uint4 pieces[64][8]; };

// 16 × 16 bfloat16 values, spread over a warp. As floats they are 8 to a thread, and float e is
// at row lane / 4 + 8 (e / 2 % 2) and column 2 (lane % 4) + e % 2 + 8 (e / 4).
struct Block { uint32_t pairs[4]; };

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
