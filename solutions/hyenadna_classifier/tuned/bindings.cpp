#include <torch/extension.h>

void read_tokens(torch::Tensor ids, torch::Tensor windows, torch::Tensor last);
void dense(torch::Tensor slabs, torch::Tensor biases, torch::Tensor taps, torch::Tensor y,
           torch::Tensor x_in, torch::Tensor windows, torch::Tensor last, torch::Tensor x_out,
           torch::Tensor z, bool final, int64_t processors);
void convolve(torch::Tensor z, torch::Tensor taps, torch::Tensor windows, torch::Tensor spectrum,
              torch::Tensor y, int64_t processors);
void convolve_last(torch::Tensor z, torch::Tensor taps, torch::Tensor windows, torch::Tensor h,
                   torch::Tensor last, torch::Tensor y);
void unpack(torch::Tensor z, torch::Tensor taps, torch::Tensor windows, torch::Tensor x0,
            torch::Tensor u);

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
    module.def("read_tokens", &read_tokens);
    module.def("dense", &dense);
    module.def("convolve", &convolve);
    module.def("convolve_last", &convolve_last);
    module.def("unpack", &unpack);
}
