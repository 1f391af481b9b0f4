"""Two runs side by side."""

import json
import math
import random
from pathlib import Path

import pytest
from batch import support
from kbench.errors import UsageError
from kbench.frontends.batch import contrast, metrics, report, samples
from kbench.frontends.batch.folder import RunFolder
from kbench.schema.verdict import Identity
from kbench.storage import store


def run(name, backward=(), **problems):
    for problem, speedups in problems.items():
        for number, speedup in enumerate(speedups):
            made = support.verdict(
                problem, f"sample_{number}", speedup, backward=problem in backward
            )
            store.save(made, "", Path(name, "verdicts"))
    return samples.load(RunFolder(Path(name)))


def test_the_figures_and_their_intervals():
    a = run("a", p=[1, 4], q=[1, None], r=[2, 2], s=[None, None], only=[1])
    b = run("b", p=[4, 4], q=[8, 8], r=[2, None], s=[3, 3])
    found = contrast.build(a, b)
    counted = found.differences[1]
    assert [(p.correct_a, p.correct_b) for p in counted.problems] == [
        (2, 2),
        (1, 2),
        (2, 1),
        (0, 2),
    ]
    assert [p.ratio for p in counted.problems] == pytest.approx([2, 8, 1, None])
    # The gains 0, 0.5, -0.5 and 1, with a win and a loss, have mean 1/6 and variance 5/9.
    reach = 1.96 * math.sqrt(5 / 9 / 6)
    assert counted.pass_gain == pytest.approx((0.25, 1 / 6 - reach, 1 / 6 + reach))
    # The ratios' logarithms to base 2 are 1, 3 and 0: mean 4/3, variance 7/3.
    reach = 4.303 * math.sqrt(7 / 3 / 3)
    assert counted.speed_ratio == pytest.approx(
        [2 ** (4 / 3 + side * reach) for side in (0, -1, 1)]
    )
    assert found.warnings == ["Left out, as only in A: 1 (only)."]
    table = [line.split() for line in support.kbench("report", "a", "b").stdout.splitlines()]
    assert ["q", "1/2", "2/2", "1.00×", "8.00×", "8.00×", "8.00", "to", "8.00"] in table
    assert json.loads(support.kbench("report", "a", "b", "--json").stdout)["b"] == "b"
    assert (
        "all correct,r,2,2,2,1,2.0,2.0,1.0," in support.kbench("report", "a", "b", "--csv").stdout
    )


def test_two_versions_of_a_problem_are_not_compared():
    other = support.verdict("", "n", 2, problem=Identity(name="p", sha256="other"))
    store.save(other, "", Path("b/verdicts"))
    with pytest.raises(UsageError, match="same version"):
        contrast.build(run("a", p=[1]), run("b"))


@pytest.mark.parametrize("problems", [3, 15, 60])
def test_the_intervals_hold_the_truth_19_times_in_20(problems):
    rng, trials, gains, means = random.Random(0), 600, 0, 0
    for _ in range(trials):
        pairs = [(rng.random() < 0.6) - (rng.random() < 0.4) for _ in range(problems)]
        _, low, high = metrics.paired_gain(pairs)
        gains += low <= 0.2 <= high
        values = [rng.gauss(0, 1) for _ in range(problems)]
        means += abs(sum(values) / problems) <= metrics.mean_reach(values)
    assert gains / trials > 0.92 and 0.92 < means / trials < 0.98


def test_no_mean_mixes_the_forward_pass_with_both():
    forward, both = run("f", p=[1], q=[1]), run("b", "pq", p=[2], q=[8])
    with pytest.raises(UsageError, match="with --backward and one without"):
        contrast.build(forward, both)
    mixed = run("m", "q", p=[2], q=[8])
    assert contrast.build(forward, mixed).differences[1].speed_ratio[0] == pytest.approx(2)
    means = {level.backward: level.ranked.geometric_mean for level in report.build(mixed).levels}
    assert means == pytest.approx({False: 2, True: 8})
