// The kernel that takes a state through a sequence's chunks, with a role for each warp.
#pragma once

#include <c10/cuda/CUDAStream.h>

#include "backward_scanners.cuh"
#include "movers.cuh"
#include "scanners.cuh"
#include "segments.cuh"
#include "solvers.cuh"
#include "tile_map.cuh"

template <class P>
INLINE void scan_sequence(Shared<P>& shared, const Arguments& args, Job job, int scanner) {
    constexpr int STAGES = P::STAGES;
    const int w = warp() % 4, first_row = (job.first_half + scanner) * 64 + 16 * w;
    const int first = ((job.sequence * args.heads + job.head) * DIM + first_row) * DIM;
    const int first_chunk = P::INFERS ? 0 : args.chunk_offsets[job.sequence];
    float state[64];
    if (P::PASS != SEGMENTS || job.initial_state)
        for (int e = 0; e < 64; e += 2) {
            const float2 pair =
                *(const float2*)&job.initial_state[first + row_of(e) * DIM + column_of(e)];
            state[e] = pair.x, state[e + 1] = pair.y;
        }
    else
        for (int e = 0; e < 64; ++e)
            state[e] = job.is_transition && first_row + row_of(e) == column_of(e);
    const auto step = [&](unsigned c, auto output) {
        auto& stage = shared.stages[c % STAGES];
        Control<P>& control = shared.controls[c % STAGES];
        Tile& v = stage.v[scanner];
        const int chunk = first_chunk + chunk_of<P>(job, c);
        const SavedAt at = {chunk * args.heads + job.head, first_row / 16};
        if constexpr (P::PASS == BACKWARD)
            scan_backwards(state, stage, control, v, w, c / STAGES, args, at);
        else
            scan<decltype(output)::value>(state, stage, control, v, w, c / STAGES, args, at);
        arrive(control.scanned);
        if constexpr (P::CLUSTER > 1) {
            __syncwarp();
            if (!solves<P>(job, c) && lane() == 0)
                arrive(control.scanned_there, 1 - job.first_half);
        }
    };
    unsigned c = 0;
    for (; !has_output<P>(job, c); ++c) step(c, std::false_type());
    for (; c < job.chunks; ++c) step(c, std::true_type());
    if (P::INFERS && P::CLUSTER > 1 && !job.final_state) return;
    for (int e = 0; e < 64; e += 2)
        *(float2*)&job.final_state[first + row_of(e) * DIM + column_of(e)] =
            {state[e], state[e + 1]};
}

template <class P>
__global__ void __cluster_dims__(P::CLUSTER) __launch_bounds__(THREADS, 1)
delta_rule(const __grid_constant__ Arguments args) {
    constexpr int SCANNERS = P::SCANNERS;
    extern __shared__ __align__(1024) unsigned char memory[];
    auto& shared = *reinterpret_cast<Shared<P>*>(memory);
    if (threadIdx.x == THREADS - 1) prefetch(args.k), prefetch(args.q), prefetch(args.v);
    Job job;
    job.sequence = blockIdx.y;
    job.head = blockIdx.x / P::BLOCKS, job.first_half = blockIdx.x % P::BLOCKS;
    job.begin = args.cu_seqlens[job.sequence], job.end = args.cu_seqlens[job.sequence + 1];
    job.chunks = (job.end - job.begin + CHUNK - 1) / CHUNK;
    job.initial_state = args.initial_state, job.final_state = args.final_state;
    if (P::PASS == SEGMENTS) narrow_to_segment(job, args);
    if (P::PASS == INFERENCE && P::CLUSTER > 1 && gridDim.z > 1) share_outputs(job);
    if (threadIdx.x < P::STAGES) {
        Control<P>& control = shared.controls[threadIdx.x];
        const int solvers = solves<P>(job, threadIdx.x) ? 128 : 0;
        barrier_init(control.loaded, 1 + 32);              // the keys and the gates
        barrier_init(control.solved, solvers + SCANNERS);  // and each tile of v
        barrier_init(control.scanned, 128 * SCANNERS);
        barrier_init(control.scanned_there, 4);
        fence_async();
    }
    if (P::CLUSTER > 1) sync_cluster();
    else __syncthreads();

    const int warpgroup = warp() / 4, w = warp() % 4;
    if (warpgroup < SCANNERS) {
        set_registers<P::SCANNER_REGISTERS>();
        scan_sequence(shared, args, job, warpgroup);
    } else if (warpgroup < 3) {
        set_registers<P::SOLVER_REGISTERS>();
        solve_sequence(shared, job, warpgroup - SCANNERS);
    } else {
        set_registers<P::MOVER_REGISTERS>();
        if (w == 0) move_keys(shared, args, job);
        else if (w == 3) move_gates(shared, args, job);
        else if (w <= SCANNERS) move_values(shared, args, job, w - 1);
        if (P::PASS == INFERENCE && P::BLOCKS == 1 && w == 0) prefetch_next_wave(shared, args, job);
    }
    if (P::CLUSTER > 1) sync_cluster();  // until then, the other block uses this one's memory
}

inline Arguments arguments(const torch::Tensor& q, const torch::Tensor& k, const torch::Tensor& v,
                           const torch::Tensor& g, const torch::Tensor& beta,
                           const torch::Tensor& initial_state, const torch::Tensor& cu_seqlens,
                           const torch::Tensor& output, const torch::Tensor& final_state) {
    TORCH_CHECK(k.size(3) == DIM && v.size(3) == DIM, "this solution needs K = V = 128");
    const int heads = v.size(2);
    return {tile_map(q), tile_map(k), tile_map(v), tile_map(output), g.data_ptr<float>(),
            beta.data_ptr<float>(), initial_state.data_ptr<float>(), cu_seqlens.data_ptr<int>(),
            (uint4*)output.data_ptr(), final_state.data_ptr<float>(), heads,
            int(heads / k.size(2))};
}

template <class P>
void launch_plan(const Arguments& args, int sequences, int segments = 1) {
    constexpr int BYTES = sizeof(Shared<P>);
    const dim3 grid(P::BLOCKS * args.heads, sequences, segments);
    cudaFuncSetAttribute(delta_rule<P>, cudaFuncAttributeMaxDynamicSharedMemorySize, BYTES);
    delta_rule<P><<<grid, THREADS, BYTES, c10::cuda::getCurrentCUDAStream()>>>(args);
    const cudaError_t error = cudaGetLastError();
    TORCH_CHECK(error == cudaSuccess, cudaGetErrorString(error));
}

template <Pass PASS>
void launch(const Arguments& args, int sequences, int processors) {
    if (2 * args.heads * sequences <= processors) launch_plan<Plan<PASS, 1>>(args, sequences);
    else launch_plan<Plan<PASS, 2>>(args, sequences);
}
