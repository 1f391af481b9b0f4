"""hyenadna_classifier for Hopper: two kernels a layer, one along time and one across channels.

Layer 0's in_proj is a table of 16 rows, the last layer is finished only at the position that the
head reads, and the filters are made once, because they depend on the weights alone.
"""

from pathlib import Path

import torch
import torch.nn.functional as F
from packing import FFT_SIZE, Packed, pack
from torch import Tensor, nn
from torch.utils.cpp_extension import load
from weights import LAYERS, WIDTH, model_weights

PAD = 4
TOKENS = 128  # y and z lie as [batch, length / TOKENS, channels, TOKENS]
SOURCES = ["bindings.cpp", "convolve.cu", "dense.cu"]

kernels = load(
    name="hyenadna_classifier_tuned",
    sources=[str(Path(__file__).with_name(name)) for name in SOURCES],
    extra_cuda_cflags=["-O3", "-gencode=arch=compute_90a,code=sm_90a"],
)


def convolve_by_cufft(z: Tensor, short: nn.Module, h: Tensor) -> Tensor:
    x0, x1, v = short(F.pad(z, (2, 0))).chunk(3, dim=1)
    length = h.shape[1]
    spectrum = torch.fft.rfft(v * x1, 2 * length) * torch.fft.rfft(h, 2 * length)
    y = x0 * torch.fft.irfft(spectrum)[..., :length]
    return y.unflatten(2, (-1, TOKENS)).transpose(1, 2).contiguous()


class ModelNew(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = model_weights()
        self.packed: Packed | None = None

    @torch.no_grad()
    def forward(self, input_ids: Tensor) -> Tensor:
        backbone = self.model.hyena.backbone
        last = (((input_ids == PAD).int().argmax(dim=1) - 1) % input_ids.shape[1]).int()
        # Every layer is causal, so tokens added at the end change nothing.
        tokens = F.pad(input_ids.int(), (0, -input_ids.shape[1] % TOKENS)).contiguous()
        batch, length = tokens.shape
        if self.packed is None or self.packed.length != length:
            self.packed = pack(backbone, length)
        _, processors, x_in, z_in, dense, filters, spectra = self.packed

        x, x_last = x_in.new_empty(batch, length, WIDTH), x_in.new_empty(batch, WIDTH)
        y, z = (x.new_empty(batch, length // TOKENS, n * WIDTH, TOKENS) for n in (1, 3))
        for i in range(LAYERS - 1):
            short, final = backbone.layers[i].mixer.short_filter, i == LAYERS - 2
            if length <= FFT_SIZE:
                kernels.convolve(z_in, short.weight, short.bias, tokens, spectra[i], y, processors)
            else:
                plain = z.transpose(1, 2).flatten(2) if i else z_in.T[tokens].mT
                y = convolve_by_cufft(plain, short, filters[i])
            x_out = x_last if final else x
            kernels.dense(*dense[i], y, x_in, tokens, last, x_out, z, final, processors)
            x_in, z_in = x, z

        layer = backbone.layers[-1]
        short, y = layer.mixer.short_filter, x.new_empty(batch, WIDTH)
        kernels.convolve_last(z, short.weight, short.bias, tokens, filters[-1], last, y)
        x = x_last + layer.mixer.out_proj(y)
        x = x + layer.mlp.fc2(F.gelu(layer.mlp.fc1(layer.norm2(x)), approximate="tanh"))
        return self.model.score(backbone.ln_f(x))
