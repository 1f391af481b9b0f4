import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option, Typer

from kbench.errors import KbenchError, UsageError
from kbench.frontends.cli import options as shared

if TYPE_CHECKING:
    from kbench.frontends.agent.trajectory import Outcome, Trajectory, Turn

_KEY_VARIABLE = "OPENAI_API_KEY"


def register(app: Typer) -> None:
    app.command()(agent)


def agent(
    problems: Annotated[
        list[str], Argument(metavar="PROBLEM...", help="Names, paths, or patterns like 'level1/*'.")
    ],
    model: Annotated[str, Option(help="The model's name at the endpoint.")],
    base_url: Annotated[
        str, Option(envvar="OPENAI_BASE_URL", help="An OpenAI-compatible endpoint, up to /v1.")
    ],
    key_env: Annotated[str, Option(help="The variable that holds the API key.")] = _KEY_VARIABLE,
    max_turns: Annotated[int, Option(min=1, help="For each problem.")] = 10,
    max_tokens: Annotated[int | None, Option(min=1, help="In and out, for each problem.")] = None,
    max_seconds: Annotated[float | None, Option(min=0.001, help="For each problem.")] = None,
    reply_tokens: Annotated[int, Option(min=1, help="The longest reply of the model.")] = 8192,
    target: Annotated[float | None, Option(min=0, help="Stop at this ranked speedup.")] = None,
    temperature: Annotated[float | None, Option(min=0, help="By default, the endpoint's.")] = None,
    tools: Annotated[
        bool, Option("--tools/--no-tools", help="Without them, the model writes a code block.")
    ] = True,
    jobs: Annotated[int, Option("--jobs", "-j", min=1, help="Problems in work at once.")] = 1,
    output: Annotated[
        Path | None, Option("--output", "-o", help="The run folder. By default, RUNS/agent-MODEL.")
    ] = None,
    device: shared.DeviceOption = "auto",
    timeout: shared.TimeoutOption = 120,
    precision: shared.PrecisionOption = "native",
    rules: shared.RulesOption = "kbench",
    sandbox: shared.SandboxOption = True,
    dataset: shared.DatasetOption = None,
    runs: shared.RunsOption = Path("runs"),
) -> None:
    """Let a model work on problems. The same command again resumes."""
    from kbench.frontends.agent import campaign
    from kbench.frontends.agent.endpoint import Endpoint
    from kbench.frontends.agent.loop import Agent, Budget
    from kbench.frontends.batch.folder import VERDICTS
    from kbench.frontends.executor import Executor
    from kbench.frontends.server.scope import Scope
    from kbench.schema import text
    from kbench.storage import store

    if key_env != _KEY_VARIABLE and key_env not in os.environ:
        raise UsageError("The variable that --key-env names is not set.")
    chosen = campaign.select(problems)
    scope = Scope.of(
        None, device=device, timeout=timeout, precision=precision, rules=rules, sandbox=sandbox
    )
    run = output or runs / re.sub(r"[^\w.-]+", "-", f"agent-{model}")
    worker = Agent(
        Endpoint(base_url, model, os.environ.get(key_env, "").strip(), temperature),
        run,
        Budget(max_turns, max_tokens, max_seconds, reply_tokens, target),
        Executor(scope.options, jobs),
        tools,
        _report_turn,
    )
    code = 0
    for problem, ending in campaign.solve_all(worker, chosen):
        if isinstance(ending, KbenchError):
            print(text.printable(f"kbench: {problem.name}: {ending}"), file=sys.stderr)
            code = max(code, ending.exit_code)
            continue
        assert ending.kept
        source = run / VERDICTS / ending.kept.id / store.SOURCE
        _say(f"{problem.name}: {result(ending.kept)} (stop: {ending.stop}); kept {source}")
        code = max(code, ending.kept.status != "passed")
    _say(f"Stored in {run}")
    raise Exit(int(code))


def result(judged: "Turn | Outcome") -> str:
    if judged.speedup is None:
        return judged.status or "nothing judged"
    return f"{judged.status} at {judged.speedup:.2f}×" + ", not ranked" * (not judged.ranked)


def _report_turn(trajectory: "Trajectory", turn: "Turn") -> None:
    cost = f"{turn.seconds.total:.1f} s, {turn.tokens.total} tokens"
    _say(f"{trajectory.problem.name}, turn {turn.number}: {result(turn)} ({cost})")


def _say(line: str) -> None:
    from kbench.schema import text

    print(f"{text.printable(line)}\n", end="", flush=True)  # One write: threads share the stream.
