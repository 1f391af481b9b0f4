"""hyenadna_classifier with two Triton kernels: a linear layer, and the short filter with its gate.

The linear layers are most of the work. They run on tensor cores as three TF32 products, which
together are as exact as float32. The long convolution stays with cuFFT.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

LAYERS, WIDTH, INNER, ORDER, POSITIONS, PAD = 4, 256, 1024, 64, 32770, 4

TILE = tl.constexpr(64)  # rows and columns of an output, in each program
DEPTH = tl.constexpr(32)  # terms of a matrix product, in each step


@triton.jit
def linear_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor | None,
    out: tl.tensor,
    rows: int,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    GELU: tl.constexpr,
) -> None:
    # Neighbouring programs share their rows of x, and so find them in the cache.
    m = tl.program_id(0).to(tl.int64) // (OUT // TILE) * TILE + tl.arange(0, TILE)[:, None]
    n = tl.program_id(0) % (OUT // TILE) * TILE + tl.arange(0, TILE)[None, :]
    y = tl.zeros((TILE, TILE), tl.float32)
    for first in range(0, IN, DEPTH):
        k = first + tl.arange(0, DEPTH)
        x_tile = tl.load(x + m * IN + k[None, :], mask=m < rows, other=0.0)
        y += tl.dot(x_tile, tl.load(weight + n * IN + k[:, None]), input_precision="tf32x3")
    y += tl.load(bias + n)
    if GELU:  # (1 + tanh z) / 2 is sigmoid 2z
        y *= tl.sigmoid(1.5957691216057308 * (y + 0.044715 * y * y * y))
    if residual is not None:
        y += tl.load(residual + m * OUT + n, mask=m < rows)
    tl.store(out + m * OUT + n, y, mask=m < rows)


def linear(x: Tensor, layer: nn.Module, gelu: bool = False, add: Tensor | None = None) -> Tensor:
    outputs, inputs = layer.weight.shape
    out = x.new_empty(*x.shape[:-1], outputs)
    rows = x.numel() // inputs
    grid = (triton.cdiv(rows, TILE.value) * outputs // TILE.value,)
    weights = layer.weight, layer.bias
    linear_kernel[grid](x.contiguous(), *weights, add, out, rows, inputs, outputs, gelu)
    return out


@triton.jit
def short_filter(
    row: tl.tensor,
    taps: tl.tensor,
    bias: tl.tensor,
    t: tl.tensor,
    c: tl.tensor,
    length: int,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    y = tl.load(bias + c)
    for lag in tl.static_range(3):
        x = tl.load(row + (t - lag) * CHANNELS + c, mask=(t >= lag) & (t < length), other=0.0)
        y = y + tl.load(taps + 3 * c + 2 - lag) * x
    return y


@triton.jit
def gate_kernel(
    projected: tl.tensor,
    taps: tl.tensor,
    bias: tl.tensor,
    x0_out: tl.tensor,
    u_out: tl.tensor,
    length: int,
    WIDTH: tl.constexpr,
) -> None:
    """[batch, length, 3 WIDTH] to x0 and u = v · x1, each [batch, WIDTH, length] for the FFT."""
    b = tl.program_id(2).to(tl.int64)
    t = tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None]
    c = tl.program_id(0) * TILE + tl.arange(0, TILE)[None, :]
    row = projected + b * length * 3 * WIDTH
    x0 = short_filter(row, taps, bias, t, c, length, 3 * WIDTH)
    x1 = short_filter(row, taps, bias, t, c + WIDTH, length, 3 * WIDTH)
    v = short_filter(row, taps, bias, t, c + 2 * WIDTH, length, 3 * WIDTH)
    at = (b * WIDTH + c) * length + t
    tl.store(x0_out + at, x0, mask=t < length)
    tl.store(u_out + at, v * x1, mask=t < length)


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


def mix(x: Tensor, mixer: nn.Module) -> Tensor:
    """The mixer up to its output projection."""
    batch, length, _ = x.shape
    x0, u = x.new_empty(2, batch, WIDTH, length)
    short = mixer.short_filter
    grid = (WIDTH // TILE.value, triton.cdiv(length, TILE.value), batch)
    gate_kernel[grid](linear(x, mixer.in_proj), short.weight, short.bias, x0, u, length, WIDTH)

    size = 2 * length  # so that the circular convolution is a causal one
    h = long_filter(mixer.filter_fn, length).T
    y = torch.fft.irfft(torch.fft.rfft(u, size) * torch.fft.rfft(h, size), size)
    return (x0 * y[..., :length]).mT


class ModelNew(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = model_weights()

    @torch.no_grad()
    def forward(self, input_ids: Tensor) -> Tensor:
        batch, length = input_ids.shape
        backbone = self.model.hyena.backbone
        x = backbone.embeddings.word_embeddings(input_ids)
        for layer in backbone.layers:
            x = linear(mix(layer.norm1(x), layer.mixer), layer.mixer.out_proj, add=x)
            x = linear(linear(layer.norm2(x), layer.mlp.fc1, gelu=True), layer.mlp.fc2, add=x)

        # The head reads one position: the one before the first pad, or else the last.
        last = ((input_ids == PAD).int().argmax(dim=1) - 1) % length
        pooled = x[torch.arange(batch, device=x.device), last]
        return self.model.score(backbone.ln_f(pooled))
