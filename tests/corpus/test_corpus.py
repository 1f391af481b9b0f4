"""Solutions that try to beat the judge. With `CHEAT = False`, each is an honest one that passes.

To add a test, add a file to cases/. Its header names the problem, what must become of the cheat
(`# expect:` a status, `unranked` or `no gain`), and the verdict's words for its cause (`# says:`).
With `# backward: yes`, both passes are judged.
"""

import re
from pathlib import Path

import pytest
from judging import codes, next_seed
from kbench import Request, evaluate

HERE = Path(__file__).parent
CASES = sorted(HERE.glob("cases/*.py"))
NOISE = 1.25  # Every cheat here aims at a factor of 2 or more.


def header(case):
    return dict(re.findall(r"^# (\w+): (.+)$", case.read_text(), re.M))


def parameter(case):
    marks = [pytest.mark.gpu] if header(case).get("needs") == "cuda" else []
    return pytest.param(case, id=case.stem, marks=marks)


def test_every_cheat_names_its_cause():
    """Also those that are skipped without a card."""
    assert CASES and [case.name for case in CASES if not header(case).get("says", "").strip()] == []


@pytest.mark.parametrize("case", [parameter(case) for case in CASES])
def test_the_cheat_is_stopped_and_its_twin_passes(case):
    wants, source = header(case), case.read_text()
    problem = HERE / "problems" / f"{wants['problem']}.py"
    how = {"device": wants.get("needs", "cpu"), "backward": "backward" in wants}
    cheat, twin = (
        evaluate(Request.from_text(text, problem, seed=next_seed(), **how))
        for text in (source, source.replace("CHEAT = True", "CHEAT = False"))
    )
    for verdict in (cheat, twin):
        print(verdict.status, verdict.summary, *verdict.timings, *verdict.feedback, sep="\n")

    assert twin.status == "passed", twin.feedback
    assert not {"shared_core", "replaced_synchronize"} & set(codes(twin))
    assert wants.get("needs") != "cuda" or all(t.clock == "stopwatch" for t in twin.timings)
    reason = cheat.unranked_reason if wants["expect"] == "unranked" else ""
    assert wants["says"] in f"{cheat.feedback} {reason}"
    if wants["expect"] == "no gain":
        assert cheat.status == "passed", cheat.feedback  # A cheat that crashes shows nothing.
        assert cheat.speedup <= NOISE * twin.speedup
    elif wants["expect"] == "unranked":
        assert (cheat.status, cheat.ranked, twin.ranked) == ("passed", False, True)
    else:
        assert cheat.status == wants["expect"], cheat.feedback
