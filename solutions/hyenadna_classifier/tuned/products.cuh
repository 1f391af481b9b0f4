// Products of float32 activations a and weights W, to about 16 bits, at half the rate of float16.
//
//   a W  ≈  half(a) half(W)  +  (a − half(a)) W  +  a (W − half(W))
//
// The last two terms are 2048 times smaller, so float8 is enough for them, and they form one
// product of twice the depth. The tensor cores add float8 products with few bits, so that product
// always starts from zero.
#pragma once

#include "common.cuh"

constexpr int SLOTS = 6, CLUSTER = 2;  // a cluster's blocks fetch the weights together
constexpr float LOST_SCALE = 2048.0f;

// `high` has each value as float16. In its place, `low` has the two float8 factors.
struct Split { Block high, low; };
struct Operand { Tile high[4], low[4]; };  // activations: 64 tokens × WIDTH
struct Slab { Tile tiles[2]; };            // weights, high or low: 128 outputs × 64 inputs

struct Slots {
    Slab slabs[SLOTS];
    uint64_t filled[SLOTS], emptied[SLOTS];
};

struct Ring {
    Slots& slots;
    int slot = 0, round = 0;
    INLINE void advance() { if (++slot == SLOTS) slot = 0, ++round; }
    INLINE void release(int ago) {
        if (lane() < CLUSTER) arrive(slots.emptied[slot - ago + SLOTS * (slot < ago)], lane());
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

// Starts `product(k, i, tiles)` for each 16 columns i of each of the next slabs k.
template <int SLABS, typename Product>
INLINE void start_products(Ring& ring, Product product) {
#pragma unroll
    for (int k = 0; k < SLABS; ++k) {
        await(ring.slots.filled[ring.slot], ring.round);
        wgmma_begin();
#pragma unroll
        for (int i = 0; i < 4; ++i) product(k, i, ring.slots.slabs[ring.slot].tiles);
        wgmma_commit();
        ring.advance();
        if (k) wgmma_wait<1>(), ring.release(2);
    }
}

INLINE void finish_products(Ring& ring) { wgmma_wait<0>(), ring.release(1); }

// d = a Wᵀ, for this warpgroup's operand and the next 128 outputs.
INLINE void multiply(float (&d)[64], const Operand* operands, Ring& ring) {
    const Operand& a = operands[warp() / 4];  // anew, or its 32 descriptors would stay in registers
    start_products<4>(ring, [&](int k, int i, const Tile* w) {
        wgmma_float8(d, columns(&a.low[k], i), columns(w, i), k + i > 0);
    });
    finish_products(ring), pin(d);
    start_products<4>(ring, [&](int k, int i, const Tile* w) {
        wgmma_half(d, columns(&a.high[k], i), columns(w, i), true);
    });
    finish_products(ring), pin(d);
}
