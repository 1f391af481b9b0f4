import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from kbench.cli import options as shared
from kbench.errors import UsageError


def register(app: Typer) -> None:
    app.command()(show)
    app.command()(schema)


def show(
    what: Annotated[
        str | None, Argument(help="A run's id or folder, or a problem. By default, the last run.")
    ] = None,
    as_json: shared.JsonOption = False,
    log: Annotated[bool, Option("--log", help="Print a run's log.")] = False,
    runs: shared.RunsOption = Path("runs"),
) -> None:
    """Show a stored run or a problem."""
    from rich.console import Console

    from kbench import store, text
    from kbench.cli import view

    run = _find_run(what, runs)
    if run is None:
        assert what is not None
        _show_problem(what, as_json)
        return
    verdict = store.load(run)
    if as_json:
        print(verdict.model_dump_json(indent=1))
    elif log:
        print(text.printable(verdict.log))
    else:
        view.show(Console(), verdict, kernels=True)


def schema() -> None:
    """Print the JSON Schema of a verdict."""
    from kbench.verdict import Verdict

    print(json.dumps(Verdict.model_json_schema(), indent=1))


def _find_run(what: str | None, runs: Path) -> Path | None:
    from kbench import catalog, store

    if what is not None:
        path = Path(what)
        if (path / store.VERDICT).is_file() or path.suffix == ".json":
            return path
        if what in catalog.registered() or path.exists():
            return None
    found = [run for run in store.find(runs) if what is None or what in run.name]
    if what is None and not found:
        raise UsageError(f"There is no run under {runs} yet.")
    if what is not None and len(found) > 1:
        raise UsageError(f"{what!r} is part of {len(found)} runs' ids. Give more of it.")
    return found[-1] if found else None


def _show_problem(name: str, as_json: bool) -> None:
    from rich.console import Console
    from rich.syntax import Syntax

    from kbench import catalog, text
    from kbench.cli import view

    problem = catalog.load(name)
    if as_json:
        print(problem.model_dump_json(indent=1))
        return
    console = Console()
    console.print(view.plain(problem.name, "bold") + view.plain(f": {problem.summary}\n"))
    console.print(
        Syntax(text.printable(problem.source), "python", theme="ansi_dark", word_wrap=True)
    )
    if problem.spec:
        rows = view.table("", "case", "arguments of get_inputs")
        for kind, shapes in (("timed", problem.spec.timed), ("checked", problem.spec.check)):
            for shape in shapes:
                arguments = ", ".join(f"{key}={value}" for key, value in shape.args.items())
                rows.add_row(kind, view.plain(shape.name), view.plain(arguments))
        console.print(rows)
