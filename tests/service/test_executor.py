"""The one retry rule, and the number of evaluations in flight."""

import threading

import judging
import pytest
from kbench import Options, client, compat, errors, training
from kbench.devices import cards
from kbench.frontends.executor import Executor
from kbench.frontends.leaderboard import judging as leaderboard
from kbench.frontends.leaderboard.tree import Solution
from service.serving import verdict

SOURCE = judging.problem().source
CALLERS = {
    "executor": lambda _: Executor().evaluate(judging.request()).status == "correct",
    "compat": lambda _: compat.eval_kernel_against_ref(SOURCE, "").correctness,
    "training": lambda _: training.compute_score("d", "", SOURCE, options={"device": "cpu"}) == 0.1,
    "leaderboard": lambda runs: [
        entry.status == "correct"
        for entry in leaderboard.Judge(Options(device="cpu"), runs).enter_all(
            [Solution(problem="add_rmsnorm", name="mine", source="")]
        )
    ] == [True],
}  # fmt: skip


def script(monkeypatch, *steps):
    def evaluate(*_, **__):
        if isinstance(step := left.pop(0), Exception):
            raise step
        return step

    left = list(steps)
    monkeypatch.setattr(client, "evaluate", evaluate)
    return left


@pytest.mark.parametrize("caller", CALLERS)
def test_two_lost_judges_cost_no_verdict(monkeypatch, tmp_path, caller):
    left = script(monkeypatch, *[errors.HarnessError("lost")] * 2, verdict("correct"))
    assert (CALLERS[caller](tmp_path), left) == (True, [])


@pytest.mark.parametrize(
    ("kind", "tries"), [(errors.HarnessError, 3), (errors.ProblemError, 1), (errors.Cancelled, 1)]
)
def test_only_a_fault_of_kbench_is_tried_again(monkeypatch, kind, tries):
    left, executor, retries = script(monkeypatch, *[kind("fault")] * 9), Executor(), []
    executor.on_retry = lambda: retries.append(1)
    with pytest.raises(kind):
        executor.evaluate(judging.request())
    assert (9 - len(left), len(retries)) == (tries, tries - 1)


def test_each_gpu_gets_thirty_two_and_each_core_one(monkeypatch):
    monkeypatch.setattr(cards, "gpus", lambda: [cards.Card("cuda", str(n), "H") for n in range(3)])
    chosen = [Options(), Options(card=1), Options(device="cpu")]
    assert [Executor(options).capacity() for options in chosen] == [96, 32, len(cards.cores())]


def test_map_fills_the_capacity_and_gives_every_item_once():
    three, running, peaks = threading.Barrier(3, timeout=20), set(), []

    def work(number):
        running.add(number)
        three.wait()
        peaks.append(len(running))
        running.remove(number)
        return 12 // number

    results = dict(Executor(jobs=3).map(work, range(6)))
    assert "ZeroDivisionError" in str(results.pop(0))
    assert (results, max(peaks)) == ({1: 12, 2: 6, 3: 4, 4: 3, 5: 2}, 3)
