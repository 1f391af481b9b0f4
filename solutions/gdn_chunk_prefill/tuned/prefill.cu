// The forward pass for inference, which saves nothing.

#include <torch/extension.h>

#include "pipeline.cuh"

void prefill(torch::Tensor q, torch::Tensor k, torch::Tensor v, torch::Tensor g,
             torch::Tensor beta, torch::Tensor initial_state, torch::Tensor cu_seqlens,
             torch::Tensor output, torch::Tensor final_state, int64_t processors) {
    TORCH_CHECK(output.is_contiguous(), "core_attn_out must be contiguous");
    q = q.contiguous(), k = k.contiguous(), v = v.contiguous(), g = g.contiguous();
    beta = beta.contiguous(), initial_state = initial_state.contiguous();
    const Arguments args =
        arguments(q, k, v, g, beta, initial_state, cu_seqlens, output, final_state);
    launch<INFERENCE>(args, initial_state.size(0), processors);
}
