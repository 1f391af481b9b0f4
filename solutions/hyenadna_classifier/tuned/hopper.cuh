// Hopper's instructions: barriers, the copy engine and the tensor cores.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

// 64 × 64 values of 16 bits, in the swizzled order of the tensor cores.
struct alignas(1024) Tile { uint4 pieces[64][8]; };

// 16 × 16 values of 16 bits, spread over a warp. As floats they are 8 to a thread, and float e is
// at row lane / 4 + 8 (e / 2 % 2) and column 2 (lane % 4) + e % 2 + 8 (e / 4).
struct Block { uint32_t pairs[4]; };

#define INLINE __device__ __forceinline__
#define ACC4(d, i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define ACC16(d, i) ACC4(d, i), ACC4(d, i + 4), ACC4(d, i + 8), ACC4(d, i + 12)
#define ACC32(d, i) ACC16(d, i), ACC16(d, i + 16)
#define ACC64(d) ACC32(d, 0), ACC32(d, 32)
#define PAIRS(b) "r"(b.pairs[0]), "r"(b.pairs[1]), "r"(b.pairs[2]), "r"(b.pairs[3])
#define OF_32 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21," \
              "%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define OF_64 OF_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49," \
              "%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define WGMMA(kind, results, operands, add) \
    "{ .reg .pred p; setp.ne.b32 p, " add ", 0;" \
    "wgmma.mma_async.sync.aligned.m64" kind " {" results "}, " operands "; }"

INLINE uint32_t address(const void* shared) { return __cvta_generic_to_shared(shared); }

INLINE void barrier_init(uint64_t& barrier, int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address(&barrier)), "r"(arrivals));
}
INLINE void arrive(uint64_t& barrier, int count) {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0], %1;" ::"r"(address(&barrier)), "r"(count)
                 : "memory");
}
INLINE void arrive_expecting(uint64_t& barrier, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
                 ::"r"(address(&barrier)), "r"(bytes) : "memory");
}
INLINE void await(uint64_t& barrier, int round) {
    asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1;"
                 "@!p bra again; }" ::"r"(address(&barrier)), "r"(round & 1) : "memory");
}
INLINE void sync_threads(int id, int threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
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
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1], %2, [%3];"
                 ::"r"(address(&to)), "l"(&from), "n"(sizeof(T)), "r"(address(&barrier))
                 : "memory");
}
INLINE void prefetch(const void* line) {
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
// Two floats as float16, and what that rounding has lost.
INLINE uint32_t to_half(float a, float b, float (&lost)[2]) {
    uint32_t pair;
    asm volatile("{ .reg .f16 a, b; cvt.rn.f16x2.f32 %0, %4, %3; mov.b32 {a, b}, %0;"
                 "cvt.f32.f16 %1, a; cvt.f32.f16 %2, b; }"
                 : "=&r"(pair), "=f"(lost[0]), "=f"(lost[1]) : "f"(a), "f"(b));
    lost[0] = a - lost[0], lost[1] = b - lost[1];
    return pair;
}
INLINE uint32_t to_float8(float a, float b, float c, float d) {
    uint32_t four;
    asm volatile("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
                 "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
                 : "=r"(four) : "f"(a), "f"(b), "f"(c), "f"(d));
    return four;
}
INLINE void store(uint4* row, Block b) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%4], {%0,%1,%2,%3};"
                 ::PAIRS(b), "r"(address(row)) : "memory");
}
// A warpgroup starts d = a bᵀ, or d += a bᵀ. Rows have 32 bytes: a has 64, and b 128 or 64.
INLINE void wgmma_half(float (&d)[64], uint64_t a, uint64_t b, bool add) {
    asm volatile(WGMMA("n128k16.f32.f16.f16", OF_64, "%64, %65, p, 1, 1, 0, 0", "%66")
                 : ACC64(d) : "l"(a), "l"(b), "r"(int(add)));
}
INLINE void wgmma_half(float (&d)[64], Block a, uint64_t b, bool add) {
    asm volatile(WGMMA("n128k16.f32.f16.f16", OF_64, "{%64,%65,%66,%67}, %68, p, 1, 1, 0", "%69")
                 : ACC64(d) : PAIRS(a), "l"(b), "r"(int(add)));
}
INLINE void wgmma_float8(float (&d)[64], uint64_t a, uint64_t b, bool add) {
    asm volatile(WGMMA("n128k32.f32.e4m3.e4m3", OF_64, "%64, %65, p, 1, 1", "%66")
                 : ACC64(d) : "l"(a), "l"(b), "r"(int(add)));
}
INLINE void wgmma_float8(float (&d)[32], Block a, uint64_t b, bool add) {
    asm volatile(WGMMA("n64k32.f32.e4m3.e4m3", OF_32, "{%32,%33,%34,%35}, %36, p, 1, 1", "%37")
                 : ACC32(d, 0) : PAIRS(a), "l"(b), "r"(int(add)));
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
