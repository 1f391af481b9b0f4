import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from kbench.errors import UsageError
from kbench.frontends.batch import report, samples
from kbench.frontends.batch.folder import RunFolder
from kbench.frontends.leaderboard import campaigns, charts, job, ranking, stored
from kbench.frontends.leaderboard.entries import entry_of
from kbench.storage import store
from leaderboard import made


@pytest.fixture
def runs(tmp_path):
    return tmp_path / "runs"


def build(runs):
    return job.from_stored(runs, runs.parent / "site")


def standing(runs):
    (board,) = build(runs).boards
    return [(entry.name, entry.rank) for entry in board.entries]


def entries(figures):
    plain = entry_of(made.verdict())
    return [
        plain.model_copy(
            update={"time_us": value, "time_interval_us": (value - half, value + half)}
        )
        for value, half in figures
    ]


def test_a_boards_entries_share_one_baseline():
    gains = {10: 2.0, 20: 4.0, 40: None}  # One had a faster library than the next, and one none.
    found = [entry_of(made.verdict(time=time, gain=gain)) for time, gain in gains.items()]
    assert [entry.gain for entry in ranking.rank(found)] == pytest.approx([2, 1, 0.5])
    assert ranking.rank(found[-1:])[0].gain is None


def test_ties_do_not_chain():
    ranked = ranking.rank(entries([(3.0, 0.06), (2.9, 0.06), (2.8, 0.06), (9.0, 0.06)]))
    assert ranking.places(ranked) == ["=1", "=1", "3", "4"]


@given(st.lists(st.tuples(st.floats(1, 3), st.floats(0, 0.5)), min_size=1))
def test_an_entry_ties_with_its_leader_and_is_clear_of_the_leader_before(figures):
    ranked = ranking.rank(entries(figures))
    assert [entry.time_us for entry in ranked] == sorted(v for v, _ in figures)
    leader = None
    for position, entry in enumerate(ranked, 1):
        overlaps = leader is not None and entry.time_interval_us[0] <= leader.time_interval_us[1]
        assert entry.rank == (leader.rank if overlaps else position)
        leader = leader if overlaps else entry


@pytest.mark.parametrize(
    "other",
    [
        {"card": "A100"},
        {"problem": "q"},
        {"rules": "kernelbench"},
        {"precision": {"name": "fp16"}},
        {"precision": {"matmul_tf32": True}},
        {"machine": {"device": "cpu", "card": "H100"}},
    ],
)
def test_conditions_are_never_mixed(runs, other):
    made.save(runs, "a")
    made.save(runs, "b", **other)
    assert [len(board.entries) for board in build(runs).boards] == [1, 1]


def test_versions_of_a_problem_are_never_mixed(runs):
    made.save(runs, "a")
    other = made.verdict("b")
    other.problem.sha256 = "2" * 64
    store.save(other, made.SOURCE, runs)
    assert len(build(runs).boards) == 2


def test_only_ranked_full_verdicts_rank(runs):
    made.save(runs, "a", precision={"matmul_tf32": True})
    made.save(runs, "flagged", 1, ranked=False, precision={"matmul_tf32": True})
    made.save(runs, "empty", status="invalid", stage="source")
    made.save(runs, "a", status="correct", mode="check")
    assert standing(runs) == [("a", 1), ("flagged", None), ("empty", None)]


def test_the_newest_verdict_stands_and_its_page_alone_is_kept(runs):
    made.save(runs, "a", 10)
    made.save(runs, "b", 50)
    assert standing(runs) == [("a", 1), ("b", 2)]
    made.save(runs, "a", 90)
    assert standing(runs) == [("b", 1), ("a", 2)]
    assert len(list(runs.parent.glob("site/verdicts/*"))) == 2


def test_two_sources_of_one_name_are_told_apart(runs):
    made.save(runs, "a", source="one")
    made.save(runs, "a", source="two")
    assert standing(runs) == [("a@3fc4ccf", 1), ("a@7692c3a", 1)]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: json.dumps(data)[:100],
        lambda data: "[]",
        lambda data: json.dumps(data | {"schema_version": 2}),
        lambda data: json.dumps(data | {"speedup": None}),
        lambda data: json.dumps(data | {"speedup": -1}),
        lambda data: json.dumps(data | {"speedup": 1e308}),
        lambda data: json.dumps(data).replace('"samples_us": [', '"samples_us": [], "x": ['),
        lambda data: json.dumps(data).replace('"floor_us": 20', '"floor_us": -20'),
    ],
)
def test_a_damaged_file_is_named_and_skipped(runs, damage):
    made.save(runs / "batch/verdicts", "good")
    file = made.save(runs / "batch/verdicts", "bad") / store.VERDICT
    file.write_text(damage(json.loads(file.read_text())))
    board = build(runs)
    assert [entry.name for entry in board.boards[0].entries] == ["good"]
    assert [str(file) in line for line in board.skipped] == [True]


def test_a_damaged_trajectory_is_named_and_skipped(runs):
    file = made.save_trajectory(runs / "agent", [1.5])
    made.save_trajectory(runs / "agent", [None, 2.0], problem="q")
    file.write_text("{")
    board = build(runs)
    assert [[step.speedup for step in a.steps] for a in board.attempts] == [[None, 2.0]]
    assert [str(file) in line for line in board.skipped] == [True]


def test_fast_p_is_the_reports(runs):
    verdicts = runs / "batch" / "verdicts"
    made.save(verdicts, "sample_1", 10, problem="level3/1")
    made.save(verdicts, "sample_0", 80, problem="level3/1")
    made.save(verdicts, "sample_0", 10, problem="level3/2", ranked=False)
    made.save(verdicts, "sample_0", 40, problem="level3/3")
    (curve,) = build(runs).curves
    (level,) = report.build(samples.load(RunFolder(runs / "batch"))).levels
    assert (curve.answered, curve.problems) == (3, 50)
    assert list(curve.fast_p.values()) == [0.04, 0.04, 0.04, 0.04, 0.02, 0.02]
    assert list(curve.fast_p.values()) == list(level.ranked.fast_p.values())
    line = charts.fast_p([curve]).series[0].line
    assert {share for p, share in line if 1.3 < p < 2.4} == {2}


def test_a_linked_source_is_not_published(runs, tmp_path):
    (tmp_path / "private").write_text("a private line")
    source = made.save(runs) / store.SOURCE
    source.unlink()
    source.symlink_to(tmp_path / "private")
    page = (tmp_path / "site" / build(runs).boards[0].entries[0].page).read_text()
    assert "a private line" not in page and "is not the one that was judged" in page


def test_anothers_site_is_not_replaced(runs, tmp_path):
    made.save(runs)
    (tmp_path / "index.html").write_text("mine")
    with pytest.raises(UsageError, match="would be replaced"):
        job.from_stored(runs, tmp_path)
    assert (tmp_path / "index.html").read_text() == "mine"


@given(st.lists(st.floats(1e-3, 1e9), min_size=1))
def test_an_axis_holds_its_values_with_few_ticks(values):
    for axis in (charts.linear("", max(values)), charts.logarithmic("", values)):
        assert axis.low <= min(values) and max(values) <= axis.high * (1 + 1e-9)
        assert 2 <= len(axis.ticks) <= 16
        assert not [name for _, name in axis.ticks if "e+" in name]


def test_both_passes_have_a_board_of_their_own(runs):
    made.save(runs, "a", 50)
    made.save(runs, "a", 25, backward=True)
    boards = {board.contest.backward: board.entries for board in build(runs).boards}
    assert {key: [e.time_us for e in found] for key, found in boards.items()} == {
        False: [pytest.approx(50)],
        True: [pytest.approx(25)],
    }


def test_ranks_come_from_the_solutions_own_times(tmp_path):
    lucky = made.verdict("slower", 244, speedup=9.0, interval=(8.9, 9.1))
    store.save(lucky, made.SOURCE, tmp_path)
    made.save(tmp_path, "faster", 234)
    (board,) = ranking.boards(stored.read_all(tmp_path)[0])
    standings = [(e.name, e.rank, round(e.over_best, 2)) for e in board.entries]
    assert standings == [("faster", 1, 1), ("slower", 2, 1.04)]


def test_the_best_stands_for_a_problem_whose_solutions_have_no_numbers(tmp_path):
    made.save(tmp_path / "run/verdicts", "a_broken_one", status="incorrect")
    made.save(tmp_path / "run/verdicts", "tuned", 25)
    (curve,), _ = campaigns.curves(stored.read_all(tmp_path)[0])
    assert curve.fast_p["1"] == 1 and curve.speedups == pytest.approx([4])
