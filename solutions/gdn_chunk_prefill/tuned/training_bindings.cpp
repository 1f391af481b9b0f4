#include <torch/extension.h>

void scan_states(torch::Tensor q, torch::Tensor k, torch::Tensor v, torch::Tensor g,
                 torch::Tensor beta, torch::Tensor initial_state, torch::Tensor cu_seqlens,
                 torch::Tensor chunk_offsets, torch::Tensor output, torch::Tensor final_state,
                 torch::Tensor states, torch::Tensor errors, int64_t processors);
void scan_dstates(torch::Tensor q, torch::Tensor k, torch::Tensor dout, torch::Tensor g,
                  torch::Tensor beta, torch::Tensor dfinal, torch::Tensor cu_seqlens,
                  torch::Tensor chunk_offsets, torch::Tensor derrors, torch::Tensor dinitial,
                  torch::Tensor dstates);
void gradients(torch::Tensor q, torch::Tensor k, torch::Tensor dout, torch::Tensor g,
               torch::Tensor beta, torch::Tensor cu_seqlens, torch::Tensor chunk_indices,
               torch::Tensor chunk_offsets, torch::Tensor states, torch::Tensor dstates,
               torch::Tensor errors, torch::Tensor dq, torch::Tensor dk, torch::Tensor dv,
               torch::Tensor dg, torch::Tensor dbeta, int64_t processors);

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
    module.def("scan_states", &scan_states);
    module.def("scan_dstates", &scan_dstates);
    module.def("gradients", &gradients);
}
