"""A verdict for people. A solution's words are shown as plain `Text`, never as markup."""

from collections import defaultdict

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from kbench.frontends.terminal import plain, table
from kbench.schema import text
from kbench.schema.text import duration
from kbench.schema.verdict import NOT_REACHED, Case, Feedback, Verdict

_COLOURS = {"error": "red", "warning": "yellow", "note": "dim"}
_SKIPPED = Text("skipped", "yellow")
_LOG_LINES = 8
_LISTED = 2000  # Characters of the files' names.
_COUNTER_COLUMNS = 4


def where(verdict: Verdict) -> str:
    return verdict.machine.card + (", forward and backward" if verdict.backward else "")


def show(console: Console, verdict: Verdict, *, kernels: bool = False) -> None:
    status = plain(f" {verdict.status} ", f"bold reverse {'green' if verdict.ok else 'red'}")
    title = f" {verdict.solution.name} for {verdict.problem.name} on {where(verdict)}"
    console.print(status + plain(title))
    if verdict.ok:
        console.print(plain(verdict.summary, "bold"))
    for item in verdict.feedback:
        _feedback(console, item)
    for finding in verdict.audit:
        console.print(plain(f"problem: {finding}", "yellow"))
    if verdict.status in ("runtime_error", "timeout") and verdict.log.strip():
        ending = "\n".join(line[:200] for line in verdict.log.strip().split("\n")[-_LOG_LINES:])
        console.print(Padding(plain(ending, "dim"), (1, 0, 0, 4)))
    parts = (
        _cases,
        _tools,
        _timings,
        _hosts,
        _baselines,
        _halves,
        *([_kernels, _compiled] if kernels else []),
        _counters,
    )
    for rows in [part(verdict) for part in parts]:
        if rows.row_count:
            console.print()
            console.print(rows)
    for kernel in verdict.counters:
        console.print(plain(f"{kernel.name}: ", "bold") + plain(kernel.advice))
    console.print()
    if verdict.files:
        console.print(plain(f"files: {text.shorten(', '.join(verdict.files), _LISTED)}", "dim"))
    for build in verdict.builds:
        how = "cached" if build.cached else f"{build.seconds:.1f} s"
        console.print(
            plain(f"build {build.name}: {build.path} path, {how} ({build.reason})", "dim")
        )
    stages = [f"{s} {t:.1f}" for s, t in verdict.seconds.items() if t >= 0.05 and s != "total"]
    console.print(plain(f"{verdict.seconds.get('total', 0):.1f} s ({', '.join(stages)})", "dim"))


def _feedback(console: Console, item: Feedback) -> None:
    place = f" ({item.place})" if item.line else ""
    label = plain(f"{item.level}{place}: ", _COLOURS[item.level])
    console.print(label + plain(item.message, "dim" if item.level == "note" else ""))
    if item.excerpt:
        console.print(Padding(plain(item.excerpt, "cyan"), (0, 0, 0, 4), expand=False))
    if item.hint:
        console.print(Padding(plain(f"→ {item.hint}"), (0, 0, 0, 2), expand=False))


def _cases(verdict: Verdict) -> Table:
    rows = table("case", "result", "error", "limit", "")
    timed = {timing.shape for timing in verdict.timings} if verdict.suite else set()
    skipped = defaultdict[str, list[Case]](list)
    for case in _condensed(verdict.cases):
        if case.result == "skipped":
            skipped[case.note].append(case)
        elif case.name not in timed:  # A workload's time says that it passed.
            result = plain(case.result, "green" if case.result == "passed" else "red")
            name = plain(f"{case.kind}: {case.name}")
            rows.add_row(name, result, *_worst_error(case), plain(case.note, "dim"))
    if verdict.suite:
        for workload in verdict.suite.workloads:
            if workload.result == "skipped" and workload.note != NOT_REACHED:
                rows.add_row(plain(workload.name), _SKIPPED, "-", "-", plain(workload.note, "dim"))
    for reason, (first, *others) in skipped.items():
        if rows.row_count:
            more = f" and {len(others)} more" if others else ""
            name = plain(f"{first.kind}: {first.name}{more}")
            rows.add_row(name, _SKIPPED, "-", "-", plain(reason, "dim"))
    return rows


def _condensed(cases: list[Case]) -> list[Case]:
    """The wider cases that passed without a remark become one, in the place of the first."""
    uneventful = [c for c in cases if (c.kind, c.result, c.note) == ("wider", "passed", "")]
    if len(uneventful) < 2:
        return cases
    outputs = [output for case in uneventful for output in case.outputs]
    joined = Case(name=f"{len(uneventful)} cases", kind="wider", result="passed", outputs=outputs)
    others = [case for case in cases if case not in uneventful]
    others.insert(cases.index(uneventful[0]), joined)
    return others


def _worst_error(case: Case) -> tuple[str, str]:
    """With its limit. An error that has no size must not hide behind another output's small one."""
    if count := sum(o.non_finite for o in case.outputs):
        return f"{count:,} NaN or inf", "-"
    if count := sum(o.wrong for o in case.outputs if o.l2_error is None):
        return f"{count:,} wrong", "-"
    floats = [o for o in case.outputs if o.l2_error is not None and o.l2_limit]
    worst = max(floats, key=lambda o: (o.l2_error or 0) / (o.l2_limit or 1), default=None)
    return (f"{worst.l2_error:.1e}", f"{worst.l2_limit:.1e}") if worst else ("-", "-")


def _timings(verdict: Verdict) -> Table:
    baselines = list(verdict.timings[0].baselines_us) if verdict.timings else []
    rows = table("shape", "reference", *baselines, "solution", "floor", "speedup", "95% interval")
    for t in verdict.timings:
        times = [t.reference.median_us, *map(t.baselines_us.get, baselines), t.solution.median_us]
        rows.add_row(
            plain(t.shape),
            *map(duration, (*times, t.floor_us)),
            plain(f"{t.speedup:.2f}×", "bold"),
            f"{t.interval[0]:.2f} to {t.interval[1]:.2f}",
        )
    return rows


def _baselines(verdict: Verdict) -> Table:
    rows = table("baseline", "gain over it", "95% interval")
    for rival in verdict.baselines:
        if rival.gain and rival.interval:
            ends = "{:.2f} to {:.2f}".format(*rival.interval)
            rows.add_row(plain(rival.name), plain(f"{rival.gain:.2f}×", "bold"), ends)
        else:
            rows.add_row(plain(rival.name), plain("left out", "yellow"), plain(rival.note, "dim"))
    return rows


def _hosts(verdict: Verdict) -> Table:
    rows = table("shape", "reference's host", "solution's host", "speedup in a plain loop")
    for t in verdict.timings:
        if t.loop_speedup and (t.reference_host_us or t.solution_host_us):
            hosts = map(duration, (t.reference_host_us, t.solution_host_us))
            rows.add_row(plain(t.shape), *hosts, f"{t.loop_speedup:.2f}×")
    return rows


def _halves(verdict: Verdict) -> Table:
    rows = table("shape", "side", "forward", "peak", "backward", "peak", "saved")
    for t in verdict.timings:
        for side, halves in t.halves.items():
            cells = [
                cell
                for half in (halves.forward, halves.backward)
                for cell in (duration(half.median_us), text.size(half.peak_bytes))
            ]
            rows.add_row(plain(t.shape), side, *cells, text.size(halves.saved_bytes))
    return rows


def _tools(verdict: Verdict) -> Table:
    rows = table("tool", "result", "")
    for run in verdict.tools:
        colour = {"passed": "green", "failed": "red", "not_run": "yellow"}[run.result]
        rows.add_row(run.tool, plain(run.result.replace("_", " "), colour), plain(run.note, "dim"))
    return rows


def _counters(verdict: Verdict) -> Table:
    shown = verdict.counters[:_COUNTER_COLUMNS]
    rows = table("counter")
    for kernel in shown:
        rows.add_column(plain(text.shorten(kernel.name, 24)), justify="right")
    if shown:
        for name in shown[0].counters:
            rows.add_row(plain(name), *(f"{kernel.counters.get(name, 0):g}" for kernel in shown))
    return rows


def _compiled(verdict: Verdict) -> Table:
    rows = table("compiled", "regs", "local", "spilled", "shared")
    for k in verdict.compiled:
        sizes = map(text.size, (k.local_bytes, k.spill_bytes, k.shared_bytes))
        rows.add_row(plain(text.shorten(k.name, 48)), str(k.registers), *sizes)
    return rows


def _kernels(verdict: Verdict) -> Table:
    rows = table("kernel", "own", "launches", "time", "grid", "block", "regs", "spills")
    for k in verdict.kernels:
        rows.add_row(
            plain(text.shorten(k.name, 48)) + plain(" (backward)" if k.backward else "", "dim"),
            "yes" if k.own else "no",
            str(k.launches),
            duration(k.time_us),
            *("×".join(map(str, size)) if size else "-" for size in (k.grid, k.block)),
            "-" if k.registers is None else str(k.registers),
            "-" if k.local_bytes is None else f"{k.local_bytes} B",
        )
    return rows
