// With few heads and long sequences, segments of a sequence run side by side.
//
// A segment is linear in its first state: S_end = S_start M + B. One launch summarises them all. B
// is the state after starting from zero, and the transition M that after starting from the
// identity with v = 0. `join_segments` then gives each S_start, and a second launch the outputs.
#pragma once

#include "layout.cuh"

// Holds the B of the segment before, and then S_start. Or the M of the segment before.
INLINE float* carried_into(const Arguments& args, int segment, bool is_transition) {
    const size_t states = size_t(gridDim.y) * args.heads * DIM * DIM;
    return args.carried + (2 * (segment - 1) + is_transition) * states;
}

// The first segment starts from the true state, so it needs no M. The last needs neither.
inline int summaries(int segments) { return 2 * segments - 3; }

INLINE void narrow_to_segment(Job& job, const Arguments& args) {
    const int last = args.segments - 1;
    job.is_transition = args.summarises && blockIdx.z >= last;
    const int segment = blockIdx.z - (job.is_transition ? last - 1 : 0);
    const int length = (job.chunks + last) / args.segments * CHUNK;
    job.begin = min(job.begin + segment * length, job.end);
    job.end = min(job.begin + length, job.end);
    job.chunks = (job.end - job.begin + CHUNK - 1) / CHUNK;
    if (args.summarises) job.first_output = job.chunks;
    if (segment > 0)
        job.initial_state = args.summarises ? nullptr : carried_into(args, segment, false);
    if (segment < last)
        job.final_state =
            args.summarises ? carried_into(args, segment + 1, job.is_transition) : nullptr;
}

// With room for only two clusters a head, both start from the first token. One gives the early
// outputs. The other carries the state past those chunks, which takes about a fifth less
// time, and gives the rest. With four fifths of the chunks early, they end nearly together.
INLINE void share_outputs(Job& job) {
    const int early_chunks = (4 * job.chunks + 4) / 5;
    if (blockIdx.z == 0) job.chunks = early_chunks, job.final_state = nullptr;
    else job.first_output = early_chunks;
}
