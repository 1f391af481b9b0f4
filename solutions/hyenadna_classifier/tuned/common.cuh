// The model's sizes, and what both kernels' launches use.
#pragma once

#include <c10/cuda/CUDAStream.h>
#include <torch/extension.h>

#include "hopper.cuh"

constexpr int WIDTH = 256, INNER = 1024, VOCABULARY = 16;
constexpr int TOKENS = 128;  // y and z lie as [batch, length / TOKENS, channels, TOKENS]
constexpr float NORM_EPS = 1e-5f;

INLINE int lane() { return threadIdx.x % 32; }
INLINE int warp() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }  // known to be uniform

constexpr auto SHARED_LIMIT = cudaFuncAttributeMaxDynamicSharedMemorySize;

inline void check_launch() {
    const cudaError_t error = cudaGetLastError();
    TORCH_CHECK(error == cudaSuccess, cudaGetErrorString(error));
}
