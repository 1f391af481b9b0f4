// Scanners keep the state S in registers:  Eᵀ = (Vᵀ − S Kᵀ e^G) Tᵀ
//                                          Oᵀ = S Qᵀ e^G + Eᵀ Pᵀ
//                                          S  = e^G_last S + Eᵀ e^(G_last − G) K
//
// Written transposed like this, each product's result is the next one's left operand, which the
// tensor cores take from registers. So the chain from state to state never touches memory.
//
// In TRAINING, E holds each token's error without its beta, which P and the last factor have.
#pragma once

#include "layout.cuh"

// One chunk. Rows are value channels, and the columns of `e` and `o` are tokens. The first products
// need only q and k, so they start while the solver is still at work. Without OUTPUT, only the
// state is carried. The mover of `v` fences the output's stores before it writes them out.
template <bool OUTPUT, class P>
INLINE void scan(float (&state)[64], Stage<P>& stage, Control<P>& control, Tile& v, int w,
                 int round, const Arguments& args, SavedAt at) {
    float e[32], o[32];
    Block s[8], values[4], left[4], decayed[4];
    float4 from_start[4], to_end[4];
    const auto load_inputs = [&] {
        await(control.solved, round);
#pragma unroll
        for (int j = 0; j < 4; ++j) {
            values[j] = load_flipped(transposed_block_at(v, w, j));
            from_start[j] = at_columns(control.from_start + 16 * j);
        }
    };

    // Only a lone scanner has the registers to go on while `s` is in use.
    constexpr bool LONE = P::SCANNERS == 1;
    await(control.loaded, round);
    for (int i = 0; i < 8; ++i) s[i] = to_bfloat16(state + 8 * i);
    wgmma_begin();
    for (int i = 0; i < 8; ++i) wgmma(e, s[i], columns(stage.k(), i), i > 0);
    wgmma_commit();
    if (LONE) load_inputs();
    if (OUTPUT) {
        wgmma_begin();
        for (int i = 0; i < 8; ++i) wgmma(o, s[i], columns(stage.q(), i), i > 0);
        wgmma_commit();
    }
    if (P::PASS == TRAINING) save(args.states[at.chunk].blocks[at.row], s);
    const float total_decay = control.from_start[CHUNK - 1];
    for (float& value : state) value *= total_decay;
    pin(state);

    wgmma_wait<LONE && OUTPUT>(), pin(e);
    if (!LONE) load_inputs();
#pragma unroll
    for (int j = 0; j < 4; ++j) {
        float error[8];
        for (int i = 0; i < 8; ++i)
            error[i] = float_of(values[j], i) - e[8 * j + i] * of_column(from_start[j], i);
        left[j] = to_bfloat16(error);
    }
    wgmma_begin();
    for (int j = 0; j < 4; ++j) wgmma(e, left[j], columns(stage.t, j), j > 0);
    wgmma_commit();

    if (OUTPUT) {
        wgmma_wait<1>(), pin(o);
        for (int i = 0; i < 32; ++i) o[i] *= of_column(from_start[i / 8], i);
        pin(o);
    }
    for (int j = 0; j < 4; ++j) to_end[j] = at_columns(control.to_end + 16 * j);

    wgmma_wait<0>(), pin(e);
    if (OUTPUT) {
        for (int j = 0; j < 4; ++j) left[j] = to_bfloat16(e + 8 * j);
        wgmma_begin();
        for (int j = 0; j < 4; ++j) wgmma(o, left[j], columns(stage.p, j), true);
        wgmma_commit();
    }
#pragma unroll
    for (int j = 0; j < 4; ++j) {
        float scaled[8];
        for (int i = 0; i < 8; ++i) scaled[i] = e[8 * j + i] * of_column(to_end[j], i);
        decayed[j] = to_bfloat16(scaled);
    }
    wgmma_begin();
    for (int j = 0; j < 4; ++j) wgmma_wide(state, decayed[j], rows(stage.k(), j));
    wgmma_commit();

    if (OUTPUT) {
        wgmma_wait<1>(), pin(o);
#pragma unroll
        for (int j = 0; j < 4; ++j) {
            float scaled[8];
            for (int i = 0; i < 8; ++i) scaled[i] = o[8 * j + i] * SCALE;
            store_flipped(transposed_block_at(v, w, j), to_bfloat16(scaled));
        }
    }
    if (P::PASS == TRAINING) save(args.errors[at.chunk].blocks[at.row], left);
    wgmma_wait<0>(), pin(state);
}
