// Movers fetch q, k and v with the copy engine, sum the gates, and write the output.
#pragma once

#include "gates.cuh"
#include "layout.cuh"

template <class P>
INLINE void move_keys(Shared<P>& shared, const Arguments& args, Job job) {
    constexpr int STAGES = P::STAGES;
    const int column = job.head / args.group * DIM;
    for (int c = 0; c < job.chunks; ++c) {
        auto& stage = shared.stages[c % STAGES];
        Control<P>& control = shared.controls[c % STAGES];
        const int start = start_of<P>(job, c);
        if (c >= STAGES) await(control.scanned, c / STAGES - 1);
        if (lane() == 0) {
            const bool with_q = has_output<P>(job, c);
            arrive_expecting(control.loaded, (with_q ? 4 : 2) * sizeof(Tile));
            for (int i = 0; i < 2; ++i) {
                auto& half = stage.halves[i];
                fetch(half.k, args.k, start, column + 64 * i, control.loaded);
                if (with_q) fetch(half.q, args.q, start, column + 64 * i, control.loaded);
            }
        }
        __syncwarp();
    }
}

// A block has its SM to itself, so nothing hides its first wait for memory. Once its own last keys
// are here, it brings into L2 the first inputs of the block that starts a wave later.
template <class P>
INLINE void prefetch_next_wave(Shared<P>& shared, const Arguments& args, Job job) {
    const unsigned block = blockIdx.y * gridDim.x + blockIdx.x + args.processors;
    const int sequence = block / gridDim.x, head = block % gridDim.x, last = job.chunks - 1;
    if (sequence >= gridDim.y || last < 0) return;
    const int start = args.cu_seqlens[sequence];
    const int end = min(args.cu_seqlens[sequence + 1], start + CHUNK);
    await(shared.controls[last % P::STAGES].loaded, last / P::STAGES);
    if (lane() == 0) {
        prefetch(args.initial_state + size_t(block) * DIM * DIM, DIM * DIM * sizeof(float));
        for (int column = 0; column < DIM; column += 64) {
            prefetch(args.v, start, head * DIM + column);
            if (head % args.group) continue;
            prefetch(args.k, start, head / args.group * DIM + column);
            prefetch(args.q, start, head / args.group * DIM + column);
        }
    }
    for (int t = start + lane(); t < end; t += 32)
        prefetch(args.g + t * args.heads + head), prefetch(args.beta + t * args.heads + head);
}

template <class P>
INLINE void move_gates(Shared<P>& shared, const Arguments& args, Job job) {
    constexpr int STAGES = P::STAGES;
    const auto read = [&](const float* x, int c) {
        const int start = P::PASS == BACKWARD && c == job.chunks ? job.end : start_of<P>(job, c);
        return read_gates(x, args.heads, job.head, start, job.end);
    };
    float2 next_g = read(args.g, 0), next_beta = read(args.beta, 0);
    for (int c = 0; c < job.chunks; ++c) {
        const float2 g = next_g, beta = next_beta;
        next_g = read(args.g, c + 1), next_beta = read(args.beta, c + 1);
        const LogDecay sums = sum_gates(g);

        SolverScratch& scratch = shared.stages[c % STAGES].scratch;
        Control<P>& control = shared.controls[c % STAGES];
        if (c >= STAGES) await(control.scanned, c / STAGES - 1);
        if (c >= STAGES && P::CLUSTER > 1 && solves<P>(job, c))
            await(control.scanned_there, c / STAGES - 1);  // the solver will send into that stage
        for (int i = 0; i < 2; ++i) {
            const int t = 2 * lane() + i;
            const bool cut_off = P::PASS == BACKWARD && start_of<P>(job, c) + t >= job.end;
            const float log_decay = cut_off ? LOG_OF_ZERO : sums.own[i];
            const float own_beta = i ? beta.y : beta.x;
            if (solves<P>(job, c)) scratch.log_decay[t] = log_decay, scratch.beta[t] = own_beta;
            const float from_start = power_of_2(log_decay);
            const float to_end = power_of_2(sums.total - sums.own[i]);
            if constexpr (P::PASS == BACKWARD) {
                control.of_output[t] = SCALE * from_start;
                control.of_error[t] = -own_beta * from_start;
                if (t == 0) control.total_decay = power_of_2(sums.total);
            } else {
                control.from_start[t] = from_start;
            }
            control.to_end[t] = P::PASS == TRAINING ? own_beta * to_end : to_end;
        }
        arrive(control.loaded);
    }
}

template <class P>
INLINE void move_values(Shared<P>& shared, const Arguments& args, Job job, int scanner) {
    constexpr int STAGES = P::STAGES;
    const int column = job.head * DIM + (job.first_half + scanner) * 64;
    const int row_pieces = args.heads * DIM / 8;
    for (int c = 0; c < job.chunks + STAGES; ++c) {
        Tile& tile = shared.stages[c % STAGES].v[scanner];
        Control<P>& control = shared.controls[c % STAGES];
        if (c >= STAGES) await(control.scanned, c / STAGES - 1);
        if (P::PASS != BACKWARD) fence_async();  // here it does not hold up the scanner
        if (c >= STAGES && has_output<P>(job, c - STAGES)) {
            const int start = start_of<P>(job, c - STAGES), live = job.end - start;
            if (live < CHUNK) {  // A whole tile would reach into the next sequence.
                uint4* output = args.output + size_t(start) * row_pieces + column / 8 + lane() % 8;
#pragma unroll 2
                for (int row = lane() / 8; row < live; row += 4)
                    output[row * row_pieces] = *piece(tile, row, lane() % 8);
                if (P::PASS == BACKWARD) __syncwarp();  // the next fetch overwrites the tile
            } else if (lane() == 0) {
                write_out(tile, args.o, start, column);
            }
        }
        if (c < job.chunks && lane() == 0) {
            // Past the last token, the copy engine gives zeros.
            const int start = job.is_transition ? args.tokens : start_of<P>(job, c);
            const int sent = solves<P>(job, c) ? 0 : 1 + has_output<P>(job, c);  // T and P
            arrive_expecting(control.solved, (1 + sent) * sizeof(Tile));
            fetch(tile, args.v, start, column, control.solved);
        }
        __syncwarp();
    }
}
