// Solvers do all that needs no state. With N = tril(K Kᵀ ⊙ Γ, −1):
//
//     INFERENCE  T = (1/beta + N)⁻¹    P = Q Kᵀ ⊙ Γ
//     TRAINING   T = (1 + N beta)⁻¹    P = (Q Kᵀ ⊙ Γ) beta
//     BACKWARD   T = (1 + beta N)⁻¹    P = SCALE Q Kᵀ ⊙ Γ
//
// The last two leave a factor beta out of T, so that beta's gradient needs no division.
#pragma once

#include "layout.cuh"

// Where this lane's rows of the blocks (w, j) and (j, w) lie in any tile, the latter transposed.
struct Places {
    int across, down;  // in bytes, for j = 0

    // The shuffles keep the compiler from computing these again at each use.
    INLINE Places(Tile& tile, int w) {
        const auto bytes = [&](uint4* row) {
            return __shfl_sync(~0u, int((char*)row - (char*)&tile), lane());
        };
        across = bytes(block_at(tile, w, 0)), down = bytes(transposed_block_at(tile, w, 0));
    }
    INLINE uint4* in_row(Tile& tile, int j) const {
        return (uint4*)((char*)&tile + (across ^ 32 * j));
    }
    INLINE uint4* in_column(Tile& tile, int j) const {
        return (uint4*)((char*)&tile + down + j * sizeof(Tile) / 4);
    }
};

// Writes block (j, w) of P, from its transpose.
template <class P>
INLINE void put_scores(Stage<P>& stage, Places at, int j, float (&scores)[8], const float* beta) {
    for (int e = 0; e < 8; ++e) {
        if (P::PASS == TRAINING) scores[e] *= beta[e / 2 % 2];
        if (P::PASS == BACKWARD) scores[e] *= SCALE;
    }
    const Block high = to_bfloat16(scores);
    store_flipped(at.in_column(stage.p[0], j), high);
    if constexpr (P::PARTS > 1) store_flipped(at.in_column(stage.p[1], j), low_part(scores, high));
}

// Warp w has the keys 16 w to 16 w + 15, and their products with all keys and all queries. Earlier
// keys give its blocks of N and later queries those of Pᵀ, so all warps have the same number.
template <bool OUTPUT, class P>
INLINE void form_blocks(Stage<P>& stage, int w, Places at) {
    SolverScratch& scratch = stage.scratch;
    float products[OUTPUT ? 64 : 32];
    const float *kk = products, *kq = products + 32;
    wgmma_begin();
    for (int i = 0; i < 8; ++i) {
        const uint64_t keys = columns(stage.k(), i);
        if constexpr (OUTPUT) wgmma_wide<BY_COLUMNS, BY_COLUMNS>(products, keys, keys, i > 0);
        else wgmma(products, keys, keys, i > 0);
    }
    wgmma_commit();
    const float *log_decay = scratch.log_decay, *beta = scratch.beta;
    const float own[2] = {log_decay[16 * w + row_of(0)], log_decay[16 * w + row_of(2)]};
    const float own_beta[2] = {beta[16 * w + row_of(0)], beta[16 * w + row_of(2)]};
    float4 others[4];
    for (int j = 0; j < 4; ++j) others[j] = at_columns(log_decay + 16 * j);
    wgmma_wait<0>(), pin(products);

#pragma unroll
    for (int j = 0; j < 4; ++j) {
        if (j > w && !OUTPUT) continue;
        float decays[8], n[8];
        for (int e = 0; e < 8; ++e)
            decays[e] = power_of_2(-fabsf(own[e / 2 % 2] - of_column(others[j], e)));
        const auto weigh_keys = [&](bool by_row) {
            const float4 earlier_beta = at_columns(beta + 16 * j);
            for (int e = 0; e < 8; ++e) {
                n[e] = -kk[8 * j + e] * decays[e];
                if (P::PASS == TRAINING) n[e] *= of_column(earlier_beta, e);
                else if (by_row) n[e] *= own_beta[e / 2 % 2];
            }
        };
        if (j < w) {
            weigh_keys(P::PASS == BACKWARD);
            store(block_at(scratch, w, j), to_half(n));
            continue;
        }
        if (j == w) {  // The diagonal has a block of each.
            weigh_keys(true);
            put_quarters(scratch.diagonal[j].quarters, n);
            for (int e = 0; e < 8; ++e)
                if (e / 2 == 1 || (e / 2 != 2 && column_of(e % 2) < row_of(0))) decays[e] = 0.0f;
        }
        if constexpr (OUTPUT) {
            for (int e = 0; e < 8; ++e) decays[e] *= kq[8 * j + e];
            put_scores(stage, at, j, decays, own_beta);
        }
    }
}

// Warp w makes rows 16 w to 16 w + 15 of T. Products of blocks run in float16, which has three more
// bits than the bfloat16 of T; normalised keys keep every value near 1 or below. Without OUTPUT
// there is no P.
template <bool OUTPUT, class P>
INLINE void solve(Stage<P>& stage, int w, Places at, int barrier_id) {
    SolverScratch& scratch = stage.scratch;
    form_blocks<OUTPUT>(stage, w, at);
    const float4 column_beta = at_columns(scratch.beta + 16 * w);
    Block below[3] = {};
    __syncwarp();
#pragma unroll
    for (int j = 0; j < 3; ++j)
        if (j < w) below[j] = load_flipped(block_at(scratch, w, j));

    // With D on the diagonal and N below it, T = (1 + U) D, where U = L + U L and L = D N. In this
    // form only four products wait for each other.
    float diagonal[8], u[3][8] = {};
    invert_block(diagonal, scratch.diagonal[w].quarters);
    if (P::INFERS)
        for (int e : {0, 1, 2, 3, 6, 7}) diagonal[e] *= of_column(column_beta, e);
    const Block inverse = to_half(diagonal);
    store(block_at(scratch, w, w), inverse);
#pragma unroll
    for (int j = 0; j < 3; ++j) mma(u[j], inverse, below[j]);
#pragma unroll
    for (int j = 0; j < 2; ++j)
        if (j < w && w < 3) store(block_at(scratch, w, j), to_half(u[j]));
    sync_warpgroup(barrier_id);

    // A warp's blocks of U past its own row are zero, so it needs no branch between the products.
    Block t[4] = {}, t_low[4] = {};
    if (w > 0) {
        Block known[3][3];
#pragma unroll
        for (int i = 2; i >= 0; --i)
#pragma unroll
            for (int j = i; j >= 0; --j) known[i][j] = load_flipped(block_at(scratch, i, j));
#pragma unroll
        for (int i = 2; i >= 0; --i) {
            const Block left = to_half(u[i]);
#pragma unroll
            for (int j = i - 1; j >= 0; --j) mma(u[j], left, known[i][j]);
            float product[8] = {};
            mma(product, left, known[i][i]);
            t[i] = to_bfloat16(product);
            if (P::PARTS > 1) t_low[i] = low_part(product, t[i]);
        }
    }
#pragma unroll
    for (int j = 1; j < 4; ++j)
        if (OUTPUT && j > w)
            for (Tile& p : stage.p) *at.in_row(p, j) = {};
    sync_warpgroup(barrier_id);  // T takes the scratch's place
#pragma unroll
    for (int j = 0; j < 4; ++j)
        if (j != w) store(at.in_row(stage.t[0], j), t[j]);
    const Block on_diagonal = to_bfloat16(diagonal);
    store(at.in_row(stage.t[0], w), on_diagonal);
    if constexpr (P::PARTS > 1) {
#pragma unroll
        for (int j = 0; j < 4; ++j)
            if (j != w) store(at.in_row(stage.t[1], j), t_low[j]);
        store(at.in_row(stage.t[1], w), low_part(diagonal, on_diagonal));
    }
    fence_async();
}

template <class P>
INLINE void solve_sequence(Shared<P>& shared, Job job, int solver) {
    const int w = warp() % 4, first = first_solved<P>(job) + solver * P::CLUSTER;
    const Places at(shared.stages[0].p[0], w);
    for (unsigned c = first; c < job.chunks; c += P::SOLVERS * P::CLUSTER) {
        auto& stage = shared.stages[c % P::STAGES];
        Control<P>& control = shared.controls[c % P::STAGES];
        // A wait must not be two rounds ahead of its barrier. With an odd number of stages it could
        // be, since the stage's previous chunk is the other solver's.
        if (P::STAGES % P::SOLVERS && c >= P::STAGES) await(control.scanned, c / P::STAGES - 1);
        await(control.loaded, c / P::STAGES);
        if (has_output<P>(job, c)) solve<true>(stage, w, at, 1 + solver);
        else solve<false>(stage, w, at, 1 + solver);
        if constexpr (P::CLUSTER > 1) {
            sync_warpgroup(1 + solver);
            const Tile& tile = w ? stage.p[0] : stage.t[0];
            if (w < 1 + has_output<P>(job, c) && lane() == 0)
                send(tile, control.solved, 1 - job.first_half);
        }
        arrive(control.solved);
    }
}
