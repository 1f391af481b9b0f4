"""The weights and filters as the kernels read them. They are made once for each length."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from weights import INNER, LAYERS, WIDTH

FFT_SIZE = 16384  # rows of more than half this go to cuFFT


def long_filter(filter_fn: nn.Module, length: int) -> Tensor:
    """The taps, [length, WIDTH]. The skip term d · u is one more weight on the first tap."""
    h = filter_fn.pos_emb.z[0, :length]
    for module in filter_fn.implicit_filter:
        h = module(h) if isinstance(module, nn.Linear) else torch.sin(module.freq * h)
    decay = filter_fn.pos_emb.t[0, :length] * filter_fn.modulation.deltas[0].abs()
    h = h * (torch.exp(-decay) + 0.05)
    h[0] += filter_fn.bias
    return h


def into_slabs(weight: Tensor) -> Tensor:
    """[outputs, inputs] to [outputs / 128, inputs / 64] slabs, as the dense kernel reads them."""
    high = weight.bfloat16()
    halves = torch.stack([high, (weight - high.float()).bfloat16()])
    pieces = halves.view(2, len(weight) // 128, 128, -1, 8, 8).permute(1, 3, 0, 2, 4, 5)
    row, piece = (torch.arange(n, device=weight.device) for n in (128, 8))
    return pieces[:, :, :, row[:, None], piece ^ (row[:, None] % 8)].flatten(2)


def after_norm(linear: nn.Module, norm: nn.Module) -> tuple[Tensor, Tensor]:
    return linear.weight * norm.weight, linear.bias + linear.weight @ norm.bias


def pack_dense(layer: nn.Module, following: nn.Module) -> tuple[Tensor, Tensor]:
    """The slabs and the biases from one layer's out_proj to the next one's in_proj."""
    out_proj, fc2 = layer.mixer.out_proj, layer.mlp.fc2
    fc1, fc1_bias = after_norm(layer.mlp.fc1, layer.norm2)
    in_proj, in_bias = after_norm(following.mixer.in_proj, following.norm1)
    fc2_slabs = into_slabs(fc2.weight).transpose(0, 1).reshape(INNER // 128, 4, -1)
    mlp = torch.cat([into_slabs(fc1), fc2_slabs], dim=1)
    slabs = [into_slabs(out_proj.weight).flatten(), mlp.flatten(), into_slabs(in_proj).flatten()]
    return torch.cat(slabs), torch.cat([out_proj.bias, fc1_bias, fc2.bias, in_bias])


def scrambled_spectrum(h: Tensor) -> Tensor:
    """Frequency a + 32 (b + 16 c) + 1024 d goes to [c, d, a, b], where the FFT kernel has it."""
    spectrum = torch.fft.fft(h, FFT_SIZE, norm="forward")
    return spectrum.reshape(WIDTH, 16, 2, 16, 32).permute(0, 2, 1, 4, 3).contiguous()


class Packed(NamedTuple):
    """All that depends on the weights and the length alone."""

    length: int
    processors: int
    table: Tensor  # layer 0's in_proj of each token, [3 WIDTH, 16]
    dense: list[tuple[Tensor, Tensor]]
    filters: list[Tensor]  # [WIDTH, length]
    spectra: list[Tensor]


def pack(backbone: nn.Module, length: int) -> Packed:
    layers, embeddings = backbone.layers, backbone.embeddings.word_embeddings.weight
    card = torch.cuda.get_device_properties(embeddings.device)
    if card.major != 9:
        raise RuntimeError(f"this solution needs an H100 or H200, not {card.name}")
    table = layers[0].mixer.in_proj(layers[0].norm1(embeddings)).T.contiguous()
    dense = [pack_dense(layers[i], layers[i + 1]) for i in range(LAYERS - 1)]
    taps = [long_filter(layer.mixer.filter_fn, length).T for layer in layers]
    filters = [F.pad(h, (0, length - h.shape[1])).contiguous() for h in taps]
    spectra = [scrambled_spectrum(h) for h in filters[:-1]]
    return Packed(length, card.multi_processor_count, table, dense, filters, spectra)
