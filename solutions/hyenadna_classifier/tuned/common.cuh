// The model's sizes, and what both kernels' launches use.
#pragma once

#include <c10/cuda/CUDAStream.h>
#include <torch/extension.h>

#include "hopper.cuh"

constexpr int WIDTH = 256, INNER = 1024, VOCABULARY = 16;
constexpr int TOKENS = 128;  // y lies as [batch, length / TOKENS, WIDTH, TOKENS]
constexpr float NORM_EPS = 1e-5f;

// The kernels read tokens as windows: one int for four positions, with five bits for each of them
// and for the two before. Before a row's start, the token is VOCABULARY.
constexpr int WINDOW = 6, TOKEN_BITS = 5;

enum Part { X0, X1, V };  // of in_proj's outputs

// What in_proj leaves of TOKENS tokens: x0 as it is, and u = x1 · v after their short filters. The
// first two values of u also depend on the tokens before, so the reader finishes them.
struct Projected {
    float x0[WIDTH][TOKENS], u[WIDTH][TOKENS];
    float4 heads[WIDTH];  // the first two filtered values of x1 and of v, from these tokens alone
    float4 tails[WIDTH];  // what these tokens add to the next ones' heads
};

// The short filter at four positions. `taps` ends with the bias.
INLINE float4 short_filter(float4 taps, float2 before, float4 now) {
    const auto at = [&](float a, float b, float c) {
        return taps.w + taps.x * a + taps.y * b + taps.z * c;
    };
    return {at(before.x, before.y, now.x), at(before.y, now.x, now.y), at(now.x, now.y, now.z),
            at(now.y, now.z, now.w)};
}

INLINE float4 operator*(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }

INLINE int lane() { return threadIdx.x % 32; }
INLINE int warp() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }  // known to be uniform

constexpr auto SHARED_LIMIT = cudaFuncAttributeMaxDynamicSharedMemorySize;

inline void check_launch() {
    const cudaError_t error = cudaGetLastError();
    TORCH_CHECK(error == cudaSuccess, cudaGetErrorString(error));
}
