// Scanners keep the state S in registers:  Eᵀ = (Vᵀ − S Kᵀ e^G) Tᵀ
//                                          Oᵀ = S Qᵀ e^G + Eᵀ Pᵀ
//                                          S  = e^G_last S + Eᵀ e^(G_last − G) K
//
// Written transposed like this, each product's result is the next one's left operand, which the
// tensor cores take from registers. So the chain from state to state never touches memory.
#pragma once

#include "layout.cuh"

// One chunk. Rows are value channels, and the columns of `e` and `o` are tokens. The first products
// need only q and k, so they start while the solver is still at work.
template <int SCANNERS>
INLINE void scan(float (&state)[64], Stage<SCANNERS>& stage, Control& control, Tile& v, int w,
                 int round) {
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
    constexpr bool LONE = SCANNERS == 1;
    await(control.loaded, round);
    for (int i = 0; i < 8; ++i) s[i] = to_bfloat16(state + 8 * i);
    wgmma_begin();
    for (int i = 0; i < 8; ++i) wgmma(e, s[i], columns(stage.k, i), i > 0);
    wgmma_commit();
    if (LONE) load_inputs();
    wgmma_begin();
    for (int i = 0; i < 8; ++i) wgmma(o, s[i], columns(stage.q, i), i > 0);
    wgmma_commit();
    const float total_decay = control.from_start[CHUNK - 1];
    for (float& value : state) value *= total_decay;
    pin(state);

    wgmma_wait<LONE>(), pin(e);
    if (!LONE) load_inputs();
#pragma unroll
    for (int j = 0; j < 4; ++j) {
        float error[8];
        for (int i = 0; i < 8; ++i) {
            const uint32_t pair = values[j].pairs[i / 2];
            const float value = __uint_as_float(i % 2 ? pair & 0xffff0000 : pair << 16);
            error[i] = value - e[8 * j + i] * of_column(from_start[j], i);
        }
        left[j] = to_bfloat16(error);
    }
    wgmma_begin();
    for (int j = 0; j < 4; ++j) wgmma(e, left[j], columns(&stage.t, j), j > 0);
    wgmma_commit();

    wgmma_wait<1>(), pin(o);
    for (int i = 0; i < 32; ++i) o[i] *= of_column(from_start[i / 8], i);
    pin(o);
    for (int j = 0; j < 4; ++j) to_end[j] = at_columns(control.to_end + 16 * j);

    wgmma_wait<0>(), pin(e);
    for (int j = 0; j < 4; ++j) left[j] = to_bfloat16(e + 8 * j);
    wgmma_begin();
    for (int j = 0; j < 4; ++j) wgmma(o, left[j], columns(&stage.p, j), true);
    wgmma_commit();
#pragma unroll
    for (int j = 0; j < 4; ++j) {
        float scaled[8];
        for (int i = 0; i < 8; ++i) scaled[i] = e[8 * j + i] * of_column(to_end[j], i);
        decayed[j] = to_bfloat16(scaled);
    }
    wgmma_begin();
    for (int j = 0; j < 4; ++j) wgmma_wide(state, decayed[j], rows(stage.k, j));
    wgmma_commit();

    wgmma_wait<1>(), pin(o);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
        float scaled[8];
        for (int i = 0; i < 8; ++i) scaled[i] = o[8 * j + i] * SCALE;
        store_flipped(transposed_block_at(v, w, j), to_bfloat16(scaled));
    }
    fence_async();
    wgmma_wait<0>(), pin(state);
}

template <int SCANNERS>
INLINE void scan_sequence(Shared<SCANNERS>& shared, const Arguments& args, Job job, int scanner) {
    constexpr int STAGES = Plan<SCANNERS>::STAGES;
    const int w = warp() % 4, first_row = (job.first_half + scanner) * 64 + 16 * w;
    const int first = ((job.sequence * args.heads + job.head) * DIM + first_row) * DIM;
    float state[64];
    for (int e = 0; e < 64; e += 2) {
        const float2 pair =
            *(const float2*)&args.initial_state[first + row_of(e) * DIM + column_of(e)];
        state[e] = pair.x, state[e + 1] = pair.y;
    }
    for (unsigned c = 0; c < job.chunks; ++c) {
        auto& stage = shared.stages[c % STAGES];
        Control& control = shared.controls[c % STAGES];
        scan(state, stage, control, stage.v[scanner], w, c / STAGES);
        arrive(control.scanned);
        if constexpr (Plan<SCANNERS>::BLOCKS > 1) {
            __syncwarp();
            if (!solves<SCANNERS>(job, c) && lane() == 0)
                arrive(control.scanned_there, 1 - job.first_half);
        }
    }
    for (int e = 0; e < 64; e += 2)
        *(float2*)&args.final_state[first + row_of(e) * DIM + column_of(e)] =
            {state[e], state[e + 1]};
}
