"""The contents of `leaderboard.json`. Names and reasons come from strangers: treat them as data."""

from datetime import datetime
from pathlib import Path
from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from kbench.schema.verdict import PrecisionName, Record, Rules, Status
from kbench.storage import store

FILE = "leaderboard.json"

# Bounded, so that no ratio or logarithm of two figures overflows.
Figure = Annotated[float, Field(gt=1e-30, lt=1e30)]
Interval = tuple[Figure, Figure]


class Conditions(Record):
    """What two verdicts must share to be compared, besides their problem."""

    model_config = ConfigDict(frozen=True)

    device: Literal["cpu", "cuda"]
    card: str
    precision: PrecisionName
    rules: Rules
    backward: bool = False


class Contest(Conditions):
    """What the entries of one board share."""

    problem: str
    version: str
    """The problem's hash."""
    matmul_tf32: bool
    cudnn_tf32: bool


class Entry(Record):
    """The gist of one verdict."""

    name: str
    run: str = ""
    """The batch or agent run that it belongs to."""
    sha256: str
    rank: int | None = None
    """Entries that tie have the same one."""
    status: Status
    ranked: bool
    reason: str | None = None
    """Why it is not ranked."""
    speedup: Figure | None = None
    interval: Interval | None = None
    gain: Figure | None = None
    """Over the fastest baseline that a verdict of its board has."""
    over_best: Figure | None = None
    """`time_us` as a multiple of the best. Entries that tied may have been timed side by side."""
    time_us: Figure | None = None
    """The solution's median time; the geometric mean over the timed shapes."""
    time_interval_us: Interval | None = None
    over_floor: Figure | None = None
    """`time_us` as a multiple of the floor."""
    id: str
    created: datetime
    page: str = ""
    """Its page, relative to the site."""

    @property
    def hash_suffix(self) -> str:
        """Follows the name where two sources on a board have the same one."""
        return f"@{self.sha256[:7]}"

    @property
    def own_name(self) -> str:
        return self.name.removesuffix(self.hash_suffix)


class Board(Record):
    contest: Contest
    entries: list[Entry]
    """By rank, then the unranked."""
    anchor: str = ""
    """Its id in index.html."""
    fingerprint: str = ""
    """The problem's hash without its comments and layout, if that version was at hand."""


class Curve(Record):
    """`fast_p` of one level of a batch run."""

    run: str
    conditions: Conditions
    problems: int
    """What `fast_p` divides by."""
    answered: int
    speedups: list[float]
    """Of each problem's sample 0 if that is ranked, or of its best if they have no numbers.
    In ascending order."""
    fast_p: dict[str, float]
    geometric_mean: float | None


class Step(Record):
    turn: int
    status: Status | None
    speedup: Figure | None
    ranked: bool


class Attempt(Record):
    """One model's work on one problem."""

    run: str
    model: str
    problem: str
    steps: list[Step]
    card: str = ""
    backward: bool = False
    page: str = ""
    """Of the verdict that was kept."""


class NotJudged(Record):
    problem: str
    name: str
    reason: str
    exit_code: int = 0
    """0 if the solution is for another kind of machine. Else the job could not be done in full."""


Outcome = Literal[
    "slower",
    "broken",  # It passed, and no longer does.
    "unranked",  # It was ranked, and no longer is.
    "not_compared",  # The gate had no figure for one side, so it cannot vouch for the change.
    "failing",  # It is new and does not pass, and the gate is strict.
    "faster",
    "same",  # Timed, and not slower by more than the least change.
    "fixed",
    "still_failing",
    "new",
    "removed",
    "unchanged",  # The same source on both sides.
    "elsewhere",  # For another kind of machine.
]


class Change(Record):
    """The gate's answer on one solution."""

    problem: str
    name: str
    outcome: Outcome
    detail: str = ""
    ratios: list[float] = Field(default_factory=list)
    """Its time over the base's, in each round."""
    page: str = ""
    """Of its newest verdict."""

    @property
    def fails(self) -> bool:
        return self.outcome in ("slower", "broken", "unranked", "not_compared", "failing")


class Gate(Record):
    base: str
    least_change: float
    strict: bool = False
    passed: bool
    changes: list[Change]


class Leaderboard(Record):
    schema_version: Literal[1] = 1
    created: datetime
    boards: list[Board]
    curves: list[Curve] = Field(default_factory=list)
    attempts: list[Attempt] = Field(default_factory=list)
    not_judged: list[NotJudged] = Field(default_factory=list)
    skipped: list[str] = Field(default_factory=list)
    """For each file that was left out, its name and the reason."""
    gate: Gate | None = None

    @property
    def missing(self) -> list[NotJudged]:
        """`not_judged`, less what is for another machine and has its entry from there."""
        shown = {(b.contest.problem, e.name) for b in self.boards for e in b.entries if not e.run}
        return [n for n in self.not_judged if n.exit_code or (n.problem, n.name) not in shown]

    @property
    def exit_code(self) -> int:
        fault = max((item.exit_code for item in self.not_judged), default=0)
        return fault or int(self.gate is not None and not self.gate.passed)


def load(file: Path) -> Leaderboard:
    return store.read(file, Leaderboard)
