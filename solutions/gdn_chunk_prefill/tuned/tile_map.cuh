// Describes a tensor to the copy engine.
#pragma once

#include <torch/extension.h>

#include "tiles.cuh"

// [1, tokens, heads, DIM] as a matrix of tokens × (heads · DIM), cut into tiles.
inline CUtensorMap tile_map(const torch::Tensor& x) {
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
        CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    TORCH_CHECK(result == CUDA_SUCCESS, "q, k, v and the output must be aligned to 16 bytes");
    return map;
}
