# device: cpu
"""gdn_chunk_prefill on the CPU: the per-token recurrence, which needs no chunks."""

import torch
from torch import Tensor, nn
from torch.utils.cpp_extension import load_inline

CPP_SOURCE = r"""
#include <torch/extension.h>

#include <cmath>

// One token of one head. The state is [K, V] here, so that every inner loop vectorises.
void step(const float* q, const float* k, const float* v, float g, float beta,
          float* __restrict__ state, float* __restrict__ out, int64_t K, int64_t V) {
    const float decay = std::exp(g), scale = 1.0f / std::sqrt(float(K));
    std::vector<float> error(v, v + V);
    for (int64_t i = 0; i < K; ++i) {
        float* row = state + i * V;
        for (int64_t j = 0; j < V; ++j) {
            row[j] *= decay;
            error[j] -= row[j] * k[i];
        }
    }
    std::fill_n(out, V, 0.0f);
    for (int64_t i = 0; i < K; ++i) {
        float* row = state + i * V;
        for (int64_t j = 0; j < V; ++j) {
            row[j] += beta * k[i] * error[j];
            out[j] += scale * q[i] * row[j];
        }
    }
}

// All tensors are contiguous float32. `state` is [N, Hv, K, V], and is updated in place.
torch::Tensor prefill(torch::Tensor q, torch::Tensor k, torch::Tensor v, torch::Tensor g,
                      torch::Tensor beta, torch::Tensor state, torch::Tensor cu_seqlens) {
    const int64_t H = k.size(2), K = k.size(3), Hv = v.size(2), V = v.size(3);
    const int* starts = cu_seqlens.data_ptr<int>();
    auto out = torch::empty_like(v);
    for (int64_t n = 0; n < state.size(0); ++n) {
        for (int64_t head = 0; head < Hv; ++head) {
            float* head_state = state.data_ptr<float>() + (n * Hv + head) * K * V;
            for (int64_t t = starts[n]; t < starts[n + 1]; ++t) {
                const int64_t key = t * H + head / (Hv / H), value = t * Hv + head;
                step(q.data_ptr<float>() + key * K, k.data_ptr<float>() + key * K,
                     v.data_ptr<float>() + value * V, g.data_ptr<float>()[value],
                     beta.data_ptr<float>()[value], head_state,
                     out.data_ptr<float>() + value * V, K, V);
            }
        }
    }
    return out;
}
"""

kernels = load_inline(
    name="gdn_chunk_prefill_cpu",
    cpp_sources=CPP_SOURCE,
    functions=["prefill"],
    extra_cflags=["-O3"],
)


class ModelNew(nn.Module):
    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        initial_state: Tensor,
        cu_seqlens: Tensor,
        chunk_indices: Tensor,
        chunk_offsets: Tensor,
        core_attn_out: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        buffer = v.new_empty(v.shape) if core_attn_out is None else core_attn_out
        output = buffer.view(-1)[: v.numel()].view_as(v)
        state = initial_state.mT.clone(memory_format=torch.contiguous_format)
        inputs = [x.float().contiguous() for x in (q, k, v, g, beta)]
        output.copy_(kernels.prefill(*inputs, state, cu_seqlens))
        return output, state.mT.contiguous()
