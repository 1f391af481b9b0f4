import sys
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option, Typer

from kbench.errors import UsageError
from kbench.frontends.cli import options as shared

if TYPE_CHECKING:
    from rich.console import Console

    from kbench.frontends.batch.report import Report

_MOST_NOT_JUDGED = 10


def register(app: Typer) -> None:
    app.command()(report)


def report(
    run: Annotated[Path, Argument(help="A run folder, or what was given to `kbench eval`.")],
    against: Annotated[
        Path | None, Option(metavar="FILE", help="List what changed since this eval_results.json.")
    ] = None,
    level: Annotated[int | None, Option(help="Report this level alone.")] = None,
    answered_only: Annotated[
        bool, Option("--answered-only", help="Divide by the answered problems, not the level's.")
    ] = False,
    as_json: shared.JsonOption = False,
    as_csv: Annotated[bool, Option("--csv", help="Print one section as CSV.")] = False,
    section: Annotated[
        Literal["levels", "failures", "changes", "solutions"] | None,
        Option(help="The section to print as CSV; by default, levels."),
    ] = None,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="Draw fast_p as PNG, SVG or PDF.")
    ] = None,
    export: Annotated[
        bool, Option("--export", help="Write KernelBench's files, as `kbench eval` does.")
    ] = False,
    dataset: shared.DatasetOption = None,
    runs: shared.RunsOption = Path("runs"),
) -> None:
    """Give fast_p, the geometric mean and pass@k by level, and the failures by cause."""
    from kbench.frontends.batch import exports, samples, sources, tables
    from kbench.frontends.batch.folder import RunFolder
    from kbench.frontends.batch.report import build
    from kbench.schema import text

    if as_json and (as_csv or section):
        raise UsageError("Pass --json or --csv, not both.")
    places = (run, sources.run_folder_for(run, runs))
    folder = next((f for f in map(RunFolder, places) if f.verdicts.is_dir()), RunFolder(run))
    loaded = samples.load(folder)
    figures = build(loaded, level=level, answered_only=answered_only, against=against)
    if export:
        if not all(map(loaded.file_names, loaded.by_level().keys() - {samples.OTHER})):
            raise UsageError("The baseline file needs the problems' file names. Pass --dataset.")
        exports.write(loaded)
    if plot:
        from kbench.frontends.batch.plot import save

        save(figures, plot)
    if as_json:
        print(figures.model_dump_json(indent=1))
    elif as_csv or section:
        print(tables.as_csv(figures, section or "levels"), end="")
        for warning in figures.warnings:
            print(text.printable(warning), file=sys.stderr)
    else:
        from rich.console import Console

        console = Console(width=None if sys.stdout.isatty() else 160)
        _show_figures(console, figures)
        _show_causes(console, figures)


def _show_figures(console: "Console", figures: "Report") -> None:
    from kbench.frontends.batch import tables
    from kbench.frontends.cli.view import plain, table

    where = f" on {', '.join(figures.cards)}, by the rules of {' and '.join(figures.rules)}"
    console.print(plain(figures.run, "bold") + plain(where))
    rows = tables.level_rows(figures)
    for level in figures.levels:
        columns = [row for row in rows if row["level"] == level.level]
        shown = table(level.level, *(column["counting"] for column in columns))
        for name in list(columns[0])[list(columns[0]).index("correct") :]:
            if columns[0][name] is not None:
                form = {"correct": "{}", "geometric_mean": "{:.4f}×"}.get(name, "{:.1%}")
                shown.add_row(name.replace("c_m", "c m"), *(form.format(c[name]) for c in columns))
        for column in shown.columns[1:]:
            column.justify = "right"
        counts = f"fast_p is over {level.problems} problems; answered: {level.answered}"
        console.print("", shown, plain(f"{counts}; samples: {level.samples}", "dim"), sep="\n")
    if any(level.ranked for level in figures.levels):
        legend = '"all correct" is KernelBench\'s figure, which counts PyTorch-only answers too.'
        console.print(plain(f"\n{legend}", "dim"))


def _show_causes(console: "Console", figures: "Report") -> None:
    from kbench.frontends.cli.view import plain, table
    from kbench.schema import text

    if figures.failures:
        shown = table("level", "failures", "status", "cause", "for example")
        for f in figures.failures:
            example = f"{f.example}: {textwrap.shorten(f.message, 120, placeholder=' …')}"
            shown.add_row(*map(plain, (f.level, f.count, f.status, f.cause, example)))
        console.print("", shown, sep="\n")
    if compared := figures.comparison:
        count = f"{len(compared.changes)} of {compared.compared} verdicts"
        console.print(plain(f"\n{count} differ from {compared.against}", "bold"))
        shown = table("problem", "sample", "before", "now", "why")
        for c in compared.changes:
            shown.add_row(*map(plain, (c.problem, c.sample, c.before, c.now, c.why)))
        if compared.changes:
            console.print(shown)
    for warning in figures.warnings:
        console.print(plain(f"\n{warning}", "yellow"))
    for listed in [n for n in figures.not_judged if n.fault][:_MOST_NOT_JUDGED]:
        console.print(plain(f"  {listed.problem} {listed.name}: {text.shorten(listed.fault, 300)}"))
