#include <torch/extension.h>

void add_rmsnorm(torch::Tensor x, torch::Tensor residual, torch::Tensor weight, torch::Tensor out,
                 torch::Tensor residual_out, double eps);
std::vector<torch::Tensor> add_rmsnorm_backward(torch::Tensor sums, torch::Tensor weight,
                                                torch::Tensor dout, torch::Tensor dresidual_out,
                                                double eps);

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
    module.def("add_rmsnorm", &add_rmsnorm);
    module.def("add_rmsnorm_backward", &add_rmsnorm_backward);
}
