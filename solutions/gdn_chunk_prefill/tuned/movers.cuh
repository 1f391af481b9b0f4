// Movers fetch q, k and v with the copy engine, sum the gates, and write the output.
#pragma once

#include "layout.cuh"

template <int SCANNERS>
INLINE void move_keys(Shared<SCANNERS>& shared, const Arguments& args, Job job) {
    constexpr int STAGES = Plan<SCANNERS>::STAGES;
    const int column = job.head / args.group * DIM;
    for (int c = 0; c < job.chunks; ++c) {
        auto& stage = shared.stages[c % STAGES];
        Control& control = shared.controls[c % STAGES];
        const int start = job.begin + c * CHUNK;
        if (c >= STAGES) await(control.scanned, c / STAGES - 1);
        if (lane() == 0) {
            arrive_expecting(control.loaded, 4 * sizeof(Tile));
            for (int i = 0; i < 2; ++i) {
                fetch(stage.k[i], args.k, start, column + 64 * i, control.loaded);
                fetch(stage.q[i], args.q, start, column + 64 * i, control.loaded);
            }
        }
        __syncwarp();
    }
}

// A lane has two tokens. Past the sequence's end g and beta are zero, so that whatever was fetched
// there has no effect.
template <int SCANNERS>
INLINE void move_gates(Shared<SCANNERS>& shared, const Arguments& args, Job job) {
    constexpr int STAGES = Plan<SCANNERS>::STAGES;
    const auto read = [&](const float* x, int c) {
        const int t = job.begin + c * CHUNK + 2 * lane();
        const float* first = x + t * args.heads + job.head;
        return float2{t < job.end ? first[0] : 0.0f, t + 1 < job.end ? first[args.heads] : 0.0f};
    };
    float2 next_g = read(args.g, 0), next_beta = read(args.beta, 0);
    for (int c = 0; c < job.chunks; ++c) {
        const float2 g = next_g, beta = next_beta;
        next_g = read(args.g, c + 1), next_beta = read(args.beta, c + 1);
        float sum = (g.x + g.y) * LOG2_E;
        for (int distance = 1; distance < 32; distance *= 2) {
            const float earlier = __shfl_up_sync(~0u, sum, distance);
            if (lane() >= distance) sum += earlier;
        }
        const float log_decay[2] = {sum - g.y * LOG2_E, sum}, log_total = __shfl_sync(~0u, sum, 31);

        SolverScratch& scratch = shared.stages[c % STAGES].scratch;
        Control& control = shared.controls[c % STAGES];
        if (c >= STAGES) await(control.scanned, c / STAGES - 1);
        if (c >= STAGES && Plan<SCANNERS>::BLOCKS > 1 && solves<SCANNERS>(job, c))
            await(control.scanned_there, c / STAGES - 1);  // the solver will send into that stage
        for (int i = 0; i < 2; ++i) {
            if (solves<SCANNERS>(job, c)) {
                scratch.log_decay[2 * lane() + i] = log_decay[i];
                scratch.beta[2 * lane() + i] = i ? beta.y : beta.x;
            }
            control.from_start[2 * lane() + i] = power_of_2(log_decay[i]);
            control.to_end[2 * lane() + i] = power_of_2(log_total - log_decay[i]);
        }
        arrive(control.loaded);
    }
}

template <int SCANNERS>
INLINE void move_values(Shared<SCANNERS>& shared, const Arguments& args, Job job, int scanner) {
    constexpr int STAGES = Plan<SCANNERS>::STAGES;
    const int column = job.head * DIM + (job.first_half + scanner) * 64;
    const int row_pieces = args.heads * DIM / 8;
    for (int c = 0; c < job.chunks + STAGES; ++c) {
        Tile& tile = shared.stages[c % STAGES].v[scanner];
        Control& control = shared.controls[c % STAGES];
        if (c >= STAGES) {
            await(control.scanned, c / STAGES - 1);
            const int start = job.begin + (c - STAGES) * CHUNK, live = job.end - start;
            if (live < CHUNK) {  // A whole tile would reach into the next sequence.
                uint4* output = args.output + size_t(start) * row_pieces + column / 8 + lane() % 8;
#pragma unroll 2
                for (int row = lane() / 8; row < live; row += 4)
                    output[row * row_pieces] = *piece(tile, row, lane() % 8);
            } else if (lane() == 0) {
                write_out(tile, args.o, start, column);
            }
        }
        if (c < job.chunks && lane() == 0) {
            const int start = job.begin + c * CHUNK, sent = solves<SCANNERS>(job, c) ? 0 : 2;
            arrive_expecting(control.solved, (1 + sent) * sizeof(Tile));
            fetch(tile, args.v, start, column, control.solved);
        }
        __syncwarp();
    }
}
