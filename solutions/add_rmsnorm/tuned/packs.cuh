// What both passes use: values in 16-byte packs, and sums over a warp.
#pragma once

#include <cuda_fp16.h>

#include <cstdint>

template <typename T, int WIDTH>
struct alignas(sizeof(T) * WIDTH) Pack { T values[WIDTH]; };

inline __device__ float widen(float value) { return value; }
inline __device__ float widen(__half value) { return __half2float(value); }
inline __device__ void narrow(float& to, float value) { to = value; }
inline __device__ void narrow(__half& to, float value) { to = __float2half(value); }

// As plain bits. The compiler would unpack float16 values at once, and so wait for their load.
template <typename P>
__device__ P load(const P* from) {
    P value;
    if constexpr (sizeof(P) == 16) (int4&)value = *(const int4*)from;
    else value = *from;
    return value;
}

template <typename P>
__device__ void store(P* to, const P& value) {
    if constexpr (sizeof(P) == 16) __stcg((int4*)to, (const int4&)value);
    else *to = value;
}

inline __device__ float warp_sum(float value) {
    for (int distance = 16; distance > 0; distance /= 2)
        value += __shfl_xor_sync(~0u, value, distance);
    return value;
}
