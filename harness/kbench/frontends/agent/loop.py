"""The loop for one problem: ask the model, answer its calls, store the turn, until a budget ends.

The trajectory on disk is the loop's whole state, so starting again resumes.
"""

import json
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from kbench.errors import Cancelled, UsageError
from kbench.frontends.agent import conversation
from kbench.frontends.agent.endpoint import Endpoint, NoTools, OutOfTime, TooLong
from kbench.frontends.agent.folder import Folder
from kbench.frontends.agent.trajectory import Call, Outcome, Stop, Trajectory, Turn
from kbench.frontends.executor import Executor
from kbench.frontends.server import briefing, reply, tools
from kbench.frontends.server.reply import Reply
from kbench.frontends.server.scope import Scope
from kbench.schema.problem import Problem
from kbench.schema.request import Request
from kbench.schema.verdict import Identity, Verdict

_MOST_CALLS = 8  # In one turn. A model that repeats itself must not hold the card for hours.


@dataclass(frozen=True)
class Budget:
    """For each problem, over all the commands that worked on it."""

    turns: int = 10
    tokens: int | None = None
    seconds: float | None = None
    reply_tokens: int = 8192
    target: float | None = None
    """A ranked speedup that is enough."""

    def spent(self, trajectory: Trajectory) -> Stop | None:
        kept = trajectory.kept
        if self.target is not None and kept and kept.ranked and (kept.speedup or 0) >= self.target:
            return "target"
        if len(trajectory.turns) >= self.turns:
            return "turns"
        if self.tokens is not None and trajectory.tokens >= self.tokens:
            return "tokens"
        if self.seconds is not None and trajectory.seconds >= self.seconds:
            return "time"
        return None


@dataclass(frozen=True)
class Agent:
    endpoint: Endpoint
    run: Path
    budget: Budget = Budget()
    executor: Executor = field(default_factory=Executor)
    tools: bool = True
    on_turn: Callable[[Trajectory, Turn], None] = lambda trajectory, turn: None

    def solve(self, problem: Problem) -> Trajectory:
        folder = Folder(self.run, problem.name)
        with folder.held():
            return _Attempt(self, problem, folder).run()


class _Attempt:
    def __init__(self, agent: Agent, problem: Problem, folder: Folder) -> None:
        self._agent, self._folder = agent, folder
        self._scope = Scope(agent.executor.options, problem)
        self._skipped = 0  # Early turns that no longer fit the model.
        fresh = Trajectory(
            created=datetime.now(UTC),
            problem=Identity(name=problem.name, sha256=problem.sha256),
            model=agent.endpoint.model,
            rules=agent.executor.options.rules,
            precision=agent.executor.options.precision,
            tools=agent.tools,
            system=conversation.system(tools=agent.tools),
            prompt=briefing.describe(problem, agent.executor.options),
        )
        self._trajectory = folder.load() or fresh
        for key in ("problem", "model", "rules", "precision"):
            if getattr(self._trajectory, key) != getattr(fresh, key):
                raise UsageError(
                    f"The trajectory in {folder.path} has another `{key}`. Choose another --output."
                )

    def run(self) -> Trajectory:
        trajectory = self._trajectory
        if trajectory.turns and any(call.reply is None for call in trajectory.turns[-1].calls):
            self._answer(trajectory.turns[-1])
        if trajectory.stop != "done":
            trajectory.stop = None
        while not trajectory.stop:
            trajectory.stop = self._agent.budget.spent(trajectory) or self._take_turn()
        if trajectory.kept is None:  # Else a report would leave the problem out of its count.
            self._judge(self._scope.request(conversation.last_code(trajectory), self._scope.bound))
        self._folder.save(trajectory)
        return trajectory

    def _take_turn(self) -> Stop | None:
        trajectory, began = self._trajectory, time.monotonic()
        try:
            turn = self._ask()
        except OutOfTime:
            return "time"
        except TooLong:
            if not trajectory.turns:
                raise
            return "context"
        turn.seconds.model = turn.seconds.total = time.monotonic() - began
        solved = trajectory.kept is not None and trajectory.kept.ranked
        if not turn.calls:
            if conversation.offers_code(turn, solved=solved):
                arguments = json.dumps({"kernel_code": turn.content})
                turn.calls.append(Call(tool="submit_kernel", arguments=arguments))
            elif turn.finish_reason == "length":
                turn.notice = conversation.CUT_OFF
            elif not solved:
                turn.notice = conversation.NO_CODE
        trajectory.turns.append(turn)
        self._folder.save(trajectory)  # The reply is paid for: an interrupt must not lose it.
        self._answer(turn)
        return None if turn.calls or turn.notice else "done"

    def _ask(self) -> Turn:
        trajectory, budget = self._trajectory, self._agent.budget
        deadline = time.monotonic() + (budget.seconds or math.inf) - trajectory.seconds
        left = budget.tokens - trajectory.tokens if budget.tokens else budget.reply_tokens
        # The prompt already holds what the other tools would tell.
        schemas = tools.schemas("openai", bound=True)
        judging = [s for s in schemas if tools.TOOLS[s["function"]["name"]].mode]
        while not self._agent.executor.cancel.is_set():
            try:
                return self._agent.endpoint.ask(
                    len(trajectory.turns) + 1,
                    conversation.messages(trajectory, self._skipped),
                    judging if trajectory.tools else [],
                    most_tokens=min(left, budget.reply_tokens),
                    deadline=deadline,
                    cancel=self._agent.executor.cancel,
                )
            except NoTools:
                if trajectory.turns:
                    raise
                trajectory.tools, trajectory.system = False, conversation.system(tools=False)
            except TooLong:
                if (shown := len(trajectory.turns) - self._skipped) <= 1:
                    raise
                self._skipped += shown // 2
        raise Cancelled("The agent was stopped.")

    def _answer(self, turn: Turn) -> None:
        for position, call in enumerate(turn.calls):
            if call.reply is not None:
                continue
            began = time.monotonic()
            work = self._prepare(turn, call, position)
            if isinstance(work, Request):
                verdict = self._judge(work)
                work, call.verdict = reply.for_verdict(verdict), Outcome.of(verdict)
                # Of equals, the last.
                outcomes = [c.verdict for c in reversed(turn.calls) if c.verdict]
                best = max(outcomes, key=lambda outcome: outcome.merit)
                turn.status, turn.speedup, turn.ranked = best.status, best.speedup, best.ranked
            call.reply = work.text
            turn.seconds.tool += time.monotonic() - began
            turn.seconds.total = turn.seconds.model + turn.seconds.tool
            self._folder.save(self._trajectory)
        self._agent.on_turn(self._trajectory, turn)

    def _prepare(self, turn: Turn, call: Call, position: int) -> Reply | Request:
        """A mistake in a call is the model's, and it is told. Any other error ends the loop."""
        try:
            if position >= _MOST_CALLS:
                raise UsageError(f"Only {_MOST_CALLS} calls of one turn are answered.")
            return tools.prepare(self._scope, call.tool, conversation.arguments(call))
        except UsageError as error:
            cut_off = turn.finish_reason == "length" and call is turn.calls[-1]
            return reply.for_error(UsageError(conversation.CUT_OFF) if cut_off else error)

    def _judge(self, request: Request) -> Verdict:
        trajectory = self._trajectory
        named = request.model_copy(update={"name": trajectory.model})
        verdict = self._agent.executor.evaluate(named)
        kept = trajectory.kept
        if verdict.mode == "full" and (not kept or Outcome.of(verdict).merit >= kept.merit):
            self._folder.keep(trajectory, verdict, request.source)
        return verdict
