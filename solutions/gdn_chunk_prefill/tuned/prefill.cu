// The forward pass for inference, which saves nothing.

#include <torch/extension.h>

#include <algorithm>

#include "pipeline.cuh"

constexpr int JOINED_ROWS = 8;

// A block takes some rows of one head's state through the segments. A thread has one column.
__global__ void __launch_bounds__(DIM) join_segments(const __grid_constant__ Arguments args) {
    __shared__ float rows[JOINED_ROWS][DIM];
    const size_t head = (size_t(blockIdx.y) * args.heads + blockIdx.x) * DIM * DIM + threadIdx.x;
    const size_t own = head + blockIdx.z * JOINED_ROWS * DIM;
    float state[JOINED_ROWS];
    for (int r = 0; r < JOINED_ROWS; ++r) state[r] = carried_into(args, 1, false)[own + r * DIM];
    for (int segment = 2; segment < args.segments; ++segment) {
        float* added = carried_into(args, segment, false) + own;
        float transition[DIM];
#pragma unroll
        for (int k = 0; k < DIM; ++k)
            transition[k] = __ldg(carried_into(args, segment, true) + head + k * DIM);
        __syncthreads();
        for (int r = 0; r < JOINED_ROWS; ++r)
            rows[r][threadIdx.x] = state[r], state[r] = added[r * DIM];
        __syncthreads();
#pragma unroll
        for (int k = 0; k < DIM; ++k)
            for (int r = 0; r < JOINED_ROWS; ++r) state[r] += rows[r][k] * transition[k];
        for (int r = 0; r < JOINED_ROWS; ++r) added[r * DIM] = state[r];
    }
}

// Segments take two passes and three launches, so they must be several, and of a long sequence.
constexpr int FEWEST_SEGMENTS = 3, MOST_SEGMENTS = 8;
constexpr int SHORTEST_SEGMENT = 768, SHORTEST_SEQUENCE = 4096;

// As many as let all summaries run at once.
int count_segments(int tokens, int sequences, int heads, int processors) {
    if (tokens / sequences < SHORTEST_SEQUENCE) return 1;
    int segments = std::min(MOST_SEGMENTS, tokens / sequences / SHORTEST_SEGMENT);
    while (segments > 1 && 2 * heads * sequences * summaries(segments) > processors) --segments;
    return segments;
}

void prefill_in_segments(Arguments args, const torch::Tensor& initial_state) {
    const int sequences = initial_state.size(0);
    const auto carried =
        torch::empty({2 * (args.segments - 1), initial_state.numel()}, initial_state.options());
    args.carried = carried.data_ptr<float>(), args.summarises = true;
    launch_plan<Plan<SEGMENTS, 1>>(args, sequences, summaries(args.segments));
    const dim3 grid(args.heads, sequences, DIM / JOINED_ROWS);
    join_segments<<<grid, DIM, 0, c10::cuda::getCurrentCUDAStream()>>>(args);
    args.summarises = false;
    launch_plan<Plan<SEGMENTS, 1>>(args, sequences, args.segments);
}

void prefill(torch::Tensor q, torch::Tensor k, torch::Tensor v, torch::Tensor g,
             torch::Tensor beta, torch::Tensor initial_state, torch::Tensor cu_seqlens,
             torch::Tensor output, torch::Tensor final_state, int64_t processors) {
    TORCH_CHECK(output.is_contiguous(), "core_attn_out must be contiguous");
    q = q.contiguous(), k = k.contiguous(), v = v.contiguous(), g = g.contiguous();
    beta = beta.contiguous(), initial_state = initial_state.contiguous();
    Arguments args = arguments(q, k, v, g, beta, initial_state, cu_seqlens, output, final_state);
    const int sequences = initial_state.size(0);
    args.tokens = v.size(1), args.processors = processors;
    args.segments = count_segments(args.tokens, std::max(sequences, 1), args.heads, processors);
    if (args.segments >= FEWEST_SEGMENTS) prefill_in_segments(args, initial_state);
    else if (4 * args.heads * sequences <= processors)
        launch_plan<Plan<INFERENCE, 1>>(args, sequences, 2);  // see `share_outputs`
    else launch<INFERENCE>(args, sequences, processors);
}
