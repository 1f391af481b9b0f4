"""Small models, and the steps between capture and apply."""

import math
from pathlib import Path

import kbench
import torch.nn.functional as F
from kbench.formats import starter
from kbench.storage import store
from torch import Tensor, nn

SCALE = 1 / math.sqrt(2)


def gate(a: Tensor, b: Tensor) -> Tensor:
    return F.silu(a) * b * SCALE  # This comment is copied.


class Gated(nn.Module):
    def __init__(self, width, hidden, act=None):
        super().__init__()
        self.a, self.b = nn.Linear(width, hidden), nn.Linear(width, hidden)
        self.out, self.act = nn.Linear(hidden, width), act or nn.Identity()

    def forward(self, x: Tensor, shift: float = 0.0) -> tuple[Tensor, None]:
        return self.act(self.out(gate(self.a(x), self.b(x)))) + shift, None


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Gated(16, 32), Gated(16, 32), Gated(16, 48, nn.Tanh())])

    def forward(self, x):
        for block in self.blocks:
            y, _ = block(x, shift=0.5)
            x = x + y
        return x


def llama(**settings):
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=100,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.2,
    )
    return transformers.AutoModelForCausalLM.from_config(config, **settings).eval()


def submitted(problem, source=None, runs="runs", device="cpu", **options):
    source = source or starter.solution_for(kbench.Problem.from_path(problem))
    request = kbench.Request.from_text(source, Path(problem), device=device, **options)
    verdict = kbench.evaluate(request)
    assert verdict.ok, verdict.summary
    return store.save(verdict, request.source, Path(runs).absolute())
