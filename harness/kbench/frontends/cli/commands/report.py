import sys
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option, Typer

from kbench.errors import UsageError
from kbench.frontends.cli import options as shared


def register(app: Typer) -> None:
    app.command()(report)


def report(
    run: Annotated[Path, Argument(help="A run folder, or what was given to `kbench eval`.")],
    other: Annotated[Path | None, Argument(help="A second run, to compare with the first.")] = None,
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
        Literal["levels", "turns", "tokens", "failures", "changes", "solutions", "scores"] | None,
        Option(help="The section to print as CSV; by default, levels."),
    ] = None,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="Draw fast_p as PNG, SVG or PDF.")
    ] = None,
    export: Annotated[
        bool, Option("--export", help="Write KernelBench's files, as `kbench eval` does.")
    ] = False,
    traces: Annotated[
        Path | None, Option(metavar="FOLDER", help="Write other harnesses' traces below it.")
    ] = None,
    baseline_author: Annotated[
        str, Option(metavar="NAME", help="Whose solutions flashinfer-bench's speedups are over.")
    ] = "baseline",
    dataset: shared.DatasetOption = None,
    runs: shared.RunsOption = Path("runs"),
) -> None:
    """Give fast_p, the geometric mean and pass@k by level; or compare two runs."""
    from rich.console import Console

    from kbench.frontends.batch import contrast, exports, samples, sources, tables
    from kbench.frontends.batch.folder import RunFolder
    from kbench.frontends.batch.report import Report, build
    from kbench.frontends.cli import report_view
    from kbench.schema import text

    def load(path: Path) -> samples.Run:
        places = map(RunFolder, (path, sources.run_folder_for(path, runs)))
        return samples.load(next((f for f in places if f.verdicts.is_dir()), RunFolder(path)))

    if as_json and (as_csv or section):
        raise UsageError("Pass --json or --csv, not both.")
    if other and (against or answered_only or section or plot or export or traces):
        raise UsageError("With two runs, the options are --level, --json and --csv.")
    loaded = load(run)
    figures: Report | contrast.Contrast
    if other:
        figures = contrast.build(loaded, load(other), level)
    else:
        figures = build(
            loaded,
            level=level,
            answered_only=answered_only,
            against=against,
            baseline_author=baseline_author,
        )
        if export:
            if not all(map(loaded.file_names, loaded.by_level().keys() - {samples.OTHER})):
                raise UsageError(
                    "The baseline file needs the problems' file names. Pass --dataset."
                )
            exports.write(loaded)
        if traces:
            from kbench.frontends.batch.traces import write

            if not (written := write(loaded.suite_verdicts(), traces)):
                raise UsageError(
                    "There is nothing to trace. That needs a timed or a failed solution to a "
                    "problem of flashinfer-bench, SOL-ExecBench or GPU MODE."
                )
            where = text.printable(str(traces / "traces"))
            print(f"Files written under {where}: {len(written)}.", file=sys.stderr)
        if plot:
            from kbench.frontends.batch.plot import save

            save(figures, plot)
    console = Console(width=None if sys.stdout.isatty() else 160)
    if as_json:
        print(figures.model_dump_json(indent=1))
    elif as_csv or section:
        if isinstance(figures, Report):
            print(tables.as_csv(figures, section or "levels"), end="")
        else:
            print(tables.contrast_as_csv(figures), end="")
        for warning in figures.warnings:
            print(text.printable(warning), file=sys.stderr)
    elif isinstance(figures, Report):
        report_view.show(console, figures)
    else:
        report_view.show_contrast(console, figures)
