// The shared memory of the kernel `chunk_gradients`, and the order of its work.
#pragma once

#include "saved.cuh"

// An item is one chunk of one value head. A block takes all value heads of a key head in a row, so
// that their dq and dk add up in registers.
struct Item {
    int key_head, head;
    int start, end;  // the chunk's first token, and the sequence's end
    int saved;       // its place among the saved matrices
};

// Two items have a slot at a time.
struct Slot {
    Tile dout[2], derrors[2];  // dq and dk replace them on their way out
    SavedErrors errors;
};

struct SlotControl {
    float log_decay[CHUNK], beta[CHUNK];
    float dlog_by_q[CHUNK], dlog_by_k[CHUNK];  // two parts of the gradient of G
    float dlog_total[4];                       // each warp's part of that of G_last
    float log_total;
    Item item;
    uint64_t loaded, scored, done;  // barriers
};

// The states are needed only early in an item and the keys only late, so one place for each leaves
// time to fetch the next.
struct Workspace {
    Slot slots[2];
    SavedState state, dstate;
    Tile q[2], k[2];
    Tile dp[2], dn[2];  // the high and the low part
    SlotControl controls[2];
    uint64_t states_loaded, states_done, keys_loaded, keys_done;  // barriers
};

struct GradientArguments {
    CUtensorMap q, k, dout, derrors;
    const float *g, *beta;
    const int *cu_seqlens, *chunk_indices, *chunks;
    const SavedState *states, *dstates;
    const SavedErrors* errors;
    uint4 *dq, *dk, *dv;  // dv replaces derrors
    float *dg, *dbeta;
    int key_heads, group;
};

// Blocks take turns at the pairs of a chunk and a key head. This many are this block's.
INLINE int count_pairs(const GradientArguments& args) {
    return (*args.chunks * args.key_heads + gridDim.x - 1 - blockIdx.x) / gridDim.x;
}

// Item n of this block.
INLINE Item find_item(const GradientArguments& args, int n) {
    const int pair = blockIdx.x + n / args.group * gridDim.x, member = n % args.group;
    const int chunk = pair / args.key_heads, key_head = pair % args.key_heads;
    const int* bounds = args.cu_seqlens + args.chunk_indices[2 * chunk];
    const int start = bounds[0] + CHUNK * args.chunk_indices[2 * chunk + 1];
    return {key_head, key_head * args.group + member, start, bounds[1], pair * args.group + member};
}
