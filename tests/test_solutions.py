"""The bundled solutions pass, and no one-line mutant of them does."""

import tomllib
from pathlib import Path

import pytest
import torch
from judging import next_seed, words
from kbench import Request, evaluate
from kbench.formats import catalog, starter
from kbench.formats.folders import read_solution
from kbench.schema.problem import Shape
from kbench.storage import store

ROOT = Path(__file__).parents[1]
MUTANTS = tomllib.loads((ROOT / "tests/problems/mutants.toml").read_text())["mutant"]
FEEDBACK = {
    "dropped_tail": "Only the tail",
    "bhtd_indexing": "[B, H, T, D]",
    "lost_state": "state is lost between chunks",
    "mean_pooling": "mean over all positions",
}
SOLUTIONS = [
    p for name in ("cpu", "simple", "tuned") for p in sorted(ROOT.glob(f"solutions/*/{name}"))
]
DIFFERENTIABLE = sorted({ROOT / m["solution"] for m in MUTANTS if m.get("backward")})
SMALL_FOR_GRADIENTS = {"gated_delta_attention": ["timed", "check"], "gdn_chunk_prefill": ["timed"]}


def device(path):
    return "cpu" if Path(path).name == "cpu" else "cuda"


def parameter(value, path, name=None):
    marks = [pytest.mark.gpu] * (device(path) == "cuda")
    return pytest.param(value, id=name or "/".join(path.parts[-2:]), marks=marks)


def for_gradients(name):
    """A reference that loops in Python needs a second for each gradient of a large shape."""
    problem = catalog.load(name)
    small = {
        kind: [
            s.model_copy(update={"args": s.arguments("cpu")}) for s in getattr(problem.spec, kind)
        ]
        for kind in SMALL_FOR_GRADIENTS.get(name, ())
    }
    return problem.model_copy(update={"spec": problem.spec.model_copy(update=small)})


@pytest.mark.parametrize("path", [parameter(p, p) for p in SOLUTIONS])
def test_a_bundled_solution_passes_with_kernels_of_its_own(path):
    verdict = evaluate(Request.from_file(path, device=device(path)))
    assert verdict.status == "passed", verdict.feedback
    assert verdict.own_kernel_share > 0
    assert all(c.result == "passed" for c in verdict.cases if c.kind != "wider")
    assert all(build.path == "fast" for build in verdict.builds)
    peers = {} if device(path) == "cpu" else catalog.load(path.parent.name).baselines
    assert [rival.name for rival in verdict.baselines] == list(peers)
    assert all(r.gain or r.note.endswith("is not installed") for r in verdict.baselines)


OTHER_PATHS = {
    "add_rmsnorm": [
        {"tokens": 700, "hidden": 5120},
        {"tokens": 9, "hidden": 16384, "dtype": "float32"},
    ],
    "gated_delta_attention": [
        {"batch": 3, "time": time, "heads": 5, "dim": dim, "gate_bias": 3.0}
        for time, dim in [(16, 64), (29, 40), (32, 24)]
    ],
    "gdn_chunk_prefill": [
        {"lengths": [4100], "heads": 2, "decay": 0.001, "state_scale": 10.0},
        {"lengths": [70, 8200], "heads": 1, "decay": 0.01},
        {"lengths": [4096], "heads": 8, "decay": 0.001, "identical_keys": True, "state_scale": 1.0},
    ],
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", OTHER_PATHS)
def test_a_tuned_solution_is_right_on_the_paths_that_its_problems_shapes_leave_out(name):
    problem = catalog.load(name)
    shapes = [Shape(name=str(args), args=args) for args in OTHER_PATHS[name]]
    spec = problem.spec.model_copy(update={"timed": shapes, "check": []})
    problem = problem.model_copy(update={"spec": spec})
    how = {"device": "cuda", "mode": "check"}
    verdict = evaluate(Request.from_file(ROOT / "solutions" / name / "tuned", problem, **how))
    assert verdict.status == "correct", verdict.feedback


@pytest.mark.parametrize("name", ["add_rmsnorm", "hyenadna_classifier"])
def test_the_compiled_baseline_is_right_where_it_runs_eagerly(name):
    source = catalog.load(name).baselines["torch.compile"]
    verdict = evaluate(Request.from_text(source, name, device="cpu", mode="check"))
    assert verdict.status == "correct", verdict.feedback


def test_the_published_verdicts_are_of_the_present_problems():
    published = [store.load(run).problem for run in store.find(ROOT / "runs/published")]
    present = {name: catalog.load(name).sha256 for name in {p.parent.name for p in SOLUTIONS}}
    assert {(problem.name, problem.sha256) for problem in published} == set(present.items())


@pytest.mark.parametrize("path", [parameter(p, p) for p in DIFFERENTIABLE])
def test_a_backward_pass_is_right_before_it_is_mutated(path):
    how = {"device": "cuda", "mode": "check", "backward": True}
    verdict = evaluate(Request.from_file(path, for_gradients(path.parent.name), **how))
    assert verdict.status == "correct", verdict.feedback
    assert all(c.result == "passed" for c in verdict.cases if c.kind != "wider")


@pytest.mark.parametrize("mutant", [parameter(m, m["solution"], m["name"]) for m in MUTANTS])
def test_a_mutant_is_incorrect(mutant):
    path, backward = ROOT / mutant["solution"], mutant.get("backward", False)
    source = read_solution(path).replace(mutant["old"], mutant["new"])
    problem = for_gradients(path.parent.name) if backward else path.parent.name
    how = {"device": device(path), "mode": "check", "backward": backward, "seed": next_seed()}
    verdict = evaluate(Request.from_text(source, problem, **how))
    print(verdict.summary)
    assert verdict.status == "incorrect", verdict.feedback
    assert FEEDBACK.get(mutant["name"].removeprefix("cpu_"), "") in words(verdict)
    assert not backward or "gradient" in verdict.summary


OTHER_CARD = """
import types, torch, torch.utils.cpp_extension
torch.utils.cpp_extension.load = lambda **_: None
torch.cuda.get_device_properties = lambda _: types.SimpleNamespace(major=8, name="NVIDIA A100")
"""


@pytest.mark.parametrize("name", ["gdn_chunk_prefill", "hyenadna_classifier"])
def test_a_solution_for_hopper_says_so_on_another_card(name):
    source = OTHER_CARD + read_solution(ROOT / "solutions" / name / "tuned")
    verdict = evaluate(Request.from_text(source, name, device="cpu", mode="check"))
    assert "this solution needs an H100 or H200, not NVIDIA A100" in verdict.summary


@pytest.mark.gpu
def test_kernels_built_for_another_card_are_named_as_the_cause():
    other = 80 if torch.cuda.get_device_capability()[0] != 8 else 90
    source = read_solution(ROOT / "solutions/gated_delta_attention/tuned")
    source = source.replace('"-O3"', f'"-gencode=arch=compute_{other},code=sm_{other}"')
    verdict = evaluate(Request.from_text(source, "gated_delta_attention", device="cuda"))
    assert verdict.status == "runtime_error" and "another kind of card" in words(verdict)


@pytest.mark.parametrize(
    "pooled", ["self.ln_f(x).mean(1, True)", "self.ln_f(x.mean(1, True))"], ids=["after", "before"]
)
def test_mean_pooling_is_named_on_either_side_of_the_last_norm(pooled):
    problem = catalog.load("hyenadna_classifier")
    source = starter.solution_for(problem).replace("self.ln_f(x)", f"{pooled}.expand_as(x)")
    verdict = evaluate(Request.from_text(source, problem, device="cpu", mode="check"))
    assert FEEDBACK["mean_pooling"] in words(verdict)
