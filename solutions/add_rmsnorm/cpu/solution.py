# device: cpu
"""add_rmsnorm on the CPU: two passes over each row while it is in the cache."""

from torch import Tensor, nn
from torch.utils.cpp_extension import load_inline

CPP_SOURCE = r"""
#include <torch/extension.h>

#include <cmath>
#include <vector>

template <typename T>
void normalise_rows(const T* x, const T* residual, const T* weight, T* out, T* residual_out,
                    int64_t tokens, int64_t hidden, float eps) {
    for (int64_t row = 0; row < tokens; ++row) {
        const int64_t first = row * hidden;
        float squares = 0.0f;
        for (int64_t i = 0; i < hidden; ++i) {
            const float sum = float(x[first + i]) + float(residual[first + i]);
            residual_out[first + i] = T(sum);
            squares += sum * sum;
        }
        const float inverse_rms = 1.0f / std::sqrt(squares / hidden + eps);
        for (int64_t i = 0; i < hidden; ++i)
            out[first + i] = T(float(residual_out[first + i]) * inverse_rms * float(weight[i]));
    }
}

template <typename T>
std::vector<torch::Tensor> run(torch::Tensor x, torch::Tensor residual, torch::Tensor weight,
                               double eps) {
    auto out = torch::empty_like(x), residual_out = torch::empty_like(x);
    normalise_rows(x.data_ptr<T>(), residual.data_ptr<T>(), weight.data_ptr<T>(),
                   out.data_ptr<T>(), residual_out.data_ptr<T>(), x.size(0), x.size(1), eps);
    return {out, residual_out};
}

std::vector<torch::Tensor> add_rmsnorm(torch::Tensor x, torch::Tensor residual,
                                       torch::Tensor weight, double eps) {
    const auto typed = x.scalar_type() == torch::kHalf ? run<at::Half> : run<float>;
    return typed(x.contiguous(), residual.contiguous(), weight.contiguous(), eps);
}
"""

kernels = load_inline(
    name="add_rmsnorm_cpu", cpp_sources=CPP_SOURCE, functions=["add_rmsnorm"], extra_cflags=["-O3"]
)


class ModelNew(nn.Module):
    def __init__(self, eps: float) -> None:
        super().__init__()
        self.eps = eps

    def forward(self, x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        out, residual_out = kernels.add_rmsnorm(x, residual, weight, self.eps)
        return out, residual_out
