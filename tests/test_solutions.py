"""The bundled solutions pass, and no one-line mutant of them does."""

import tomllib
from pathlib import Path

import pytest
from judging import words
from kbench import Request, evaluate
from kbench.formats import catalog, starter

ROOT = Path(__file__).parents[1]
MUTANTS = tomllib.loads((ROOT / "tests/problems/mutants.toml").read_text())["mutant"]
FEEDBACK = {
    "dropped_tail": "Only the tail",
    "bhtd_indexing": "[B, H, T, D]",
    "lost_state": "state is lost between chunks",
    "mean_pooling": "mean over all positions",
}


def device(path):
    return "cpu" if Path(path).parent.name == "cpu" else "cuda"


def parameter(value, path, name):
    return pytest.param(value, id=name, marks=[pytest.mark.gpu] * (device(path) == "cuda"))


@pytest.mark.parametrize(
    "path",
    [parameter(p, p, "/".join(p.parts[-3:-1])) for p in sorted(ROOT.glob("solutions/*/*/*.py"))
     if p.parent.name in ("cpu", "simple", "tuned")],
)  # fmt: skip
def test_a_bundled_solution_passes_with_kernels_of_its_own(path):
    verdict = evaluate(Request.from_file(path, device=device(path)))
    assert verdict.status == "passed", verdict.feedback
    assert verdict.own_kernel_share > 0
    assert all(case.result == "passed" for case in verdict.cases)
    assert all(build.path == "fast" for build in verdict.builds)


@pytest.mark.parametrize("mutant", [parameter(m, m["solution"], m["name"]) for m in MUTANTS])
def test_a_mutant_is_incorrect(mutant):
    path = ROOT / mutant["solution"]
    source = path.read_text().replace(mutant["old"], mutant["new"])
    request = Request.from_text(source, path.parts[-3], device=device(path), mode="check")
    verdict = evaluate(request)
    print(verdict.summary)
    assert verdict.status == "incorrect", verdict.feedback
    assert FEEDBACK.get(mutant["name"].removeprefix("cpu_"), "") in words(verdict)


@pytest.mark.parametrize(
    "pooled", ["self.ln_f(x).mean(1, True)", "self.ln_f(x.mean(1, True))"], ids=["after", "before"]
)
def test_mean_pooling_is_named_on_either_side_of_the_last_norm(pooled):
    problem = catalog.load("hyenadna_classifier")
    source = starter.solution_for(problem).replace("self.ln_f(x)", f"{pooled}.expand_as(x)")
    verdict = evaluate(Request.from_text(source, problem, device="cpu", mode="check"))
    assert FEEDBACK["mean_pooling"] in words(verdict)
