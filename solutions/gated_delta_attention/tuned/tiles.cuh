// What both passes use: float32 products on the tensor cores, and reads with bounds.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#define INLINE __device__ __forceinline__

// d += a b, for tiles of 16 × 8 and 8 × 8. The tensor cores ignore the low 13 bits of a and b.
INLINE void mma_tf32(float (&d)[4], const float (&a)[4], const float (&b)[2]) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
#error "this solution needs TF32 tensor cores: compute capability 8.0 or later"
#endif
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7},"
        "{%8,%9}, {%0,%1,%2,%3};" : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(__float_as_uint(a[0])), "r"(__float_as_uint(a[1])), "r"(__float_as_uint(a[2])),
          "r"(__float_as_uint(a[3])), "r"(__float_as_uint(b[0])), "r"(__float_as_uint(b[1])));
}

INLINE float low_bits(float x) { return x - __uint_as_float(__float_as_uint(x) & 0xffffe000); }

INLINE void mma_float32(float (&d)[4], const float (&a)[4], const float (&b)[2]) {
    mma_tf32(d, {low_bits(a[0]), low_bits(a[1]), low_bits(a[2]), low_bits(a[3])}, b);
    mma_tf32(d, a, {low_bits(b[0]), low_bits(b[1])});
    mma_tf32(d, a, b);
}

// In a tile a lane has the rows `group` and `group` + 8, and the columns 2 `pair` and 2 `pair` + 1.
INLINE int lane() { return threadIdx.x % 32; }
INLINE int group() { return lane() / 4; }
INLINE int pair() { return lane() % 4; }

// Some tokens of one head in global memory. Whatever lies past time or dim reads as zero.
struct Window {
    size_t first;
    unsigned stride;  // in bytes, so that a token's address is one multiply-add
    int tokens, dim;

    template <typename T>
    INLINE T* at(const float* x, int t, int i) const {
        return (T*)((char*)(x + first + i) + uint64_t(stride) * unsigned(t));
    }
    INLINE bool has(int t, int i) const { return t < (i < dim ? tokens : 0); }
    template <typename T>
    INLINE T read(const float* x, int t, int i) const {
        const T* from = at<T>(x, t, i);
        return has(t, i) ? __ldg(from) : T{};
    }
};

INLINE void prefetch(const float* address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}
