// The ring of stages in shared memory, and where things lie in it.
#pragma once

#include "hopper.cuh"

constexpr int CHUNK = 64, DIM = 128, THREADS = 512;
constexpr float SCALE = 0.08838834764831845f;  // DIM^-1/2
constexpr float LOG2_E = 1.4426950408889634f;

// A scanner is a warpgroup with 64 of the state's 128 rows. A block has both scanners of a head,
// unless that would leave half the card idle. Then a cluster of two blocks has the head, and each
// solves every second chunk for both.
template <int SCANNERS>
struct Plan {
    static constexpr int BLOCKS = 2 / SCANNERS;
    static constexpr int SOLVERS = 3 - SCANNERS;
    static constexpr int STAGES = SCANNERS == 2 ? 3 : 4;
    static constexpr int SCANNER_REGISTERS = SCANNERS == 2 ? 192 : 232;
    static constexpr int SOLVER_REGISTERS = SCANNERS == 2 ? 96 : 120;
    static constexpr int MOVER_REGISTERS = SCANNERS == 2 ? 32 : 40;
};

struct SolverScratch {
    uint4 below[6][32];  // of 4 × 4 blocks
    union { uint4 block[32]; float rows[16][16]; } diagonal[4];
    float log_decay[CHUNK], beta[CHUNK];
};

template <int SCANNERS>
struct Stage {
    Tile q[2], k[2], v[SCANNERS], p;  // the output replaces v
    union { Tile t; SolverScratch scratch; };
};

struct Control {
    float from_start[CHUNK], to_end[CHUNK];  // e^G and e^(G_last − G)
    uint64_t loaded, solved, scanned;        // barriers, which each thread signals for itself
    uint64_t scanned_there;                  // the other block is done with what this one sent
};

template <int SCANNERS>
struct Shared {
    Stage<SCANNERS> stages[Plan<SCANNERS>::STAGES];
    Control controls[Plan<SCANNERS>::STAGES];
};

struct Arguments {
    CUtensorMap q, k, v, o;
    const float *g, *beta, *initial_state;
    const int* cu_seqlens;
    uint4* output;
    float* final_state;
    int heads, group;  // value heads, and how many of them share a key head
};

struct Job { int sequence, head, first_half, begin, end, chunks; };

// Whether this block solves chunk c. That is the same for all chunks of one stage.
template <int SCANNERS>
INLINE bool solves(Job job, int c) { return c % Plan<SCANNERS>::BLOCKS == job.first_half; }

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
INLINE uint4* block_at(SolverScratch& scratch, int i, int j) {
    return (i == j ? scratch.diagonal[i].block : scratch.below[i * (i - 1) / 2 + j]) + lane();
}

// Descriptors of 16 columns, or of 16 rows, of tiles that stand side by side.
INLINE uint64_t describe(const Tile* tiles, int offset) {
    constexpr uint64_t SWIZZLED = 1ull << 62, EIGHT_ROWS = 1024ull / 16 << 32;
    constexpr uint32_t NEXT_TILE = sizeof(Tile) / 16 << 16;
    return SWIZZLED | EIGHT_ROWS | (NEXT_TILE + address(tiles) / 16 % 16384 + offset / 16);
}
INLINE uint64_t columns(const Tile* tiles, int i) {
    return describe(tiles, i / 4 * sizeof(Tile) + i % 4 * 32);
}
INLINE uint64_t rows(const Tile* tiles, int i) { return describe(tiles, i * 16 * 128); }
