// Where a thread's values lie in a block of 16 × 16, and a block in a tile of 64 × 64.
#pragma once

#include "hopper.cuh"

constexpr int CHUNK = 64, DIM = 128;
constexpr float SCALE = 0.08838834764831845f;  // DIM^-1/2

INLINE int lane() { return threadIdx.x % 32; }
INLINE int warp() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }  // known to be uniform
INLINE int row_of(int e) { return lane() / 4 + 8 * (e / 2 % 2); }
INLINE int column_of(int e) { return 2 * (lane() % 4) + e % 2 + 8 * (e / 4); }

// Of values for 16 columns, those at this lane's four.
INLINE float4 at_columns(const float* values) {
    const float2* pairs = (const float2*)values + lane() % 4;
    const float2 left = pairs[0], right = pairs[4];
    return {left.x, left.y, right.x, right.y};
}
INLINE float of_column(float4 four, int e) {
    return e % 8 < 4 ? (e % 2 ? four.y : four.x) : (e % 2 ? four.w : four.z);
}

INLINE uint4* piece(Tile& tile, int row, int index) { return &tile.pieces[row][index ^ row % 8]; }

// This lane's row of block (i, j) of a tile, and of block (i, j) of the tile's transpose.
INLINE uint4* block_at(Tile& tile, int i, int j) {
    return piece(tile, lane() % 16, 2 * j + lane() / 16) + 16 * 8 * i;
}
INLINE uint4* transposed_block_at(Tile& tile, int i, int j) {
    return piece(tile, lane() % 8 + lane() / 16 * 8, 2 * i + lane() / 8 % 2) + 16 * 8 * j;
}

// Tiles that stand side by side in a matrix, and lie `step` tiles apart in memory.
struct Tiles {
    const Tile* first;
    int step;
    INLINE Tiles(const Tile* first, int step = 1) : first(first), step(step) {}
};

// Descriptors of 16 of their columns, or of 16 rows.
INLINE uint64_t describe(Tiles tiles, int offset) {
    constexpr uint64_t SWIZZLED = 1ull << 62, EIGHT_ROWS = 1024ull / 16 << 32;
    const uint32_t next_tile = tiles.step * sizeof(Tile) / 16 << 16;
    return SWIZZLED | EIGHT_ROWS | (next_tile + address(tiles.first) / 16 % 16384 + offset / 16);
}
INLINE uint64_t columns(Tiles tiles, int i) {
    return describe(tiles, i / 4 * tiles.step * sizeof(Tile) + i % 4 * 32);
}
INLINE uint64_t rows(Tiles tiles, int i) { return describe(tiles, i * 16 * 128); }
