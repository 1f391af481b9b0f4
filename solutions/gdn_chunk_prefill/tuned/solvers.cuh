// Solvers do all that needs no state:  T = (1/beta + tril(K Kᵀ ⊙ Γ, −1))⁻¹,  P = Q Kᵀ ⊙ Γ
#pragma once

#include "layout.cuh"

// x = (1/beta − n)⁻¹ for the strictly lower part of a block n. Diagonal blocks of 2 are inverted
// by hand, and then doubled: [[P, 0], [−N, Q]]⁻¹ has Q⁻¹ N P⁻¹ in its corner.
INLINE void invert_block(float (&x)[8], const float (&n)[8], const float* beta) {
    const int row = lane() / 4, pair = lane() % 4;
#pragma unroll
    for (int e = 0; e < 8; ++e) {
        const int i = row_of(e), j = column_of(e);
        const float entry = beta[i] * (i == j ? 1.0f : n[e] * beta[j]);
        x[e] = e / 2 % 2 == e / 4 && i / 2 == j / 2 && j <= i ? entry : 0.0f;
    }
    const Block lower = flipped(to_half(n));
#pragma unroll
    for (int size = 2; size < 16; size *= 2) {
        Block corners = {};
        if (size == 8)
            corners.pairs[1] = lower.pairs[1];
        else if ((row ^ 2 * pair) / size == 1)
            corners.pairs[0] = lower.pairs[0], corners.pairs[3] = lower.pairs[3];
        const Block inverse = to_half(x), right = flipped(inverse);
        float left[8] = {};
        mma(left, inverse, corners);
        mma(x, to_half(left), right);
    }
}

// Warp w makes rows 16 w to 16 w + 15 of T and P. The inversion runs in float16, which has three
// more bits than the bfloat16 of its result; normalised keys keep every value near 1 or below.
template <int SCANNERS>
INLINE void solve(Stage<SCANNERS>& stage, int w, int barrier_id) {
    SolverScratch& scratch = stage.scratch;
    float kk[32], qk[32];
    wgmma_begin();
    for (int i = 0; i < 8; ++i) wgmma(kk, columns(stage.k, i), columns(stage.k, i), i > 0);
    for (int i = 0; i < 8; ++i) wgmma(qk, columns(stage.q, i), columns(stage.k, i), i > 0);
    wgmma_commit();
    const float* log_decay = scratch.log_decay;
    const float own[2] = {log_decay[16 * w + row_of(0)], log_decay[16 * w + row_of(2)]};
    wgmma_wait<0>(), pin(kk), pin(qk);

    float diagonal[8];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
        Block p = {};
        if (j <= w) {
            float scores[8];
#pragma unroll
            for (int e = 0; e < 8; ++e) {
                const float gap = own[e / 2 % 2] - log_decay[16 * j + column_of(e)];
                const float decay = j < w || column_of(e) <= row_of(e) ? power_of_2(gap) : 0.0f;
                diagonal[e] = -kk[8 * j + e] * decay;  // the last j leaves the diagonal block here
                scores[e] = qk[8 * j + e] * decay;
            }
            p = to_bfloat16(scores);
            if (j < w) store(block_at(scratch, w, j), to_half(diagonal));
        }
        store(block_at(stage.p, w, j), p);
    }

    float inverse[8];
    invert_block(inverse, diagonal, scratch.beta + 16 * w);
    store(block_at(scratch, w, w), to_half(inverse));
    sync_warpgroup(barrier_id);

    // Substitution from right to left: T[w, j] = (Σ T[w, i] N[i, j]) T[j, j], over j < i ≤ w.
    Block t[4], rounded[4] = {};
#pragma unroll
    for (int j = 3; j >= 0; --j) {
        if (j < w) {
            float sum[8] = {};
#pragma unroll
            for (int i = 3; i > j; --i)
                if (i <= w) mma(sum, t[i], load_flipped(block_at(scratch, i, j)));
            for (float& value : inverse) value = 0.0f;
            mma(inverse, to_half(sum), load_flipped(block_at(scratch, j, j)));
        }
        if (j <= w) t[j] = to_half(inverse), rounded[j] = to_bfloat16(inverse);
    }
    sync_warpgroup(barrier_id);  // T takes the scratch's place
    for (int j = 0; j < 4; ++j) store(block_at(stage.t, w, j), rounded[j]);
    fence_async();
}
