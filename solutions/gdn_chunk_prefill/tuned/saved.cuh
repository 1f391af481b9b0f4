// What the two scans leave in memory for the gradients, for each chunk of each value head.
//
// Scanners store their registers as they are. Each store of a warp is then a whole line with 8 × 8
// values, and the tensor cores read a matrix of such pieces without a swizzle.
#pragma once

#include "tiles.cuh"

struct alignas(128) SavedBlock { uint32_t pairs[4][32]; };

// Rows are value channels, in bfloat16.
template <int COLUMNS>
struct Saved { SavedBlock blocks[DIM / 16][COLUMNS / 16]; };
using SavedState = Saved<DIM>;     // the state before a chunk, or the gradient of the one after it
using SavedErrors = Saved<CHUNK>;  // columns are tokens

// A warp's place in an array of them, which is [chunks, value heads].
struct SavedAt { int chunk, row; };

template <int N>
INLINE void save(SavedBlock (&row)[N], const Block (&blocks)[N]) {
#pragma unroll
    for (int j = 0; j < N; ++j)
        for (int i = 0; i < 4; ++i) row[j].pairs[i][lane()] = blocks[j].pairs[i];
}

// The descriptor of 16 rows.
template <int COLUMNS>
INLINE uint64_t rows(const Saved<COLUMNS>& matrix, int i) {
    constexpr uint64_t EIGHT_COLUMNS = 256ull / 16 << 32;
    constexpr uint32_t EIGHT_ROWS = 128 / 16 << 16, STEP = sizeof(matrix.blocks[0]) / 16;
    return EIGHT_COLUMNS | (EIGHT_ROWS + address(&matrix) / 16 % 16384 + i * STEP);
}
