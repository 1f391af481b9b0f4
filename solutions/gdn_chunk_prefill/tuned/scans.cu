// The two scans of training, which leave what `gradients` needs. All tensors are contiguous.

#include <torch/extension.h>

#include "pipeline.cuh"

void scan_states(torch::Tensor q, torch::Tensor k, torch::Tensor v, torch::Tensor g,
                 torch::Tensor beta, torch::Tensor initial_state, torch::Tensor cu_seqlens,
                 torch::Tensor chunk_offsets, torch::Tensor output, torch::Tensor final_state,
                 torch::Tensor states, torch::Tensor errors, int64_t processors) {
    Arguments args = arguments(q, k, v, g, beta, initial_state, cu_seqlens, output, final_state);
    args.chunk_offsets = chunk_offsets.data_ptr<int>();
    args.states = (SavedState*)states.data_ptr(), args.errors = (SavedErrors*)errors.data_ptr();
    launch<TRAINING>(args, initial_state.size(0), processors);
}

void scan_dstates(torch::Tensor q, torch::Tensor k, torch::Tensor dout, torch::Tensor g,
                  torch::Tensor beta, torch::Tensor dfinal, torch::Tensor cu_seqlens,
                  torch::Tensor chunk_offsets, torch::Tensor derrors, torch::Tensor dinitial,
                  torch::Tensor dstates) {
    cudaSetDevice(q.get_device());  // `tile_map` needs a context, which autograd's thread may lack
    Arguments args = arguments(q, k, dout, g, beta, dfinal, cu_seqlens, derrors, dinitial);
    args.chunk_offsets = chunk_offsets.data_ptr<int>();
    args.states = (SavedState*)dstates.data_ptr();
    launch_plan<Plan<BACKWARD, 1>>(args, dfinal.size(0));
}
