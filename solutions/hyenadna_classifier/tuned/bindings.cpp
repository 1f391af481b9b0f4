#include <torch/extension.h>

void dense(torch::Tensor slabs, torch::Tensor biases, torch::Tensor y, torch::Tensor x_in,
           torch::Tensor tokens, torch::Tensor last, torch::Tensor x_out, torch::Tensor z,
           bool final, int64_t processors);
void convolve(torch::Tensor z, torch::Tensor taps, torch::Tensor bias, torch::Tensor tokens,
              torch::Tensor spectrum, torch::Tensor y, int64_t processors);
void convolve_last(torch::Tensor z, torch::Tensor taps, torch::Tensor bias, torch::Tensor tokens,
                   torch::Tensor h, torch::Tensor last, torch::Tensor y);

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
    module.def("dense", &dense);
    module.def("convolve", &convolve);
    module.def("convolve_last", &convolve_last);
}
