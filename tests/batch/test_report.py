"""Reports on folders that hold stored runs and nothing else."""

import csv
import json
from pathlib import Path

import pytest
from batch import support
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from kbench.errors import UsageError
from kbench.frontends.batch import changes, exports, plot, report, samples, tables
from kbench.frontends.batch.folder import RunFolder
from kbench.storage import store

RUN = Path("run")


def keep(*arguments, **fields):
    store.save(support.verdict(*arguments, **fields), "", RUN / "verdicts")


def build(**options):
    return report.build(samples.load(RunFolder(RUN)), **options)


@pytest.fixture
def run():
    keep("level1/1", "sample_1", 9.0)
    keep("level1/1", "sample_0", 2.0)
    keep("level1/2", "first", 1.125, ranked=False)
    keep("level1/2", "second")
    keep("level1/19", "model", stock_passed=True, summary="=WRONG()")
    keep("level1/19", "model", 4.0)


def test_the_figures_count_sample_0_with_and_without_unranked_answers(run, checkout):
    [level] = build().levels
    assert (level.problems, level.answered, level.samples) == (4, 3, 6)
    assert list(level.all_correct.fast_p.values()) == [0.5, 0.5, 0.5, 0.5, 0.25, 0]
    assert list(level.ranked.fast_p.values()) == [0.25, 0.25, 0.25, 0.25, 0.25, 0]
    assert level.all_correct.geometric_mean == pytest.approx(1.5)
    assert level.ranked.geometric_mean == pytest.approx(2)
    assert level.all_correct.pass_at_k == pytest.approx({"1": 2 / 3, "2": 1})
    assert level.ranked.pass_at_k == pytest.approx({"1": 1 / 2, "2": 2 / 3})
    assert [(f.status, f.cause, f.count) for f in build().failures] == [
        ("incorrect", "wrong_values", 2)
    ]


def test_without_a_data_set_a_level_has_its_published_size(run):
    keep("add_rmsnorm", "agent", 3.0)
    assert [(lv.level, lv.problems) for lv in build().levels] == [("level1", 100), ("other", 1)]
    assert [lv.problems for lv in build(level=1, answered_only=True).levels] == [3]


def test_the_exported_files_give_the_same_figures(run, checkout):
    exports.write(samples.load(RunFolder(RUN)))
    results, baseline, chances = (
        json.loads((RUN / name).read_text())
        for name in (exports.RESULTS, exports.BASELINE, exports.PASS_AT_K)
    )
    means = {name: entry["mean"] for name, entry in baseline["level1"].items()}
    assert means == {"1_One.py": 2.0, "2_Two.py": 1.125, "3_Three.py": None, "19_ReLU.py": 4.0}
    first = {
        p: (e[0]["sample_id"], e[0]["correctness"], e[0]["runtime"]) for p, e in results.items()
    }
    assert first == {"1": (0, True, 1.0), "2": (0, True, 1.0), "19": (0, False, -1.0)}
    assert chances["averages"] == pytest.approx({"avg_pass@1": 2 / 3, "avg_pass@2": 1})


def test_an_untimed_run_has_no_speed_figures():
    keep("level1/1", "a", status="correct", mode="check")
    [level] = build().levels
    assert (level.ranked, level.all_correct.fast_p) == (None, None)
    assert level.all_correct.pass_at_k == {"1": 1}
    with pytest.raises(UsageError, match="not timed"):
        plot.draw(build())


def test_changed_verdicts_come_with_their_reasons(run):
    old = {
        "1": [{"sample_id": 0, "correctness": True}],
        "2": {"compiled": False, "correctness": False, "metadata": {"compilation_error": "a lock"}},
        "19": [{"sample_id": "0", "correctness": True}],
    }
    comparison = build(against=support.write(Path("old.json"), json.dumps(old))).comparison
    assert comparison.compared == 3
    gained, lost = comparison.changes
    assert (gained.problem, gained.before, gained.now) == ("level1/2", "not compiled", "passed")
    assert "a lock" in gained.why
    assert (lost.problem, lost.before, lost.now) == ("level1/19", "correct", "incorrect")
    assert "passes the problem's own inputs" in lost.why


keys = st.sampled_from(["1", "correctness", "sample_id", "metadata"])

entries = st.fixed_dictionaries(
    {"correctness": st.sampled_from([True, False, "false", 1, None])},
    optional={"sample_id": st.integers(0, 2)},
)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow])
@given(st.dictionaries(st.sampled_from("12"), entries, min_size=1), st.booleans())
def test_results_are_read_exactly_if_each_is_true_or_false(content, listed):
    written = {key: [entry] if listed else entry for key, entry in content.items()}
    file = support.write(Path("old.json"), json.dumps(written))
    if all(isinstance(entry["correctness"], bool) for entry in content.values()):
        assert changes.read(file) == {(k, e.get("sample_id", 0)): e for k, e in content.items()}
    else:
        with pytest.raises(UsageError, match="neither true nor false"):
            changes.read(file)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow])
@given(st.recursive(st.booleans() | st.text(), lambda x: st.lists(x) | st.dictionaries(keys, x)))
def test_any_json_is_read_as_results_or_refused(content):
    try:
        changes.read(support.write(Path("old.json"), json.dumps(content)))
    except UsageError as error:
        assert "old.json is not an eval_results.json" in str(error)


def test_a_damaged_verdict_and_mixed_rules_are_warned_of(run):
    keep("level1/3", "a", rules="kernelbench")
    support.write(RUN / "verdicts/broken/verdict.json", "{")
    damaged, mixed = build().warnings
    assert "broken/verdict.json is damaged" in damaged
    assert "differ in rules" in mixed


def test_the_plot_passes_through_the_figures(run, checkout):
    ranked, correct, _ = plot.draw(build()).axes[0].lines
    assert list(zip(*ranked.get_data(), strict=True))[:2] == [(0, 0.25), (2, 0)]
    assert list(zip(*correct.get_data(), strict=True))[:3] == [(0, 0.5), (1.125, 0.25), (2, 0)]


def test_csv_holds_no_formula(run):
    rows = csv.DictReader(tables.as_csv(build(), "solutions").splitlines())
    assert "'=WRONG()" in [row["summary"] for row in rows]


def test_the_command_prints_each_form(run, checkout):
    table = support.kbench("report", RUN, "--plot", "plot.png").stdout
    assert ["fast_1", "25.0%", "50.0%"] in [line.split() for line in table.splitlines()]
    assert Path("plot.png").read_bytes().startswith(b"\x89PNG")
    rows = csv.DictReader(support.kbench("report", RUN, "--csv").stdout.splitlines())
    assert {r["counting"]: r["fast_1"] for r in rows} == {"ranked": "0.25", "all correct": "0.5"}
    figures = json.loads(support.kbench("report", RUN, "--json").stdout)
    assert figures["levels"][0]["all_correct"]["fast_p"]["1.0"] == 0.5
    nothing = support.kbench("report", "nowhere")
    assert (nothing.returncode, "There is no verdict" in nothing.stderr) == (2, True)
