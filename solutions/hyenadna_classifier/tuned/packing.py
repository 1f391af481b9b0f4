"""The weights and filters as the kernels read them. They are made once for each length."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from weights import INNER, LAYERS, WIDTH

FFT_SIZE = 8192  # longer rows go to cuFFT
LOST_SCALE = 2048


def long_filter(filter_fn: nn.Module, length: int) -> Tensor:
    """The taps, [length, WIDTH]. The skip term d · u is one more weight on the first tap."""
    h = filter_fn.pos_emb.z[0, :length]
    for module in filter_fn.implicit_filter:
        h = module(h) if isinstance(module, nn.Linear) else torch.sin(module.freq * h)
    decay = filter_fn.pos_emb.t[0, :length] * filter_fn.modulation.deltas[0].abs()
    h = h * (torch.exp(-decay) + 0.05)
    h[0] += filter_fn.bias
    return h


class Slabs(NamedTuple):
    """[outputs / 128, inputs / 64] slabs of each part, as `products.cuh` reads them."""

    high: Tensor
    low: Tensor
    unit: Tensor

    @property
    def by_outputs(self) -> Tensor:
        return torch.cat([self.low, self.high], dim=1)


def into_slabs(weight: Tensor) -> Slabs:
    unit = 2.0 ** (weight.abs().max().frexp().exponent - 15)  # for the top of float16's range
    weight = weight / unit
    high = weight.half()
    low = torch.stack([weight / LOST_SCALE, weight - high], dim=2).to(torch.float8_e4m3fn)
    parts = torch.stack([high.view(torch.int16), low.flatten(1).view(torch.int16)])
    pieces = parts.view(2, len(weight) // 128, 128, -1, 8, 8).transpose(2, 3)
    row, piece = (torch.arange(n, device=weight.device) for n in (128, 8))
    return Slabs(*pieces[:, :, :, row[:, None], piece ^ (row[:, None] % 8)].flatten(3), unit)


def after_norm(linear: nn.Module, norm: nn.Module) -> tuple[Tensor, Tensor]:
    return linear.weight * norm.weight, linear.bias + linear.weight @ norm.bias


def centred(outputs: Tensor) -> Tensor:
    """Only LayerNorms read x, so what is added to it may as well have a mean of zero."""
    return outputs - outputs.mean(dim=0)


def pair_gates(outputs: Tensor) -> Tensor:
    """in_proj's outputs, with x1 and v in turns of eight, so that a thread has both."""
    pairs = outputs[WIDTH:].unflatten(0, (2, -1, 8)).transpose(0, 1)
    return torch.cat([outputs[:WIDTH], pairs.flatten(0, 2)])


def pack_dense(layer: nn.Module, following: nn.Module) -> tuple[Tensor, Tensor]:
    """The slabs and the biases from one layer's out_proj to the next one's in_proj."""
    out_proj, out_bias = centred(layer.mixer.out_proj.weight), centred(layer.mixer.out_proj.bias)
    fc2, fc2_bias = centred(layer.mlp.fc2.weight), centred(layer.mlp.fc2.bias)
    fc1, fc1_bias = after_norm(layer.mlp.fc1, layer.norm2)
    in_proj, in_bias = map(pair_gates, after_norm(following.mixer.in_proj, following.norm1))
    out, up, down, into = map(into_slabs, (out_proj, fc1, fc2, in_proj))
    # In fc2's high slabs, the two halves of the outputs take turns every 16 inputs.
    high = into_slabs(fc2.view(2, 128, -1, 16).permute(1, 2, 0, 3).flatten(1)).high
    # The low ones' axes: half of the outputs, round of the MLP, half of its inputs, tile of a slab.
    low = down.low.reshape(2, INNER // 128, 2, 2, -1)
    rounds = (up.by_outputs, high.view(INNER // 128, -1), low.permute(1, 0, 3, 2, 4))
    mlp = torch.cat([part.flatten(1) for part in rounds], dim=1)
    slabs = torch.cat([part.flatten() for part in (out.by_outputs, mlp, into.by_outputs)])
    units = torch.stack([out.unit, up.unit, down.unit, into.unit])
    return slabs, torch.cat([fc2_bias / down.unit, units, out_bias, fc1_bias, in_bias])


def into_rows(embeddings: Tensor) -> Tensor:
    """Each as a `Row` of `dense.cu`, in which all eight tokens are the same."""
    blocks = embeddings.view(-1, WIDTH // 16, 1, 2, 4, 2).transpose(3, 4)
    return blocks.expand(-1, -1, 8, -1, -1, -1).flatten(1)


def scrambled_spectrum(h: Tensor) -> Tensor:
    """Frequency a + 8 b + 256 c + 512 d goes to [d, a, b, c], where the FFT kernel has it."""
    turned = h * torch.exp(-0.5j * torch.pi / FFT_SIZE * torch.arange(h.shape[1], device=h.device))
    spectrum = torch.fft.fft(turned, FFT_SIZE, norm="forward")
    return spectrum.reshape(WIDTH, 16, 2, 32, 8).permute(0, 1, 4, 3, 2).contiguous()


class Packed(NamedTuple):
    """All that depends on the weights and the length alone."""

    length: int
    processors: int
    embeddings: Tensor
    table: Tensor  # layer 0's in_proj of each token, and then zeros: [3 WIDTH, 32]
    dense: list[tuple[Tensor, Tensor]]
    taps: list[Tensor]  # the short filters, each with its bias: [3 WIDTH, 4]
    filters: list[Tensor]  # [WIDTH, length]
    spectra: list[Tensor]


def pack(backbone: nn.Module, length: int) -> Packed:
    layers, embeddings = backbone.layers, backbone.embeddings.word_embeddings.weight
    card = torch.cuda.get_device_properties(embeddings.device)
    if card.major != 9:
        raise RuntimeError(f"this solution needs an H100 or H200, not {card.name}")
    table = layers[0].mixer.in_proj(layers[0].norm1(embeddings)).T
    table = F.pad(table, (0, 32 - table.shape[1])).contiguous()
    dense = [pack_dense(layers[i], layers[i + 1]) for i in range(LAYERS - 1)]
    shorts = [layer.mixer.short_filter for layer in layers]
    taps = [torch.cat([short.weight[:, 0], short.bias[:, None]], dim=1) for short in shorts]
    longs = [long_filter(layer.mixer.filter_fn, length).T for layer in layers]
    filters = [F.pad(h, (0, length - h.shape[1])).contiguous() for h in longs]
    spectra = [scrambled_spectrum(h) for h in filters[:-1]]
    processors = card.multi_processor_count
    rows = into_rows(centred(embeddings.T).T.contiguous())
    return Packed(length, processors, rows, table, dense, taps, filters, spectra)
