# device: cpu
"""gated_delta_attention on the CPU: the recurrence itself, one head at a time."""

from torch import Tensor, nn
from torch.utils.cpp_extension import load_inline

CPP_SOURCE = r"""
#include <torch/extension.h>

#include <algorithm>
#include <vector>

// One token of one head. The inner loop runs along a row of the state, so that it vectorises.
void step(const float* q, const float* k, const float* v, const float* gate,
          float* __restrict__ state, float* __restrict__ out, int64_t dim) {
    std::fill_n(out, dim, 0.0f);
    for (int64_t i = 0; i < dim; ++i) {
        float* row = state + i * dim;
        for (int64_t j = 0; j < dim; ++j) {
            row[j] = gate[j] * row[j] + k[i] * v[j];
            out[j] += q[i] * row[j];
        }
    }
}

torch::Tensor attend(torch::Tensor q, torch::Tensor k, torch::Tensor v, torch::Tensor gate) {
    q = q.contiguous(), k = k.contiguous(), v = v.contiguous(), gate = gate.contiguous();
    const int64_t batch = q.size(0), time = q.size(1), heads = q.size(2), dim = q.size(3);
    auto out = torch::empty_like(v);
    std::vector<float> state(dim * dim);
    for (int64_t b = 0; b < batch; ++b) {
        for (int64_t h = 0; h < heads; ++h) {
            std::fill(state.begin(), state.end(), 0.0f);
            for (int64_t t = 0; t < time; ++t) {
                const int64_t at = ((b * time + t) * heads + h) * dim;
                step(q.data_ptr<float>() + at, k.data_ptr<float>() + at, v.data_ptr<float>() + at,
                     gate.data_ptr<float>() + at, state.data(), out.data_ptr<float>() + at, dim);
            }
        }
    }
    return out;
}
"""

kernels = load_inline(
    name="gated_delta_attention_cpu",
    cpp_sources=CPP_SOURCE,
    functions=["attend"],
    extra_cflags=["-O3"],
)


class ModelNew(nn.Module):
    def forward(self, q: Tensor, k: Tensor, v: Tensor, gate: Tensor) -> Tensor:
        return kernels.attend(q, k, v, gate)
