#include <torch/extension.h>

void prefill(torch::Tensor q, torch::Tensor k, torch::Tensor v, torch::Tensor g,
             torch::Tensor beta, torch::Tensor initial_state, torch::Tensor cu_seqlens,
             torch::Tensor output, torch::Tensor final_state, int64_t processors);

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
    module.def("prefill", &prefill);
}
