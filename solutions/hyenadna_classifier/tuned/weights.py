"""Modules that only hold the weights, under the reference's names."""

import torch
from torch import Tensor, nn

LAYERS, WIDTH, INNER, ORDER, POSITIONS = 4, 256, 1024, 64, 32770


def group(**members: nn.Module | Tensor) -> nn.Module:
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
