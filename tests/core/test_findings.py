"""Every finding about a wrong output is read back from its words, and checked on the tensors."""

import random
import re
from dataclasses import dataclass

import pytest
import torch
from kbench.judge.feedback import patterns
from kbench.numerics import compare, limits

SHAPES = [(5,), (300,), (8, 2), (64, 64), (3, 130), (2, 128, 4), (2, 3, 16, 16)]
TYPES = [torch.float32, torch.float32, torch.bfloat16, torch.float16, torch.int64]
DRAWS = [
    torch.randn,
    torch.rand,
    lambda shape: torch.randn(shape).relu(),
    lambda shape: torch.randn(shape) + 100,
    lambda shape: torch.randn(shape).cumsum(-1),
    lambda shape: torch.randn(shape[-1]).expand(shape),
]
UNRELATED = {
    "noise": lambda y, draw: y + torch.randn_like(y) * 10 ** random.uniform(-3, 1),
    "another draw": lambda y, draw: draw(y.shape),
    "another distribution": lambda y, draw: random.choice(DRAWS)(y.shape),
    "another function": lambda y, draw: random.choice([torch.sin, torch.erf, torch.square])(y),
    "scattered": lambda y, draw: y + (torch.rand_like(y) < 10 ** random.uniform(-3, 0)) * 5,
}
SEEDS = range(60)


def some_indices(y, draw):
    axis = random.randrange(y.dim())
    size = y.shape[axis]
    at, cut = torch.arange(size), random.choice([1, 8, random.randrange(size), size - 2])
    lost = random.choice([at >= cut, at == cut, at % 4 == 1, (at < 1) | (at >= size - 2)])
    noise = torch.randn_like(y) * random.choice([0, 0, 2e-4])
    return (y + noise).movedim(axis, -1).add(7 * lost).movedim(-1, axis)


def nearly(spoil):
    """Half of the time, a few elements do not follow the pattern."""

    def spoiled(y, draw):
        y = spoil(y).contiguous().clone()
        y.view(-1)[-3:] += random.choice([0, 50])
        return y

    return spoiled


RELATED = {
    "some indices": some_indices,
    "a factor": nearly(lambda y: y * random.choice([-1, 0.5, 1.03, 2])),
    "an offset": nearly(lambda y: y + 3),
    "a shift": nearly(lambda y: y.roll(random.choice([-1, 1]), -1)),
    "swapped axes": nearly(lambda y: y.transpose(0, -1).reshape(y.shape)),
    "zeros": nearly(lambda y: y * (torch.rand_like(y) < random.choice([0, 0.5]))),
    "a narrow type": nearly(lambda y: y.bfloat16().float()),
}


@dataclass
class Sides:
    got: torch.Tensor
    want: torch.Tensor
    wrong: torch.Tensor
    rounding: float  # Of the type, relative to the values.

    def equals(self, other, share=0.0):
        return (self.got - other).norm() <= (self.rounding + share) * other.norm()

    def hit(self, axis):
        return self.wrong.nonzero()[:, axis].unique().tolist()

    def shifted(self, side, axis):
        size, late = self.got.shape[axis] - 1, int(side == "late")
        got, want = self.got.narrow(axis, late, size), self.want.narrow(axis, 1 - late, size)
        return (got - want).norm() <= self.rounding * self.got.norm()

    def error(self):
        return (self.got - self.want).norm() / self.want.norm()


AXIS = r"axis (\d+) \(size \d+\)"
CLAIMS = {
    r"Every element is (\S+)": lambda s, x: s.equals(torch.full_like(s.got, x)),
    r"Every wrong element is exactly 0": lambda s: not s.got[s.wrong].any(),
    r"(\d+) of the wrong elements are exactly 0": lambda s, n: (s.got[s.wrong] == 0).sum() == n,
    r"Every value is a (\w+) number": lambda s, t: (
        s.got.to(getattr(torch, t)).double().equal(s.got)
    ),
    r"It is the expected value times a constant factor (\S+)": lambda s, x: s.equals(s.want * x),
    r"It is the expected value plus a constant (\S+)": lambda s, x: s.equals(s.want + x),
    r"As a whole it is about (\S+) times the .*": lambda s, x: s.equals(s.want * x, 0.2),
    r"It is the same at every index of axis (\d+) .*": lambda s, a: not s.got.diff(dim=a).any(),
    r"It holds NaN or infinity where .*": lambda s: (s.want.isfinite() > s.got.isfinite()).any(),
    r"The values are right but in the wrong places": lambda s: torch.allclose(
        s.got.flatten().sort().values, s.want.flatten().sort().values, atol=1e-4
    ),
    r"The values are right but stored with axes (\d+) and (\d+) swapped": lambda s, i, j: s.equals(
        s.want.transpose(i, j).reshape(s.want.shape)
    ),
    r"The values are right but one place (\w+) along axis (\d+)": Sides.shifted,
    r"The errors are small and spread over the elements": lambda s: (
        s.error() < 0.02 and (s.got != s.want).sum() >= (s.want != 0).sum() / 2
    ),
    r"The error is small only beside the expected values' mean (\S+): .*": lambda s, x: (
        s.want.mean() == pytest.approx(x, 0.01) and s.want.std() < abs(x) / 10
    ),
    r"Only this one element is wrong": lambda s: s.wrong.sum() == 1,
    rf"Only (?:the tail is wrong: )?index (\d+) of {AXIS}.*": lambda s, i, a: s.hit(a) == [i],
    rf"Only (?:the tail is wrong: )?indices (\d+) to (\d+) of {AXIS}(?: are wrong)?": (
        lambda s, i, j, a: s.hit(a) == [*range(i, j + 1)]
    ),
    rf"Only indices (\d+) to (\d+) of {AXIS} in steps of (\d+) are wrong": (
        lambda s, i, j, a, step: s.hit(a) == [*range(i, j + 1, step)]
    ),
    r"Only the ends of axis (\d+) \(size (\d+)\) are wrong: the first (\d+) and the last (\d+)": (
        lambda s, a, size, m, n: s.hit(a) == [*range(m), *range(size - n, size)]
    ),
    rf"Along {AXIS} errors begin at index (\d+) and (\d+) indices have some": (
        lambda s, a, i, n: (s.hit(a)[0], len(s.hit(a))) == (i, n)
    ),
    r"The first (\d+) elements are right and (\d+) of the others are not": lambda s, m, n: (
        s.wrong.flatten()[m:].sum() == s.wrong.sum() == n
    ),
    r"That leaves out smaller errors .*": lambda s: (s.got != s.want)[~s.wrong].any(),
}
NAMES_A_RELATION = re.compile(r"values are right|It equals|constant factor|plus a constant|poison")


def findings(got, want):
    limit, wrong = limits.base_tolerance(want, []), torch.zeros_like(want, dtype=torch.bool)
    errors = compare.measure(got, want, limit, mark=wrong)
    if errors.within(limit):
        return "", None
    found = patterns.find(patterns.Evidence(got, want, wrong, limit, errors.l2, {}))
    rounding = max(3e-3, 2 * torch.finfo(want.dtype).eps) if want.is_floating_point() else 0.02
    return " ".join(p.finding for p in found), Sides(got.double(), want.double(), wrong, rounding)


def wrong_outputs(spoil):
    for seed in SEEDS:
        random.seed(seed)
        torch.manual_seed(seed)
        draw, dtype = random.choice(DRAWS), random.choice(TYPES)
        scale = 1 if dtype.is_floating_point else 100
        want = (draw(random.choice(SHAPES)) * scale).to(dtype).contiguous()
        got = (spoil(want.float() / scale, draw) * scale).to(dtype).contiguous()
        text, sides = findings(got, want)
        if sides:
            yield seed, text, sides


def holds(sentence, sides):
    def value(word):
        return int(word) if word.isdigit() else word if word[0].isalpha() else float(word)

    for words, check in CLAIMS.items():
        if match := re.fullmatch(words, sentence.replace(",", "")):
            return bool(check(sides, *map(value, match.groups())))
    return False


@pytest.mark.parametrize("kind", UNRELATED | RELATED)
def test_no_finding_is_false(kind):
    cases = list(wrong_outputs((UNRELATED | RELATED)[kind]))
    false = [
        (seed, sentence)
        for seed, text, sides in cases
        for sentence in filter(None, re.split(r"\.(?: |$)", text))
        if not holds(sentence, sides)
    ]
    assert not false
    assert len(cases) > len(SEEDS) / 2
    assert kind in UNRELATED or sum(bool(text) for _, text, _ in cases) > len(cases) / 4


@pytest.mark.parametrize("kind", UNRELATED)
def test_an_unrelated_output_is_not_said_to_be_the_right_one_changed(kind):
    cases = wrong_outputs(UNRELATED[kind])
    said = [(seed, text) for seed, text, s in cases if s.got.numel() > 16]
    assert said and [case for case in said if NAMES_A_RELATION.search(case[1])] == []


@pytest.mark.parametrize(
    ("spoil", "words"),
    [(lambda y: y * 2, "constant factor"), (lambda y: y.bfloat16().float(), "bfloat16 number")],
)
def test_what_a_sample_shows_is_checked_on_every_element(spoil, words):
    want = torch.randn(3 << 20, generator=torch.Generator().manual_seed(0))
    got = spoil(want)
    assert words in findings(got, want)[0]
    got[1::3000] += 0.1234  # A sample has every third element, from the first.
    assert words not in findings(got, want)[0]


def test_one_wrong_edge_of_equal_columns_is_no_shift():
    want = torch.arange(1.0, 17)[:, None].repeat(1, 16)
    text, _ = findings(want + (torch.arange(16) == 15), want)
    assert text == "Only the tail is wrong: index 15 of axis 1 (size 16)."
