// In BACKWARD, scanners keep the state's gradient D in registers, and go from the last chunk to the
// first. F is the gradient of the errors, and beta F that of v:
//
//     Fᵀ = (D Kᵀ e^(G_last − G) + dOᵀ P) T
//     D  = e^G_last D + dOᵀ SCALE e^G Q − Fᵀ beta e^G K
//
// Where keys are nearly parallel, neighbouring tokens get nearly the same sum, and T cancels it.
// What remains can be hundreds of times smaller, so the operands that lead to F, and from F back
// to D, have a high and a low part.
#pragma once

#include "layout.cuh"

// One chunk. Rows are value channels, and the columns of `f` are tokens. Fᵀ replaces `dout`.
template <class P>
INLINE void scan_backwards(float (&dstate)[64], Stage<P>& stage, Control<P>& control, Tile& dout,
                           int w, int round, const Arguments& args, SavedAt at) {
    float f[32];
    Block high[8], low[8], incoming[4], decayed[4];

    await(control.loaded, round);
    for (int i = 0; i < 8; ++i) high[i] = to_bfloat16(dstate + 8 * i);
    wgmma_begin();
    for (int i = 0; i < 8; ++i) wgmma(f, high[i], columns(stage.k(), i), i > 0);
    wgmma_commit();
    for (int i = 0; i < 8; ++i) low[i] = low_part(dstate + 8 * i, high[i]);
    wgmma_begin();
    for (int i = 0; i < 8; ++i) wgmma(f, low[i], columns(stage.k(), i), true);
    wgmma_commit();
    save(args.states[at.chunk].blocks[at.row], high);
    const float decay_of_chunk = control.total_decay;
    for (float& value : dstate) value *= decay_of_chunk;
    pin(dstate);

    await(control.solved, round);
    for (int j = 0; j < 4; ++j) incoming[j] = load_flipped(transposed_block_at(dout, w, j));
    wgmma_wait<0>(), pin(f);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
        const float4 to_end = at_columns(control.to_end + 16 * j);
        for (int i = 0; i < 8; ++i) f[8 * j + i] *= of_column(to_end, i);
    }
    pin(f), wgmma_begin();
    for (const Tile& p : stage.p)
        for (int j = 0; j < 4; ++j) wgmma<BY_ROWS>(f, incoming[j], rows(&p, j), true);
    wgmma_commit();
#pragma unroll
    for (int j = 0; j < 4; ++j) {
        const float4 factors = at_columns(control.of_output + 16 * j);
        float scaled[8];
        for (int i = 0; i < 8; ++i) scaled[i] = float_of(incoming[j], i) * of_column(factors, i);
        decayed[j] = to_bfloat16(scaled);
    }
    wgmma_begin();
    for (int j = 0; j < 4; ++j) wgmma_wide(dstate, decayed[j], rows(stage.q(), j));
    wgmma_commit();

    wgmma_wait<1>(), pin(f);
    for (int j = 0; j < 4; ++j) high[j] = to_bfloat16(f + 8 * j);
    for (int j = 0; j < 4; ++j) low[j] = low_part(f + 8 * j, high[j]);
    wgmma_begin();
    for (int j = 0; j < 4; ++j) wgmma<BY_ROWS>(f, low[j], rows(&stage.t[0], j), j > 0);
    for (int j = 0; j < 4; ++j) wgmma<BY_ROWS>(f, high[j], rows(&stage.t[1], j), true);
    for (int j = 0; j < 4; ++j) wgmma<BY_ROWS>(f, high[j], rows(&stage.t[0], j), true);
    wgmma_commit();
    float4 of_error[4];
    for (int j = 0; j < 4; ++j) of_error[j] = at_columns(control.of_error + 16 * j);

    // Each quarter's products run while the next one is split.
    wgmma_wait<0>(), pin(f), pin(dstate);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
        float scaled[8];
        for (int i = 0; i < 8; ++i) scaled[i] = f[8 * j + i] * of_column(of_error[j], i);
        high[j] = to_bfloat16(scaled), low[j] = low_part(scaled, high[j]);
        wgmma_begin();
        wgmma_wide(dstate, high[j], rows(stage.k(), j));
        wgmma_wide(dstate, low[j], rows(stage.k(), j));
        wgmma_commit();
    }
    for (int j = 0; j < 4; ++j)
        store_flipped(transposed_block_at(dout, w, j), to_bfloat16(f + 8 * j));
    fence_async();
    wgmma_wait<0>(), pin(dstate);
}
