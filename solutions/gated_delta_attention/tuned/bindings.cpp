#include <torch/extension.h>

void attend(torch::Tensor q, torch::Tensor k, torch::Tensor v, torch::Tensor gate,
            torch::Tensor out);
std::vector<torch::Tensor> attend_backward(torch::Tensor q, torch::Tensor k, torch::Tensor v,
                                           torch::Tensor gate, torch::Tensor dout);

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
    module.def("attend", &attend);
    module.def("attend_backward", &attend_backward);
}
