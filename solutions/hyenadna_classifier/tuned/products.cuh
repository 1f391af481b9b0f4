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
struct Slab { Tile tiles[2]; };            // 128 outputs or tokens × 64 inputs, high or low
struct Operand { Slab low[4], high[4]; };  // activations: TOKENS × WIDTH

struct alignas(16) Bias { float values[128]; };

struct Slots {
    Slab slabs[SLOTS];
    Bias bias;  // it comes with the last slab of its outputs, by when the one before has been used
    uint64_t filled[SLOTS], emptied[SLOTS];
};

// Where the tensor cores find a slab, in units of 16 bytes.
struct Matrix {
    uint32_t start;
    INLINE Matrix slab(int i) const { return {start + i * uint32_t(sizeof(Slab) / 16)}; }
    INLINE Matrix tile(int i) const { return {start + i * uint32_t(sizeof(Tile) / 16)}; }
    // The descriptor of 16 columns.
    INLINE uint64_t columns(int i) const {
        constexpr uint64_t SWIZZLED = 1ull << 62, EIGHT_ROWS = 1024ull / 16 << 32;
        return SWIZZLED | EIGHT_ROWS | (start + 2 * i);
    }
};

INLINE Matrix matrix(const Slab* slabs) { return {address(slabs) / 16 % 16384 + (1 << 16)}; }

// Slabs are taken and released in the order in which they come.
struct Ring {
    Slots& slots;
    int slot = 0, round = 0, oldest = 0;
    INLINE void advance() { if (++slot == SLOTS) slot = 0, ++round; }
    INLINE Matrix take() {
        await(slots.filled[slot], round);
        const Matrix taken = matrix(slots.slabs).slab(slot);
        advance();
        return taken;
    }
    // Where the bias is released too, each thread arrives for its own reads.
    INLINE void release(bool with_bias = false) {
        if (with_bias) arrive(slots.emptied[oldest], 1);
        else if (lane() == 0) arrive(slots.emptied[oldest], 32);
        if (++oldest == SLOTS) oldest = 0;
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

// A warpgroup's half of the product with the next 128 outputs: d = a Wᵀ for 64 tokens, or if
// TRANSPOSED d = W aᵀ for 64 outputs. `meanwhile(k)` runs while the tensor cores work on slab k of
// the eight.
template <bool TRANSPOSED, typename Meanwhile>
INLINE void multiply(float (&d)[64], const Operand& operand, Ring& ring, Meanwhile meanwhile) {
    // The shuffle hides that this never changes, or 32 descriptors would stay in registers.
    const Matrix activations = {__shfl_sync(~0u, matrix(operand.low).start, 0)};
    const int group = warp() / 4;
    __syncwarp();
#pragma unroll
    for (int k = 0; k < 8; ++k) {
        const Matrix w = ring.take(), a = activations.slab(k);
        const Matrix left = (TRANSPOSED ? w : a).tile(group), right = TRANSPOSED ? a : w;
        wgmma_begin();
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            if (k < 4) wgmma_float8(d, left.columns(i), right.columns(i), k + i > 0);
            else wgmma_half(d, left.columns(i), right.columns(i), true);
        }
        wgmma_commit();
        if (k % 4) wgmma_wait<1>(), ring.release(k == 7 - SLOTS + 1);
        meanwhile(k);
        if (k % 4 == 3) wgmma_wait<0>(), ring.release(), pin(d);
    }
}
