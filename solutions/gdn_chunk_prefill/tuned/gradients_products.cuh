// Two warpgroups of `chunk_gradients` compute an item's gradients from what the scans saved: the
// state S before the chunk, the gradient D of the one after it, the errors E and their gradient F.
//
//     dP = SCALE (dO Eᵀ ⊙ Γ) beta         dN = −beta tril(F Eᵀ ⊙ Γ, −1) beta
//     dQ = SCALE e^G dO S + dP K          dV = beta F          dbeta = diag(F Eᵀ)
//     dK = as_reader + as_writer          as_reader = −beta e^G F S + dN K
//                                         as_writer = beta e^(G_last − G) E D + dPᵀ Q + dNᵀ K
//
// A token reads the state with e^G q and e^G k, and writes to it with e^−G k. So the gradient of
// its G is q · dq + k · (as_reader − as_writer), which takes no further matrix product.
// Where queries and keys are nearly parallel, dP and dN cancel in it, so each is kept in two parts.
#pragma once

#include "gradients_layout.cuh"

// A thread has parts of two rows of a product, and so of two tokens.
INLINE int own_token(int w, int i) { return 16 * w + row_of(2 * i); }

INLINE void scale_rows(float (&x)[64], const float (&factors)[2]) {
    for (int e = 0; e < 64; ++e) x[e] *= factors[e / 2 % 2];
}

// Adds this thread's part of each row's dot product with the same row of two tiles.
INLINE void dot_rows(float (&sums)[2], const float (&x)[64], Tile* tiles, int w) {
#pragma unroll
    for (int j = 0; j < 8; ++j) {
        const Block other = load(block_at(tiles[j / 4], w, j % 4));
        for (int e = 0; e < 8; ++e) sums[e / 2 % 2] += x[8 * j + e] * float_of(other, e);
    }
}

template <int LANES>
INLINE float sum_over(float x) {
    for (int distance = 1; distance < LANES; distance *= 2) x += __shfl_xor_sync(~0u, x, distance);
    return x;
}

INLINE void store_row_sums(float* by_token, const float (&parts)[2], int w) {
    for (int i = 0; i < 2; ++i) {
        const float sum = sum_over<4>(parts[i]);
        if (lane() % 4 == 0) by_token[own_token(w, i)] = sum;
    }
}

// A warp writes its 16 rows of two tiles to one head of a tensor, each piece through `convert`.
template <class Convert>
INLINE void write_rows(uint4* tensor, int heads, int head, Item item, Tile* tiles, int w,
                       Convert convert) {
    const int index = lane() % 16;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
        const int row = 16 * w + 2 * i + lane() / 16;
        const uint4 value = convert(*piece(tiles[index / 8], row, index % 8), row);
        if (item.start + row < item.end)
            tensor[(size_t(item.start + row) * heads + head) * (DIM / 8) + index] = value;
    }
}

// Writes dq or dk by way of two tiles, which only this warpgroup's products have still been using.
INLINE void write_sum(uint4* tensor, int key_heads, Item item, const float (&sum)[64], Tile* tiles,
                      int w, int barrier_id) {
    sync_warpgroup(barrier_id);
#pragma unroll
    for (int j = 0; j < 8; ++j) store(block_at(tiles[j / 4], w, j % 4), to_bfloat16(sum + 8 * j));
    fence_async();
    __syncwarp();
    write_rows(tensor, key_heads, item.key_head, item, tiles, w, [](uint4 x, int) { return x; });
}

INLINE void store_parts(Tile (&parts)[2], int w, int j, const float* x) {
    const Block high = to_bfloat16(x);
    store(block_at(parts[0], w, j), high);
    store(block_at(parts[1], w, j), low_part(x, high));
}

// dP, dN and dbeta of item n.
INLINE void score(Workspace& shared, const GradientArguments& args, unsigned n, int w) {
    Slot& slot = shared.slots[n % 2];
    SlotControl& control = shared.controls[n % 2];
    float dp[32], dn[32];
    wgmma_begin();
    for (int i = 0; i < 8; ++i)
        wgmma<BY_ROWS>(dp, columns(slot.dout, i), rows(slot.errors, i), i > 0);
    for (int i = 0; i < 8; ++i)
        wgmma<BY_ROWS>(dn, columns(slot.derrors, i), rows(slot.errors, i), i > 0);
    wgmma_commit();
    float log_decay[2], beta[2], dbeta[2] = {};
    for (int i = 0; i < 2; ++i)
        log_decay[i] = control.log_decay[own_token(w, i)], beta[i] = control.beta[own_token(w, i)];
    wgmma_wait<0>(), pin(dp), pin(dn);
    if (n > 0) await(shared.controls[(n - 1) % 2].done, (n - 1) / 2);  // with its dP and dN

#pragma unroll
    for (int j = 0; j < 4; ++j) {
        const float4 earlier = at_columns(control.log_decay + 16 * j);
        const float4 earlier_beta = at_columns(control.beta + 16 * j);
#pragma unroll
        for (int e = 0; e < 8; ++e) {
            const int i = e / 2 % 2, distance = own_token(w, i) - 16 * j - column_of(e);
            const float decay = power_of_2(log_decay[i] - of_column(earlier, e));
            const float weight = decay * of_column(earlier_beta, e);
            if (distance == 0) dbeta[i] = dn[8 * j + e];
            dp[8 * j + e] = distance >= 0 ? SCALE * weight * dp[8 * j + e] : 0.0f;
            dn[8 * j + e] = distance > 0 ? -beta[i] * weight * dn[8 * j + e] : 0.0f;
        }
        store_parts(shared.dp, w, j, dp + 8 * j);
        store_parts(shared.dn, w, j, dn + 8 * j);
    }
    fence_async();
    arrive(control.scored);

    const Item item = control.item;
    for (int i = 0; i < 2; ++i) {
        const int t = item.start + own_token(w, i);
        const bool on_diagonal = lane() % 4 == lane() / 8;
        if (on_diagonal && t < item.end)
            args.dbeta[t * args.key_heads * args.group + item.head] = dbeta[i];
    }
}

INLINE void query_gradients(Workspace& shared, const GradientArguments& args, int pair, int w) {
    float dq[64] = {};
    for (int member = 0; member < args.group; ++member) {
        const unsigned n = pair * args.group + member;
        Slot& slot = shared.slots[n % 2];
        SlotControl& control = shared.controls[n % 2];
        await(control.loaded, n / 2);
        score(shared, args, n, w);

        float own[64], factors[2], dlog[2] = {};
        await(shared.states_loaded, n);
        wgmma_begin();
        for (int i = 0; i < 8; ++i)
            wgmma_wide<BY_COLUMNS>(own, columns(slot.dout, i), rows(shared.state, i), i > 0);
        wgmma_commit();
        for (int i = 0; i < 2; ++i)
            factors[i] = SCALE * power_of_2(control.log_decay[own_token(w, i)]);
        wgmma_wait<0>(), pin(own);
        arrive(shared.states_done);
        scale_rows(own, factors);

        await(control.scored, n / 2), await(shared.keys_loaded, pair);
        pin(own), wgmma_begin();
        for (const Tile& dp : shared.dp)
            for (int j = 0; j < 4; ++j)
                wgmma_wide<BY_COLUMNS>(own, columns(&dp, j), rows(shared.k, j), true);
        wgmma_commit();
        wgmma_wait<0>(), pin(own);
        dot_rows(dlog, own, shared.q, w);
        store_row_sums(control.dlog_by_q, dlog, w);
        for (int e = 0; e < 64; ++e) dq[e] += own[e];

        if (member == args.group - 1) {
            arrive(shared.keys_done);
            write_sum(args.dq, args.key_heads, control.item, dq, slot.dout, w, 1);
        }
        arrive(control.done);
    }
}

INLINE void write_dv(Slot& slot, const SlotControl& control, const GradientArguments& args, int w) {
    const auto times_beta = [&](uint4 derrors, int row) {
        float dv[8];
        for (int e = 0; e < 8; ++e) dv[e] = control.beta[row] * float_of(as_block(derrors), e);
        return as_piece(to_bfloat16(dv));
    };
    const Item item = control.item;
    write_rows(args.dv, args.key_heads * args.group, item.head, item, slot.derrors, w, times_beta);
}

// This thread's part of the sum of S ⊙ D.
INLINE float dot_states(const Workspace& shared) {
    const uint4 *state = (const uint4*)&shared.state, *dstate = (const uint4*)&shared.dstate;
    float sums[2] = {};
#pragma unroll 2
    for (int i = 0; i < DIM * DIM / 8; i += 128) {
        const Block s = as_block(state[i + threadIdx.x % 128]);
        const Block d = as_block(dstate[i + threadIdx.x % 128]);
        for (int e = 0; e < 8; ++e) sums[e % 2] += float_of(s, e) * float_of(d, e);
    }
    return sums[0] + sums[1];
}

INLINE void key_gradients(Workspace& shared, const GradientArguments& args, int pair, int w) {
    float dk[64] = {};
    for (int member = 0; member < args.group; ++member) {
        const unsigned n = pair * args.group + member;
        Slot& slot = shared.slots[n % 2];
        SlotControl& control = shared.controls[n % 2];
        await(control.loaded, n / 2);
        write_dv(slot, control, args, w);

        float as_reader[64], as_writer[64];
        await(shared.states_loaded, n);
        wgmma_begin();
        for (int i = 0; i < 8; ++i)
            wgmma_wide<BY_ROWS>(as_writer, rows(slot.errors, i), rows(shared.dstate, i), i > 0);
        for (int i = 0; i < 8; ++i) {
            const uint64_t derrors = columns(slot.derrors, i);
            wgmma_wide<BY_COLUMNS>(as_reader, derrors, rows(shared.state, i), i > 0);
        }
        wgmma_commit();
        float dlog_total[2] = {power_of_2(control.log_total) * dot_states(shared), 0.0f};
        wgmma_wait<0>(), pin(as_reader), pin(as_writer);
        arrive(shared.states_done);

        float from_start[2], to_end[2];
        for (int i = 0; i < 2; ++i) {
            const float log_decay = control.log_decay[own_token(w, i)];
            const float beta = control.beta[own_token(w, i)];
            from_start[i] = -beta * power_of_2(log_decay);
            to_end[i] = beta * power_of_2(fminf(control.log_total - log_decay, 0.0f));
        }
        scale_rows(as_reader, from_start), scale_rows(as_writer, to_end);
        await(shared.keys_loaded, pair);
        dot_rows(dlog_total, as_writer, shared.k, w);

        await(control.scored, n / 2);
        pin(as_reader), pin(as_writer), wgmma_begin();
#pragma unroll
        for (int part = 0; part < 2; ++part) {
            const Tile *dp = shared.dp + part, *dn = shared.dn + part;
            for (int j = 0; j < 4; ++j) {
                wgmma_wide<BY_COLUMNS>(as_reader, columns(dn, j), rows(shared.k, j), true);
                wgmma_wide<BY_ROWS>(as_writer, rows(dp, j), rows(shared.q, j), true);
                wgmma_wide<BY_ROWS>(as_writer, rows(dn, j), rows(shared.k, j), true);
            }
        }
        wgmma_commit();
        const float of_warp = sum_over<32>(dlog_total[0] + dlog_total[1]);
        if (lane() == 0) control.dlog_total[w] = of_warp;
        wgmma_wait<0>(), pin(as_reader), pin(as_writer);

        float difference[64], dlog[2] = {};
        for (int e = 0; e < 64; ++e) {
            dk[e] += as_reader[e] + as_writer[e];
            difference[e] = as_reader[e] - as_writer[e];
        }
        dot_rows(dlog, difference, shared.k, w);
        store_row_sums(control.dlog_by_k, dlog, w);

        if (member == args.group - 1) {
            arrive(shared.keys_done);
            write_sum(args.dk, args.key_heads, control.item, dk, slot.derrors, w, 2);
        }
        arrive(control.done);
    }
}
