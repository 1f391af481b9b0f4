# device: cpu
"""hyenadna_classifier on the CPU: the mixer's convolutions and gates in one C++ function.

The long convolution is summed directly, which suits the short rows that the CPU is given.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.cpp_extension import load_inline

LAYERS, WIDTH, INNER, ORDER, POSITIONS, PAD = 4, 256, 1024, 64, 32770, 4

CPP_SOURCE = r"""
#include <torch/extension.h>

#include <vector>

// One row of tokens. Channels come last everywhere, so that every inner loop vectorises.
void mix_row(const float* projected, const float* taps, const float* bias, const float* h,
             float* __restrict__ out, int64_t length, int64_t width) {
    const int64_t channels = 3 * width;
    std::vector<float> filtered(channels), u(length * width);
    const float *x0 = &filtered[0], *x1 = &filtered[width], *v = &filtered[2 * width];
    for (int64_t t = 0; t < length; ++t) {
        filtered.assign(bias, bias + channels);
        for (int64_t lag = 0; lag < 3 && lag <= t; ++lag)
            for (int64_t c = 0; c < channels; ++c)
                filtered[c] += taps[3 * c + 2 - lag] * projected[(t - lag) * channels + c];

        float* y = out + t * width;
        for (int64_t c = 0; c < width; ++c) u[t * width + c] = v[c] * x1[c], y[c] = 0.0f;
        for (int64_t s = 0; s <= t; ++s)
            for (int64_t c = 0; c < width; ++c) y[c] += h[(t - s) * width + c] * u[s * width + c];
        for (int64_t c = 0; c < width; ++c) y[c] *= x0[c];
    }
}

torch::Tensor mix(torch::Tensor projected, torch::Tensor taps, torch::Tensor bias,
                  torch::Tensor h) {
    const int64_t batch = projected.size(0), length = h.size(0), width = h.size(1);
    auto out = torch::empty({batch, length, width}, projected.options());
    for (int64_t b = 0; b < batch; ++b)
        mix_row(projected.data_ptr<float>() + b * length * 3 * width, taps.data_ptr<float>(),
                bias.data_ptr<float>(), h.data_ptr<float>(),
                out.data_ptr<float>() + b * length * width, length, width);
    return out;
}
"""

kernels = load_inline(
    name="hyenadna_classifier_cpu", cpp_sources=CPP_SOURCE, functions=["mix"], extra_cflags=["-O3"]
)


def group(**members: nn.Module | Tensor) -> nn.Module:
    """A module that only holds its members, to give the weights the reference's names."""
    module = nn.Module()
    for name, member in members.items():
        setattr(module, name, member)
    return module


def layer_weights() -> nn.Module:
    sine = group(freq=nn.Parameter(torch.ones(1, ORDER)))
    filter_fn = group(
        bias=nn.Parameter(torch.zeros(WIDTH)),
        pos_emb=group(
            z=nn.Buffer(torch.zeros(1, POSITIONS, 5)), t=nn.Buffer(torch.zeros(1, POSITIONS, 1))
        ),
        implicit_filter=nn.ModuleList(
            [
                *(nn.Linear(5, ORDER), sine),
                *(nn.Linear(ORDER, ORDER), sine),
                *(nn.Linear(ORDER, ORDER), sine),
                nn.Linear(ORDER, WIDTH, bias=False),
            ]
        ),
        modulation=group(deltas=nn.Buffer(torch.zeros(1, 1, WIDTH))),
    )
    mixer = group(
        in_proj=nn.Linear(WIDTH, 3 * WIDTH),
        short_filter=nn.Conv1d(3 * WIDTH, 3 * WIDTH, 3, groups=3 * WIDTH),
        filter_fn=filter_fn,
        out_proj=nn.Linear(WIDTH, WIDTH),
    )
    mlp = group(fc1=nn.Linear(WIDTH, INNER), fc2=nn.Linear(INNER, WIDTH))
    return group(norm1=nn.LayerNorm(WIDTH), mixer=mixer, norm2=nn.LayerNorm(WIDTH), mlp=mlp)


def model_weights() -> nn.Module:
    backbone = group(
        embeddings=group(word_embeddings=nn.Embedding(16, WIDTH)),
        layers=nn.ModuleList(layer_weights() for _ in range(LAYERS)),
        ln_f=nn.LayerNorm(WIDTH),
    )
    return group(hyena=group(backbone=backbone), score=nn.Linear(WIDTH, 2, bias=False))


def long_filter(filter_fn: nn.Module, length: int) -> Tensor:
    """The taps, [length, WIDTH]. The skip term d · u is one more weight on the first tap."""
    h = filter_fn.pos_emb.z[0, :length]
    for module in filter_fn.implicit_filter:
        h = module(h) if isinstance(module, nn.Linear) else torch.sin(module.freq * h)
    decay = filter_fn.pos_emb.t[0, :length] * filter_fn.modulation.deltas[0].abs()
    h = h * (torch.exp(-decay) + 0.05)
    h[0] += filter_fn.bias
    return h


class ModelNew(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = model_weights()

    @torch.no_grad()
    def forward(self, input_ids: Tensor) -> Tensor:
        batch, length = input_ids.shape
        backbone = self.model.hyena.backbone
        last = ((input_ids == PAD).int().argmax(dim=1) - 1) % length
        x = backbone.embeddings.word_embeddings(input_ids)
        for layer in backbone.layers:
            mixer, short = layer.mixer, layer.mixer.short_filter
            h = long_filter(mixer.filter_fn, length)
            mixed = kernels.mix(mixer.in_proj(layer.norm1(x)), short.weight, short.bias, h)
            if layer is backbone.layers[-1]:  # nothing after this mixes positions
                x, mixed = x[torch.arange(batch), last], mixed[torch.arange(batch), last]
            x = x + mixer.out_proj(mixed)
            x = x + layer.mlp.fc2(F.gelu(layer.mlp.fc1(layer.norm2(x)), approximate="tanh"))
        return self.model.score(backbone.ln_f(x))
