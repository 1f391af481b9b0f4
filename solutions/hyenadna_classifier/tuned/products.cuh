// Products of float32 activations a and weights W, to about 16 bits, at half the rate of float16.
//
//   a W  ≈  half(a) half(W)  +  (a − half(a)) W  +  a (W − half(W))
//
// The last two terms are 2048 times smaller, so float8 is enough for them, and they form one
// product of twice the depth. The tensor cores add float8 products with few bits, so that product
// always starts from zero.
#pragma once

#include "common.cuh"

constexpr int SLOTS = 6;
constexpr float LOST_SCALE = 2048.0f;

// `high` has each value as float16. In its place, `low` has the two float8 factors.
struct Split { Block high, low; };
struct Operand { Tile high[4], low[4]; };  // activations: 64 tokens × WIDTH
struct Slab { Tile tiles[2]; };            // weights, high or low: 128 outputs × 64 inputs

struct alignas(16) Bias { float values[128]; };

struct Slots {
    Slab slabs[SLOTS];
    Bias bias;  // it comes with the last slab of its outputs, by when the one before has been used
    uint64_t filled[SLOTS], emptied[SLOTS];
};

struct Ring {
    Slots& slots;
    int slot = 0, round = 0;
    INLINE void advance() { if (++slot == SLOTS) slot = 0, ++round; }
    INLINE const Tile* take() {
        await(slots.filled[slot], round);
        const Tile* tiles = slots.slabs[slot].tiles;
        advance();
        return tiles;
    }
    INLINE void release(int ago) {
        if (lane() == 0) arrive(slots.emptied[slot - ago + SLOTS * (slot < ago)]);
    }
};

INLINE Split split(const float* x) {
    Split parts;
    for (int i = 0; i < 4; ++i) {
        float lost[2];
        parts.high.pairs[i] = to_half(x[2 * i], x[2 * i + 1], lost);
        parts.low.pairs[i] =
            to_float8(lost[0] * LOST_SCALE, x[2 * i], lost[1] * LOST_SCALE, x[2 * i + 1]);
    }
    return parts;
}

// The descriptor of 16 columns of tiles that stand one above the other.
INLINE uint64_t columns(const Tile* tiles, int i) {
    constexpr uint64_t SWIZZLED = 1ull << 62, EIGHT_ROWS = 1024ull / 16 << 32;
    return SWIZZLED | EIGHT_ROWS | (address(tiles) / 16 % 16384 + 2 * i + (1 << 16));
}

// d = a Wᵀ, for this warpgroup's operand and the next 128 outputs. `meanwhile(k)` runs while the
// tensor cores work on slab k of the eight.
template <typename Meanwhile>
INLINE void multiply(float (&d)[64], const Operand* operands, Ring& ring, Meanwhile meanwhile) {
    const Operand& a = operands[warp() / 4];  // anew, or its 32 descriptors would stay in registers
    __syncwarp();
#pragma unroll
    for (int k = 0; k < 8; ++k) {
        const Tile* w = ring.take();
        wgmma_begin();
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            if (k < 4) wgmma_float8(d, columns(&a.low[k], i), columns(w, i), k + i > 0);
            else wgmma_half(d, columns(&a.high[k - 4], i), columns(w, i), true);
        }
        wgmma_commit();
        if (k % 4) wgmma_wait<1>(), ring.release(2);
        meanwhile(k);
        if (k % 4 == 3) wgmma_wait<0>(), ring.release(1), pin(d);
    }
}
