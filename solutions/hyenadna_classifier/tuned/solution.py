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

TOKENS = 128  # y lies as [batch, length / TOKENS, WIDTH, TOKENS]
PROJECTED = WIDTH * (2 * TOKENS + 8)  # floats in a `Projected` of common.cuh, of which z consists
SOURCES = ["bindings.cpp", "convolve.cu", "dense.cu", "tokens.cu"]

kernels = load(
    name="hyenadna_classifier_tuned",
    sources=[str(Path(__file__).with_name(name)) for name in SOURCES],
    extra_cuda_cflags=["-O3", "-gencode=arch=compute_90a,code=sm_90a"],
)


def convolve_by_cufft(z: Tensor, taps: Tensor, windows: Tensor, h: Tensor) -> Tensor:
    batch, length = len(windows), h.shape[1]
    x0, u = z.new_empty(2, batch, WIDTH, length)
    kernels.unpack(z, taps, windows, x0, u)
    spectrum = torch.fft.rfft(u, 2 * length) * torch.fft.rfft(h, 2 * length)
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
        batch, length = len(input_ids), input_ids.shape[1] + -input_ids.shape[1] % TOKENS
        if self.packed is None or self.packed.length != length:
            self.packed = pack(backbone, length)
        _, processors, x_in, z_in, dense, taps, filters, spectra = self.packed

        windows = input_ids.new_empty(batch, length // 4, dtype=torch.int32)
        last = windows.new_empty(batch)
        kernels.read_tokens(input_ids.long().contiguous(), windows, last)
        x, x_last = x_in.new_empty(batch, length, WIDTH), x_in.new_empty(batch, WIDTH)
        y, z = torch.empty_like(x), x.new_empty(batch, length // TOKENS, PROJECTED)
        for i in range(LAYERS - 1):
            if length <= FFT_SIZE:
                kernels.convolve(z_in, taps[i], windows, spectra[i], y, processors)
            else:
                y = convolve_by_cufft(z_in, taps[i], windows, filters[i])
            final = i == LAYERS - 2
            x_out = x_last if final else x
            weights = (*dense[i], taps[i + 1])
            kernels.dense(*weights, y, x_in, windows, last, x_out, z, final, processors)
            x_in, z_in = x, z

        layer, y = backbone.layers[-1], x.new_empty(batch, WIDTH)
        kernels.convolve_last(z, taps[-1], windows, filters[-1], last, y)
        x = x_last + layer.mixer.out_proj(y)
        x = x + layer.mlp.fc2(F.gelu(layer.mlp.fc1(layer.norm2(x)), approximate="tanh"))
        return self.model.score(backbone.ln_f(x))
