// A warp finds (1 − n)⁻¹ for the strictly lower part of a block n, in float32. By its quarters:
//
//     A = (1 − n₁₁)⁻¹    B = (1 − n₂₂)⁻¹    Z = n₂₁ A    (1 − n)⁻¹ = [A, 0; B Z, B]
#pragma once

#include "tiles.cuh"

using Quarters = float[4][8][8];  // in the order of a thread's values: 11, 21, 12 and 22

// The identity takes the place of the empty quarter.
INLINE void put_quarters(Quarters& quarters, const float (&n)[8]) {
    const float2 identity = {float(row_of(0) == column_of(0)), float(row_of(0) == column_of(1))};
    for (int e = 0; e < 8; e += 2)
        ((float2*)quarters[e / 2])[lane()] = e == 4 ? identity : float2{n[e], n[e + 1]};
}

INLINE void read_row(float (&to)[8], const float* from, int count = 8) {
    for (int j = 0; j < count; j += 4) (float4&)to[j] = (const float4&)from[j];
}

// Groups of eight lanes find the rows of A, Z, B and B by substitution, and leave them in that
// order. Only their first values differ: the identity's rows, or those of n₂₁.
INLINE void invert_block(float (&inverse)[8], Quarters& quarters) {
    const int group = lane() / 8, row = lane() % 8;
    float x[8], entries[8];
    __syncwarp();
    read_row(x, quarters[group == 1 ? 1 : 2][row]);
#pragma unroll
    for (int i = 7; i > 0; --i) {
        read_row(entries, quarters[group < 2 ? 0 : 3][i], i);
        for (int j = 0; j < i; ++j) x[j] += x[i] * entries[j];
    }
    __syncwarp();
    for (int j = 0; j < 8; j += 4) (float4&)quarters[group][row][j] = (float4&)x[j];
    __syncwarp();

    for (int e = 0; e < 8; e += 2)
        (float2&)inverse[e] = e == 0 || e == 6 ? ((float2*)quarters[e / 2])[lane()] : float2{};
    read_row(entries, quarters[2][row_of(0)]);
    for (int i = 0; i < 8; ++i) {
        const float2 z = (const float2&)quarters[1][i][column_of(0)];
        inverse[2] += entries[i] * z.x, inverse[3] += entries[i] * z.y;
    }
    __syncwarp();
}
