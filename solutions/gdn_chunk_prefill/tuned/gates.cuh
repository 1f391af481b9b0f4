// A warp reads and sums the gates of one chunk. A lane has two tokens.
#pragma once

#include "tiles.cuh"

constexpr float LOG2_E = 1.4426950408889634f;
// As G past the sequence's end, it keeps the output gradients there from reaching any token.
constexpr float LOG_OF_ZERO = -1e30f;

// Past the sequence's end g and beta are zero, so that whatever was fetched there has no effect.
INLINE float2 read_gates(const float* x, int heads, int head, int start, int end) {
    const int t = start + 2 * lane();
    const float* first = x + t * heads + head;
    return {t < end ? first[0] : 0.0f, t + 1 < end ? first[heads] : 0.0f};
}

struct LogDecay { float own[2], total; };  // G and G_last, to base 2

INLINE LogDecay sum_gates(float2 g) {
    float sum = (g.x + g.y) * LOG2_E;
    for (int distance = 1; distance < 32; distance *= 2) {
        const float earlier = __shfl_up_sync(~0u, sum, distance);
        if (lane() >= distance) sum += earlier;
    }
    return {{sum - g.y * LOG2_E, sum}, __shfl_sync(~0u, sum, 31)};
}
