"""HyenaDNA (small, 32k) as a sequence classifier with two labels.

The architecture and the parameter names are those of LongSafari/hyenadna-small-32k-seqlen-hf.
The weights are seeded unless KBENCH_HYENADNA_WEIGHTS names a folder or a hub id. No code from the
checkpoint runs, and the head stays seeded because the checkpoint has none.
"""

import math
import os
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers import initialization as init
from transformers.modeling_outputs import SequenceClassifierOutput

PAD = 4
BASES = (7, 11)  # A, C, G and T are tokens 7 to 10


class HyenaConfig(PreTrainedConfig):
    model_type = "hyenadna"

    def __init__(
        self,
        vocab_size: int = 12,
        d_model: int = 256,
        d_inner: int = 1024,
        n_layer: int = 4,
        filter_order: int = 64,
        max_seq_len: int = 32770,
        layer_norm_epsilon: float = 1e-5,
        pad_token_id: int = PAD,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.vocab_size = vocab_size
        self.d_model = d_model
        self.d_inner = d_inner
        self.n_layer = n_layer
        self.filter_order = filter_order
        self.max_seq_len = max_seq_len
        self.layer_norm_epsilon = layer_norm_epsilon
        self.pad_token_id = pad_token_id


class Positions(nn.Module):
    """For each position, the time `t` in [0, 1] and five features `z`."""

    def __init__(self, length: int) -> None:
        super().__init__()
        n = torch.arange(length)[None, :, None]
        t = n / (length - 1)
        angle = 2 * math.pi / length * n * torch.tensor([1e-4, 1])
        self.z = nn.Buffer(torch.cat([t, angle.cos(), -angle.sin()], dim=-1))
        self.t = nn.Buffer(t)


class Sine(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.freq = nn.Parameter(torch.empty(1, width))

    def forward(self, x: Tensor) -> Tensor:
        return torch.sin(self.freq * x)


class Modulation(nn.Module):
    """A window that decays at its own rate in each channel."""

    def __init__(self, width: int) -> None:
        super().__init__()
        rates = 1 / 1.5 + (1 / 0.3 - 1 / 1.5) * torch.arange(width) / (width - 1)
        self.deltas = nn.Buffer(math.log(0.01) * rates[None, None])

    def forward(self, t: Tensor) -> Tensor:
        return torch.exp(-t * self.deltas.abs()) + 0.05


class Filter(nn.Module):
    """The taps of the long convolution. They depend on the weights alone."""

    def __init__(self, config: HyenaConfig) -> None:
        super().__init__()
        order = config.filter_order
        sine = Sine(order)
        self.bias = nn.Parameter(torch.empty(config.d_model))
        self.pos_emb = Positions(config.max_seq_len)
        self.implicit_filter = nn.Sequential(
            *(nn.Linear(5, order), sine),
            *(nn.Linear(order, order), sine),
            *(nn.Linear(order, order), sine),
            nn.Linear(order, config.d_model, bias=False),
        )
        self.modulation = Modulation(config.d_model)

    def forward(self, length: int) -> Tensor:
        z, t = self.pos_emb.z[:, :length], self.pos_emb.t[:, :length]
        return (self.implicit_filter(z) * self.modulation(t)).mT  # [1, width, length]


class Mixer(nn.Module):
    def __init__(self, config: HyenaConfig) -> None:
        super().__init__()
        width = config.d_model
        self.in_proj = nn.Linear(width, 3 * width)
        self.short_filter = nn.Conv1d(3 * width, 3 * width, 3, padding=2, groups=3 * width)
        self.filter_fn = Filter(config)
        self.out_proj = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        length = x.shape[1]
        x0, x1, v = self.short_filter(self.in_proj(x).mT)[..., :length].chunk(3, dim=1)
        u = v * x1
        # Twice the length, so that the circular convolution is a causal one.
        size = 2 * length
        spectrum = torch.fft.rfft(u, size) * torch.fft.rfft(self.filter_fn(length), size)
        y = torch.fft.irfft(spectrum, size)[..., :length] + self.filter_fn.bias[:, None] * u
        return self.out_proj((x0 * y).mT)


class Mlp(nn.Module):
    def __init__(self, config: HyenaConfig) -> None:
        super().__init__()
        self.fc1 = nn.Linear(config.d_model, config.d_inner)
        self.fc2 = nn.Linear(config.d_inner, config.d_model)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(F.gelu(self.fc1(x), approximate="tanh"))


class Layer(nn.Module):
    def __init__(self, config: HyenaConfig) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(config.d_model, config.layer_norm_epsilon)
        self.mixer = Mixer(config)
        self.norm2 = nn.LayerNorm(config.d_model, config.layer_norm_epsilon)
        self.mlp = Mlp(config)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.mixer(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class Backbone(nn.Module):
    def __init__(self, config: HyenaConfig) -> None:
        super().__init__()
        rows = 8 * math.ceil(config.vocab_size / 8)
        self.embeddings = nn.ModuleDict({"word_embeddings": nn.Embedding(rows, config.d_model)})
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.n_layer))
        self.ln_f = nn.LayerNorm(config.d_model, config.layer_norm_epsilon)

    def forward(self, input_ids: Tensor) -> Tensor:
        x = self.embeddings["word_embeddings"](input_ids)
        for layer in self.layers:
            x = layer(x)
        return self.ln_f(x)


class HyenaDNAForSequenceClassification(PreTrainedModel):
    config_class = HyenaConfig
    base_model_prefix = "hyena"
    _keys_to_ignore_on_load_unexpected = (r"^lm_head\.",)
    # The three sines of a filter are one module, and a checkpoint may hold its weight only once.
    _keys_to_ignore_on_load_missing = (r"implicit_filter\.[35]\.freq",)
    _keys_to_ignore_on_save = tuple(
        f"hyena.backbone.layers.{layer}.mixer.filter_fn.implicit_filter.{sine}.freq"
        for layer in range(HyenaConfig().n_layer)
        for sine in (3, 5)
    )

    def __init__(self, config: HyenaConfig) -> None:
        super().__init__(config)
        self.hyena = nn.ModuleDict({"backbone": Backbone(config)})
        self.score = nn.Linear(config.d_model, config.num_labels, bias=False)
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        """The stock scales, except that nothing starts constant: zeros and ones hide mistakes."""
        if isinstance(module, nn.Linear | nn.Embedding):
            for parameter in module.parameters():
                init.normal_(parameter, std=0.02)
        elif isinstance(module, nn.LayerNorm):
            init.normal_(module.weight, mean=1, std=0.2)
            init.normal_(module.bias, std=0.02)
        elif isinstance(module, nn.Conv1d):
            init.uniform_(module.weight, -(3**-0.5), 3**-0.5)
            init.normal_(module.bias, std=0.02)
        elif isinstance(module, Sine):
            init.normal_(module.freq, mean=10, std=1)
        elif isinstance(module, Filter):
            init.normal_(module.bias)

    def forward(self, input_ids: Tensor) -> SequenceClassifierOutput:
        """Classify each row by one position: the one before its first pad, or else its last."""
        batch, length = input_ids.shape
        first_pad = (input_ids == self.config.pad_token_id).int().argmax(dim=1)  # 0 with none
        hidden = self.hyena["backbone"](input_ids)
        rows = torch.arange(batch, device=input_ids.device)
        return SequenceClassifierOutput(logits=self.score(hidden[rows, (first_pad - 1) % length]))


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        if weights := os.environ.get("KBENCH_HYENADNA_WEIGHTS"):
            self.model = HyenaDNAForSequenceClassification.from_pretrained(weights, dtype="float32")
        else:
            self.model = HyenaDNAForSequenceClassification(HyenaConfig())

    def forward(self, input_ids: Tensor) -> SequenceClassifierOutput:
        """int64 tokens [batch, length] to an output whose `logits` are float32 [batch, 2]."""
        return self.model(input_ids)


def get_inputs(batch: int = 32, length: int = 8192, pads: str = "none") -> list[Tensor]:
    """`pads` is "none", "right" (rows of any length from 0 up) or "anywhere" (all 12 tokens)."""
    tokens = torch.randint(*((0, 12) if pads == "anywhere" else BASES), (batch, length))
    if pads == "right":
        ends = torch.randint(1, length, (batch, 1))
        ends[0], ends[-1] = 0, length
        tokens = tokens.masked_fill(torch.arange(length) >= ends, PAD)
    return [tokens]


def get_init_inputs() -> list[object]:
    return []
