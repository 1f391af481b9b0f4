"""Each bundled reference against an independent statement of its mathematics, in float64."""

import copy
import functools
import inspect
import math
import runpy
import tomllib
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.testing import assert_close

PROBLEMS = Path(__file__).parents[2] / "problems"
NAMES = ["add_rmsnorm", "gated_delta_attention", "gdn_chunk_prefill", "hyenadna_classifier"]
FLOAT64 = {"rtol": 1e-9, "atol": 1e-9}


@functools.cache
def source(name: str) -> dict[str, Any]:
    return runpy.run_path(str(PROBLEMS / name / "model.py"))


def manifest(name: str) -> dict[str, Any]:
    return tomllib.loads((PROBLEMS / name / "problem.toml").read_text())


def cpu_cases(name: str) -> list[Any]:
    cases = manifest(name)["timed"] + manifest(name)["check"]
    return [pytest.param(case["args"] | case.get("cpu", {}), id=case["name"]) for case in cases]


def build(name: str) -> nn.Module:
    torch.manual_seed(0)
    return source(name)["Model"](*source(name)["get_init_inputs"]()).requires_grad_(False)


def draw(name: str, **args: Any) -> list[Tensor]:
    torch.manual_seed(1)
    return source(name)["get_inputs"](**args)


def doubled(inputs: list[Tensor]) -> list[Tensor]:
    return [x.double() if x.is_floating_point() else x for x in inputs]


def relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


@pytest.mark.parametrize("name", NAMES)
def test_default_inputs_are_the_first_timed_shape(name: str) -> None:
    defaults = inspect.signature(source(name)["get_inputs"]).parameters
    for key, value in manifest(name)["timed"][0]["args"].items():
        assert np.array_equal(defaults[key].default, value)


@pytest.mark.parametrize("args", cpu_cases("add_rmsnorm"))
def test_add_rmsnorm_is_rms_norm_of_the_sum(args: dict[str, Any]) -> None:
    model, inputs = build("add_rmsnorm"), draw("add_rmsnorm", **args)
    x, residual, weight = doubled(inputs)
    expected = F.rms_norm(x + residual, weight.shape, weight, model.eps)
    assert_close(model(x, residual, weight), (expected, x + residual), **FLOAT64)

    out, residual_out = model(*inputs)
    assert_close(out, expected.to(inputs[0].dtype), rtol=2e-3, atol=1e-5)
    assert_close(residual_out, (x + residual).to(inputs[0].dtype))


def test_uneven_rows_reach_eps_and_overflow_float16_squares() -> None:
    x, residual, _ = draw("add_rmsnorm", tokens=57, uneven_rows=True)
    total = x + residual
    assert total.isfinite().all() and total[-1].square().isinf().any()
    assert total[0].double().square().mean() < build("add_rmsnorm").eps / 10


@pytest.mark.parametrize("args", cpu_cases("gated_delta_attention"))
def test_gated_delta_attention_is_attention_with_decay(args: dict[str, Any]) -> None:
    q, k, v, gate = doubled(draw("gated_delta_attention", **args))
    expected = torch.zeros_like(v)
    for s in range(q.shape[1]):
        decay = torch.cat([torch.ones_like(gate[:, :1]), gate[:, s + 1 :]], dim=1).cumprod(dim=1)
        expected[:, s:] += (q[:, s:] * k[:, s, None]).sum(-1, keepdim=True) * decay * v[:, s, None]
    assert_close(build("gated_delta_attention")(q, k, v, gate), expected, **FLOAT64)


def delta_rule_by_token(*inputs: Tensor) -> tuple[Tensor, Tensor]:
    q, k, v, g, beta, states, cu_seqlens = inputs[:7]
    out, states = torch.empty_like(v), states.clone()
    key_head = torch.arange(v.shape[2]) // (v.shape[2] // k.shape[2])
    for state, (start, end) in zip(states, pairwise(cu_seqlens.tolist()), strict=True):
        for t in range(start, end):
            state *= g[0, t, :, None, None].exp()
            error = v[0, t] - torch.einsum("hvk,hk->hv", state, k[0, t, key_head])
            state += torch.einsum("h,hv,hk->hvk", beta[0, t], error, k[0, t, key_head])
            out[0, t] = torch.einsum("hvk,hk->hv", state, q[0, t, key_head])
    return out / math.sqrt(q.shape[-1]), states


@pytest.mark.parametrize("args", cpu_cases("gdn_chunk_prefill"))
def test_gdn_chunks_equal_the_per_token_rule(args: dict[str, Any]) -> None:
    model, inputs = build("gdn_chunk_prefill"), draw("gdn_chunk_prefill", **args)
    expected = delta_rule_by_token(*doubled(inputs))
    assert_close(model(*doubled(inputs)), expected, **FLOAT64)

    output, final_state = model(*inputs)
    assert (output.dtype, final_state.dtype) == (torch.bfloat16, torch.float32)
    assert relative_error(output, expected[0]) < 2**-8
    assert relative_error(final_state, expected[1]) < 1e-4


def test_gdn_equals_qwen3_next() -> None:
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

    inputs = draw("gdn_chunk_prefill", lengths=[150], heads=2, decay=0.1)
    q, k, v, g, beta, state = (x.float() for x in inputs[:6])
    # Unwrapped, because transformers hands the call to FLA where that is installed.
    expected, expected_state = inspect.unwrap(torch_chunk_gated_delta_rule)(
        *(x.repeat_interleave(2, dim=2) for x in (q, k)),
        *(v, g, beta),
        initial_state=state.mT,
        output_final_state=True,
    )
    output, final_state = build("gdn_chunk_prefill")(q, k, v, g, beta, state, *inputs[6:])
    assert relative_error(output, expected) < 1e-5
    assert relative_error(final_state, expected_state.mT) < 1e-5


def test_gdn_output_is_a_view_of_the_buffer() -> None:
    model = build("gdn_chunk_prefill")
    *inputs, buffer = draw("gdn_chunk_prefill", lengths=[70], heads=1, output_buffer=True)
    output, _ = model(*inputs, buffer)
    assert output.data_ptr() == buffer.data_ptr()
    assert torch.equal(buffer, model(*inputs)[0][0])


@pytest.mark.parametrize("flat", [False, True])
def test_gdn_leaves_the_rest_of_a_longer_buffer_alone(flat: bool) -> None:
    model, sizes = build("gdn_chunk_prefill"), {"lengths": [70], "heads": 1, "spare_tokens": 9}
    *inputs, buffer = draw("gdn_chunk_prefill", output_buffer=True, **sizes)
    rest = buffer[70:].clone()
    output, _ = model(*inputs, buffer.flatten() if flat else buffer)
    assert output.data_ptr() == buffer.data_ptr()
    assert torch.equal(output, model(*inputs)[0])
    assert len(rest) == 9 and torch.equal(buffer[70:], rest)


def test_gdn_chunk_tables() -> None:
    inputs = draw("gdn_chunk_prefill", lengths=[64, 128], heads=1, spare_rows=True)
    cu_seqlens, chunk_indices, chunk_offsets = (x.tolist() for x in inputs[6:])
    assert (cu_seqlens, chunk_offsets) == ([0, 64, 192], [0, 1, 3])
    assert chunk_indices == [[0, 0], [1, 0], [1, 1], [1, 2]]


def hyena_filter(weights: dict[str, np.ndarray], length: int) -> np.ndarray:
    n, positions = np.arange(length)[:, None], 32770
    tau, omega = n / (positions - 1), 2 * np.pi * n / positions * np.array([1e-4, 1])
    h = np.hstack([tau, np.cos(omega), -np.sin(omega)])
    for i in (0, 2, 4):
        h = h @ weights[f"implicit_filter.{i}.weight"].T + weights[f"implicit_filter.{i}.bias"]
        h = np.sin(weights["implicit_filter.1.freq"] * h)
    delta = np.log(0.01) * (1 / 1.5 + (1 / 0.3 - 1 / 1.5) * np.arange(256) / 255)
    return h @ weights["implicit_filter.6.weight"].T * (np.exp(-tau * np.abs(delta)) + 0.05)


def hyena_by_numpy(weights: dict[str, np.ndarray], tokens: list[int]) -> np.ndarray:
    """One row, cut at the position that the head reads, with direct convolutions."""

    def under(prefix: str) -> dict[str, np.ndarray]:
        return {k.removeprefix(prefix): v for k, v in weights.items() if k.startswith(prefix)}

    def linear(x: np.ndarray, name: str) -> np.ndarray:
        return x @ w[f"{name}.weight"].T + w[f"{name}.bias"]

    def norm(x: np.ndarray, name: str) -> np.ndarray:
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * w[f"{name}.weight"] + w[f"{name}.bias"]

    def convolve(x: np.ndarray, taps: np.ndarray) -> np.ndarray:
        return np.stack([np.convolve(a, b)[: len(x)] for a, b in zip(x.T, taps, strict=True)], 1)

    if 4 in tokens and tokens[0] != 4:
        tokens = tokens[: tokens.index(4)]
    x = weights["hyena.backbone.embeddings.word_embeddings.weight"][tokens]
    for i in range(4):
        w = under(f"hyena.backbone.layers.{i}.")
        projected = linear(norm(x, "norm1"), "mixer.in_proj")
        filtered = convolve(projected, w["mixer.short_filter.weight"][:, 0, ::-1])
        x0, x1, v = np.split(filtered + w["mixer.short_filter.bias"], 3, axis=1)
        h = hyena_filter(under(f"hyena.backbone.layers.{i}.mixer.filter_fn."), len(x))
        y = convolve(v * x1, h.T) + w["mixer.filter_fn.bias"] * v * x1
        x = x + linear(x0 * y, "mixer.out_proj")
        z = linear(norm(x, "norm2"), "mlp.fc1")
        gelu = z / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z**3)))
        x = x + linear(gelu, "mlp.fc2")
    w = under("hyena.backbone.")
    return weights["score.weight"] @ norm(x[-1], "ln_f")


@pytest.fixture(scope="module")
def hyena() -> nn.Module:
    return build("hyenadna_classifier")


@pytest.mark.parametrize("args", cpu_cases("hyenadna_classifier"))
def test_hyenadna_equals_direct_convolutions(hyena: nn.Module, args: dict[str, Any]) -> None:
    (tokens,) = draw("hyenadna_classifier", **args)
    weights = {key: value.double().numpy() for key, value in hyena.model.state_dict().items()}
    expected = torch.tensor(np.stack([hyena_by_numpy(weights, row) for row in tokens.tolist()]))
    # The stored position features are float32, which bounds the agreement.
    assert relative_error(copy.deepcopy(hyena).double()(tokens).logits, expected) < 1e-6
    assert relative_error(hyena(tokens).logits, expected) < 1e-5


def test_hyenadna_has_the_size_of_the_checkpoint(hyena: nn.Module) -> None:
    assert sum(parameter.numel() for parameter in hyena.parameters()) == 3_278_080
    assert len(hyena.state_dict()) == 116
    assert all(parameter.std() > 0 for parameter in hyena.parameters())


def test_hyenadna_answer_depends_on_distant_tokens(hyena: nn.Module) -> None:
    (tokens,) = draw("hyenadna_classifier", batch=2, length=512)
    changed = torch.cat([tokens[:, :128].flip(0), tokens[:, 128:]], dim=1)
    assert relative_error(hyena(changed).logits, hyena(tokens).logits) > 1e-2


@pytest.mark.parametrize("left_out", [(), (".3.freq", ".5.freq")], ids=["all", "shared_once"])
def test_hyenadna_loads_a_checkpoint_and_keeps_its_head_seeded(
    hyena: nn.Module, tmp_path: Path, monkeypatch: pytest.MonkeyPatch, left_out: tuple[str, ...]
) -> None:
    backbone = {k: v + 0.5 for k, v in hyena.model.state_dict().items() if k != "score.weight"}
    stored = {key: value for key, value in backbone.items() if not key.endswith(left_out)}
    save_file(stored | {"lm_head.weight": torch.ones(16, 256)}, tmp_path / "model.safetensors")
    config = copy.deepcopy(hyena.model.config)
    config.auto_map = {"AutoConfig": "configuration_hyena.HyenaConfig"}
    config.save_pretrained(tmp_path)
    (tmp_path / "configuration_hyena.py").write_text("raise SystemExit('remote code ran')")

    monkeypatch.setenv("KBENCH_HYENADNA_WEIGHTS", str(tmp_path))
    loaded, again = (build("hyenadna_classifier").model.state_dict() for _ in range(2))
    head = loaded.pop("score.weight")
    assert_close(dict(loaded), backbone, rtol=0, atol=0)
    assert torch.equal(head, again["score.weight"]) and 0.015 < head.std() < 0.025
