// Three warps of `chunk_gradients` fetch its operands. The one for the gates also writes dg.
#pragma once

#include "gates.cuh"
#include "gradients_layout.cuh"

INLINE void fetch_values(Workspace& shared, const GradientArguments& args, int items) {
    for (int n = 0; n < items; ++n) {
        const Item item = find_item(args, n);
        Slot& slot = shared.slots[n % 2];
        SlotControl& control = shared.controls[n % 2];
        if (n >= 2) await(control.done, n / 2 - 1);
        if (lane() == 0) {
            arrive_expecting(control.loaded, 4 * sizeof(Tile) + sizeof(SavedErrors));
            fetch(slot.errors, args.errors[item.saved], control.loaded);
            for (int i = 0; i < 2; ++i) {
                const int column = item.head * DIM + 64 * i;
                fetch(slot.dout[i], args.dout, item.start, column, control.loaded);
                fetch(slot.derrors[i], args.derrors, item.start, column, control.loaded);
            }
        }
        __syncwarp();
    }
}

INLINE void fetch_states_and_keys(Workspace& shared, const GradientArguments& args, int items) {
    for (int n = 0; n < items; ++n) {
        const Item item = find_item(args, n);
        if (n > 0) await(shared.states_done, n - 1);
        if (lane() == 0) {
            arrive_expecting(shared.states_loaded, 2 * sizeof(SavedState));
            fetch(shared.state, args.states[item.saved], shared.states_loaded);
            fetch(shared.dstate, args.dstates[item.saved], shared.states_loaded);
        }
        __syncwarp();
        if (n % args.group) continue;
        if (n > 0) await(shared.keys_done, n / args.group - 1);
        if (lane() == 0) {
            arrive_expecting(shared.keys_loaded, 4 * sizeof(Tile));
            for (int i = 0; i < 2; ++i) {
                const int column = item.key_head * DIM + 64 * i;
                fetch(shared.q[i], args.q, item.start, column, shared.keys_loaded);
                fetch(shared.k[i], args.k, item.start, column, shared.keys_loaded);
            }
        }
        __syncwarp();
    }
}

// A token's g is part of G at that token and at every later one of its chunk, and of G_last.
INLINE void write_dg(const SlotControl& control, float* dg, int heads) {
    const int t = 2 * lane();
    const float first = control.dlog_by_q[t] + control.dlog_by_k[t];
    const float second = control.dlog_by_q[t + 1] + control.dlog_by_k[t + 1];
    float sum = first + second;
    for (int distance = 1; distance < 32; distance *= 2) {
        const float later = __shfl_down_sync(~0u, sum, distance);
        if (lane() + distance < 32) sum += later;
    }
    for (const float part : control.dlog_total) sum += part;
    const Item item = control.item;
    float* place = dg + (item.start + t) * heads + item.head;
    if (item.start + t < item.end) place[0] = sum;
    if (item.start + t + 1 < item.end) place[heads] = sum - first;
}

INLINE void exchange_gates(Workspace& shared, const GradientArguments& args, int items) {
    const int heads = args.key_heads * args.group;
    for (int n = 0; n < items + 2; ++n) {
        const Item item = n < items ? find_item(args, n) : Item{};
        const float2 beta = read_gates(args.beta, heads, item.head, item.start, item.end);
        const LogDecay sums = sum_gates(read_gates(args.g, heads, item.head, item.start, item.end));
        SlotControl& control = shared.controls[n % 2];
        if (n >= 2) {
            await(control.done, n / 2 - 1);
            write_dg(control, args.dg, heads);
            __syncwarp();
        }
        if (n >= items) continue;
        for (int i = 0; i < 2; ++i) {
            const int t = 2 * lane() + i;
            control.log_decay[t] = item.start + t < item.end ? sums.own[i] : LOG_OF_ZERO;
            control.beta[t] = i ? beta.y : beta.x;
        }
        if (lane() == 0) control.item = item, control.log_total = sums.total;
        arrive(control.loaded);
    }
}
