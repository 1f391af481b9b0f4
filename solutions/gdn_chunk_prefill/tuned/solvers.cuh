// Solvers do all that needs no state. With N = tril(K Kᵀ ⊙ Γ, −1):
//
//     INFERENCE  T = (1/beta + N)⁻¹    P = Q Kᵀ ⊙ Γ
//     TRAINING   T = (1 + N beta)⁻¹    P = (Q Kᵀ ⊙ Γ) beta
//     BACKWARD   T = (1 + beta N)⁻¹    P = SCALE Q Kᵀ ⊙ Γ
//
// The last two leave a factor beta out of T, so that beta's gradient needs no division.
#pragma once

#include "layout.cuh"

// D = (1/beta − n)⁻¹ for the strictly lower part of a block n, by substitution in float32. A lane
// solves for one row, and gives half of it: the same half that `block_at` points to. Without
// `WITH_BETA` it is (1 − n)⁻¹.
template <bool WITH_BETA>
INLINE void invert_block(float (&half_row)[8], const float (&n)[8], const float* beta,
                         float (&rows)[16][16]) {
    const float4 scales = WITH_BETA ? at_columns(beta) : float4{1, 1, 1, 1};
    const float own = WITH_BETA ? beta[lane() % 16] : 1.0f;
    for (int e = 0; e < 8; e += 2)
        *(float2*)&rows[row_of(e)][column_of(e)] = {n[e] * of_column(scales, e),
                                                    n[e + 1] * of_column(scales, e + 1)};
    float x[16];
    for (int j = 0; j < 16; ++j) x[j] = j == lane() % 16 ? own : 0.0f;
    __syncwarp();
#pragma unroll
    for (int i = 15; i > 0; --i)
#pragma unroll
        for (int j = 0; j < i; j += 4) {
            const float4 four = *(const float4*)&rows[i][j];
            const float entries[] = {four.x, four.y, four.z, four.w};
            for (int k = 0; k < 4; ++k)
                if (j + k < i) x[j + k] += x[i] * entries[k];
        }
    __syncwarp();
    for (int j = 0; j < 8; ++j) half_row[j] = lane() < 16 ? x[j] : x[8 + j];
}

// Warp w makes rows 16 w to 16 w + 15 of T and P. Products of blocks run in float16, which has
// three more bits than the bfloat16 of T; normalised keys keep every value near 1 or below.
// Without OUTPUT there is no P.
template <bool OUTPUT, class P>
INLINE void solve(Stage<P>& stage, int w, int barrier_id) {
    SolverScratch& scratch = stage.scratch;
    float kk[32], qk[32];
    wgmma_begin();
    for (int i = 0; i < 8; ++i) wgmma(kk, columns(stage.k, i), columns(stage.k, i), i > 0);
    if (OUTPUT)
        for (int i = 0; i < 8; ++i) wgmma(qk, columns(stage.q, i), columns(stage.k, i), i > 0);
    wgmma_commit();
    const float *log_decay = scratch.log_decay, *beta = scratch.beta;
    const float own[2] = {log_decay[16 * w + row_of(0)], log_decay[16 * w + row_of(2)]};
    const float own_beta[2] = {beta[16 * w + row_of(0)], beta[16 * w + row_of(2)]};
    float4 next = at_columns(log_decay);
    wgmma_wait<0>(), pin(kk);
    if (OUTPUT) pin(qk);

    float diagonal[8];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
        Block p = {}, p_low = {};
        if (j <= w) {
            const float4 earlier = next, earlier_beta = at_columns(beta + 16 * j);
            if (j < 3) next = at_columns(log_decay + 16 * (j + 1));
            float scores[8];
#pragma unroll
            for (int e = 0; e < 8; ++e) {
                const float gap = own[e / 2 % 2] - of_column(earlier, e);
                float decay = j < w || column_of(e) <= row_of(e) ? power_of_2(gap) : 0.0f;
                if (P::PASS == TRAINING) decay *= of_column(earlier_beta, e);
                diagonal[e] = -kk[8 * j + e] * decay;  // the last j leaves the diagonal block here
                scores[e] = OUTPUT ? qk[8 * j + e] * decay : 0.0f;
                if (P::PASS == BACKWARD) diagonal[e] *= own_beta[e / 2 % 2], scores[e] *= SCALE;
            }
            if (OUTPUT) p = to_bfloat16(scores);
            if (P::PARTS > 1) p_low = low_part(scores, p);
            if (j < w) store(block_at(scratch, w, j), to_half(diagonal));
        }
        if (OUTPUT) store(block_at(stage.p[0], w, j), p);
        if constexpr (P::PARTS > 1) store(block_at(stage.p[1], w, j), p_low);
    }

    // With D on the diagonal and N below it, T = (1 + U) D, where U = L + U L and L = D N. In this
    // form only four products wait for each other.
    float half_row[8], u[3][8] = {};
    invert_block<P::INFERS>(half_row, diagonal, beta + 16 * w, scratch.diagonal[w].rows);
    *block_at(scratch, w, w) = as_piece(to_half(half_row));
    __syncwarp();
    const Block inverse = load(block_at(scratch, w, w));
#pragma unroll
    for (int j = 0; j < 3; ++j)
        if (j < w) mma(u[j], inverse, load_flipped(block_at(scratch, w, j)));
    __syncwarp();
#pragma unroll
    for (int j = 0; j < 2; ++j)
        if (j < w && w < 3) store(block_at(scratch, w, j), to_half(u[j]));
    sync_warpgroup(barrier_id);

    Block t[4] = {}, t_low[4] = {};
#pragma unroll
    for (int i = 2; i >= 0; --i) {
        if (i >= w) continue;
        const Block left = to_half(u[i]);
#pragma unroll
        for (int j = i - 1; j >= 0; --j) mma(u[j], left, load_flipped(block_at(scratch, i, j)));
        float product[8] = {};
        mma(product, left, load_flipped(block_at(scratch, i, i)));
        t[i] = to_bfloat16(product);
        if (P::PARTS > 1) t_low[i] = low_part(product, t[i]);
    }
    sync_warpgroup(barrier_id);  // T takes the scratch's place
#pragma unroll
    for (int j = 0; j < 4; ++j)
        if (j != w) store(block_at(stage.t[0], w, j), t[j]);
    const Block on_diagonal = to_bfloat16(half_row);
    *block_at(stage.t[0], w, w) = as_piece(on_diagonal);
    if constexpr (P::PARTS > 1) {
#pragma unroll
        for (int j = 0; j < 4; ++j)
            if (j != w) store(block_at(stage.t[1], w, j), t_low[j]);
        *block_at(stage.t[1], w, w) = as_piece(low_part(half_row, on_diagonal));
    }
    fence_async();
}

template <class P>
INLINE void solve_sequence(Shared<P>& shared, Job job, int solver) {
    const int w = warp() % 4, first = first_solved<P>(job) + solver * P::CLUSTER;
    for (unsigned c = first; c < job.chunks; c += P::SOLVERS * P::CLUSTER) {
        auto& stage = shared.stages[c % P::STAGES];
        Control<P>& control = shared.controls[c % P::STAGES];
        // A wait must not be two rounds ahead of its barrier. With an odd number of stages it could
        // be, since the stage's previous chunk is the other solver's.
        if (P::STAGES % P::SOLVERS && c >= P::STAGES) await(control.scanned, c / P::STAGES - 1);
        await(control.loaded, c / P::STAGES);
        if (has_output<P>(job, c)) solve<true>(stage, w, 1 + solver);
        else solve<false>(stage, w, 1 + solver);
        if constexpr (P::CLUSTER > 1) {
            sync_warpgroup(1 + solver);
            const Tile& tile = w ? stage.p[0] : stage.t[0];
            if (w < 1 + has_output<P>(job, c) && lane() == 0)
                send(tile, control.solved, 1 - job.first_half);
        }
        arrive(control.solved);
    }
}
