"""The list of mutants stays in step with the solutions that it edits."""

import ast
import tomllib
from pathlib import Path

import pytest
from kbench.formats.folders import read_solution

ROOT = Path(__file__).parents[2]
MUTANTS = tomllib.loads(Path(__file__).with_name("mutants.toml").read_text())["mutant"]


@pytest.mark.parametrize("mutant", MUTANTS, ids=lambda mutant: mutant["name"])
def test_mutant_changes_one_line_and_is_still_python(mutant: dict[str, str]) -> None:
    source = read_solution(ROOT / mutant["solution"])
    assert source.count(mutant["old"]) == 1
    assert mutant["old"] != mutant["new"] and "\n" not in mutant["old"] + mutant["new"]
    ast.parse(source.replace(mutant["old"], mutant["new"]))


def test_every_solution_has_mutants_with_names_of_their_own() -> None:
    solutions = {str(p.parent.relative_to(ROOT)) for p in ROOT.glob("solutions/*/*/solution.py")}
    assert {mutant["solution"] for mutant in MUTANTS} == solutions
    assert len({mutant["name"] for mutant in MUTANTS}) == len(MUTANTS) >= 48
