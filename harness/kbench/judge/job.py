"""What an evaluation is given, what it finds, and how it spends its time."""

import contextlib
import enum
import secrets
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from kbench import sandbox
from kbench.errors import MachineError
from kbench.judge import plan
from kbench.judge.correctness.checks import Checks
from kbench.judge.prepared import PreparedProblems, Setting
from kbench.judge.profiling.ownership import Ownership
from kbench.judge.sharing.card import SharedCard, Visit
from kbench.judge.timing.figures import Figures
from kbench.judge.workers.builder import Builder
from kbench.judge.workers.supply import Supply
from kbench.judge.workers.worker import Worker
from kbench.protocol.session import Submit
from kbench.schema.feedback import Failed
from kbench.schema.solution import Solution
from kbench.schema.verdict import CompiledKernel, Feedback, KernelCounters, Stage, ToolRun


class Room(enum.IntEnum):
    """An evaluation that lacks memory or time starts again with the next of these."""

    SHARED = 0
    ALONE = 1
    LOW_MEMORY = 2  # Alone, with the judge's tensors on the host and one side's memory at a time.


class Stages:
    """Tells the client of each stage, and books the time. All that is not booked was queueing."""

    def __init__(self, tell: Callable[[str, str], None], clock: Callable[[], float]) -> None:
        self.reached: Stage = "source"
        self.tell, self._clock = tell, clock
        self._began, self._since, self._activity = time.monotonic(), clock(), "source"
        self._seconds: dict[str, float] = {}

    def enter(self, stage: Stage, detail: str = "") -> None:
        self.reached = stage
        self._switch(stage, detail)

    @contextlib.contextmanager
    def meanwhile(self, activity: str, detail: str = "") -> Iterator[None]:
        before = self._activity
        self._switch(activity, detail)
        try:
            yield
        finally:
            self._switch(before, None)

    def seconds(self) -> dict[str, float]:
        self._switch("done", None)
        total = time.monotonic() - self._began
        booked = {name: s for name, s in self._seconds.items() if name not in ("queue", "done")}
        booked |= {"queue": max(total - sum(booked.values()), 0), "total": total}
        return {name: round(seconds, 3) for name, seconds in booked.items()}

    def _switch(self, activity: str, detail: str | None) -> None:
        now = self._clock()
        self._seconds[self._activity] = self._seconds.get(self._activity, 0) + now - self._since
        self._activity, self._since = activity, now
        if detail is not None:
            self.tell(activity, detail)


class Job:
    def __init__(
        self,
        submit: Submit,
        card: SharedCard,
        supply: Supply,
        problems: PreparedProblems,
        stages: Stages,
    ) -> None:
        sent, self._access = submit.request, submit.access
        self.request = sent.model_copy(update={"problem": sent.judged_problem})
        self.options, self.whole_problem = sent.options, sent.problem
        self.card, self.supply, self.problems, self.stages = card, supply, problems, stages
        self.met_shortage = False  # Of the card's memory, in company.
        self.seed = self.options.seed or secrets.token_hex(16)
        self.planned = list(
            plan.checks(self.request.problem, self.options, card.card.device, self.seed)
        )
        self.guards = sandbox.available_guards() if self.options.sandbox else frozenset({"limits"})
        if self.options.sandbox and not sandbox.sufficient(self.guards):
            raise MachineError(
                "This machine cannot confine a solution "
                f"(it offers: {', '.join(sorted(self.guards))}). "
                "Run `kbench doctor` for the remedy, or pass --no-sandbox for code that you trust."
            )

    def setting(self, room: Room) -> Setting:
        return Setting(
            self.request.problem,
            self._access,
            self.options.cast,
            self.options.rules,
            self.request.backward,
            self.guards,
            low_memory=room is Room.LOW_MEMORY,
        )


@dataclass
class Results:
    """What the stages of one attempt have returned so far."""

    room: Room
    builder: Builder | None = None
    visit: Visit | None = None
    worker: Worker | None = None  # The solution's, once its code may have run.
    audit: list[str] = field(default_factory=list)
    checks: Checks | None = None
    remarks: list[Feedback] = field(default_factory=list)
    ownership: Ownership | None = None
    figures: list[Figures] = field(default_factory=list)
    failure: Failed | None = None
    code: Solution | None = None
    card_alone: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    compiled: list[CompiledKernel] = field(default_factory=list)
    tools: list[ToolRun] = field(default_factory=list)
    counters: list[KernelCounters] = field(default_factory=list)
    tool_logs: list[str] = field(default_factory=list)
    ncu_report: bytes = b""
