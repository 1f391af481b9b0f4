"""One of compute-sanitizer's four tools on one call of the solution."""

import contextlib
import math
import re
from dataclasses import replace

from kbench.build import plain_name, variants
from kbench.judge.diagnostics import findings, sanitizer_log, tools
from kbench.judge.diagnostics.tools import Program, Subject
from kbench.judge.workers.worker import Raised
from kbench.protocol import messages as m
from kbench.protocol.session import Variant
from kbench.schema.verdict import Feedback, Tool, ToolRun

TOOLS: tuple[Tool, ...] = ("memcheck", "racecheck", "synccheck", "initcheck")
_USES_SHARED_MEMORY = re.compile(r"__shared__|<cub/|<cutlass/|<cute/")
_SYNCHRONISES = re.compile(r"__sync|_sync\b|\.sync\b|<cub/|<cutlass/|<cute/")
_ARGUMENTS: dict[Tool, str] = {
    "memcheck": "--report-api-errors no --padding 512",
    "racecheck": "--launch-count 100",
    "synccheck": "",
    "initcheck": "--check-api-memory-access no",
}
_LAST_WORDS_S = 2
_ZERO, _HUGE, _HUGE_NEGATIVE = 0x00, 0x7B, 0xFB  # As bytes of any floating-point type.


def variant(tool: Tool) -> Variant:
    return "few_blocks" if tool == "racecheck" else "lines"  # It is by far the slowest.


def why_idle(tool: Tool, subject: Subject) -> str | None:
    """Why the tool has nothing to look at."""
    if subject.generated or not subject.kernels_are_known:  # There is no CUDA text to go by.
        return None
    if tool in ("racecheck", "synccheck") and not (subject.cuda or _not_triton(subject)):
        return "the solution has only Triton kernels, whose barriers the compiler places"
    if tool == "racecheck" and not _USES_SHARED_MEMORY.search(subject.code.text):
        return "no CUDA C++ kernel of the solution uses shared memory"
    if tool == "synccheck" and not _SYNCHRONISES.search(subject.code.text):
        return "no CUDA C++ kernel of the solution synchronises"
    return None


def _not_triton(subject: Subject) -> list[str]:
    functions = set(re.findall(r"\bdef +(\w+)", subject.code.text))
    return [name for name in subject.jit if name not in functions]


def run(tool: Tool, subject: Subject) -> tuple[ToolRun, list[Feedback]]:
    with Program("compute-sanitizer", subject.job) as program:
        fault = None
        try:
            _watch(tool, subject, program)
        except Exception as error:
            fault = error
        log = program.log(fault)
    trouble = tools.reason(fault, sanitizer_log.complaint(log))
    found = _findings(tool, subject, log)
    if found or trouble:
        subject.keep_log(tool, log)
    if tool == "initcheck" and found and not _depends_on_empty_memory(subject):
        why = "the results did not change with what its empty tensors held"
        found = [findings.doubted(item, why) for item in found[:1]]
    if any(item.level == "error" for item in found):
        return ToolRun(tool=tool, result="failed", note=subject.case), found
    if trouble or not sanitizer_log.is_complete(log):
        why = trouble or "the tool ended without its summary"
        return ToolRun(tool=tool, result="not_run", note=why), found
    few = (
        variant(tool) == "few_blocks" and subject.cuda and variants.skips_blocks(subject.code.text)
    )
    blocks = "; of a large grid, the first and the last block or cluster" if few else ""
    return ToolRun(tool=tool, result="passed", note=subject.case + blocks), found


def _watch(tool: Tool, subject: Subject, program: Program) -> None:
    arguments = f"--tool {tool} {_ARGUMENTS[tool]} --show-backtrace device --launch-timeout 0"
    jit = subject.jit if tool == "memcheck" else _not_triton(subject)
    own = [f"kne={symbol}" for symbol in (*subject.cuda, *jit, *subject.generated)]
    own += [f"kns={start}" for start in tools.mangled_starts(jit)]
    only = [word for kernel in own for word in ("--kernel-name", kernel)]
    only = [] if tool == "initcheck" else only  # There every write counts.
    wrapper = program.wrapper(arguments.split() + only)
    with tools.started(subject, wrapper) as worker:
        with worker.turns.slow_kernels(), contextlib.ExitStack() as on_fault:
            on_fault.callback(worker.close)  # Its kernel may still be running.
            try:
                worker.ask(m.Isolate())
                with tools.loaded(subject, worker, variant(tool)) as model:
                    tools.probe(subject, worker, m.Probe(arm=model.stage(subject.inputs)))
            except Raised:  # As after memcheck's first finding, which is printed at once.
                tools.finish(worker, _LAST_WORDS_S)
                raise
            on_fault.pop_all()
        tools.finish(worker)


def _findings(tool: Tool, subject: Subject, log: str) -> list[Feedback]:
    distinct = {(r.what, *r.places): r for r in reversed(sanitizer_log.reports(log))}
    reports = list(distinct.values())[::-1]
    places = list(dict.fromkeys(place for report in reports for place in report.places))[:100]
    located = dict(zip(places, subject.builder.locate(places), strict=True)) if places else {}
    reports = [replace(r, places=[located.get(p, p) for p in r.places]) for r in reports]
    kernels = {*map(plain_name, subject.cuda), *subject.jit}
    generated = {*map(plain_name, subject.generated)}
    if not subject.kernels_are_known:
        generated = {place.function for report in reports for place in report.places}
    kernels |= generated
    return findings.describe(tool, reports, subject.code, kernels, subject.case, generated)


def _depends_on_empty_memory(subject: Subject) -> bool:
    """initcheck misses some writes, such as a library's through TMA, and a value that was read
    may be thrown away. So the solution is run with different bytes in its empty tensors."""
    with tools.started(subject, None) as worker, tools.loaded(subject, worker, "lines") as model:

        def digest(poison: int) -> list[float]:
            model.reset()
            command = m.Probe(arm=model.stage(subject.inputs), poison=poison)
            return tools.probe(subject, worker, command).digest

        first, second = digest(_ZERO), digest(_ZERO)
        for poison in (_HUGE, _HUGE_NEGATIVE):
            try:
                sizes = digest(poison)
            except Raised as fault:  # What it read was an index.
                return fault.error.fatal and not fault.out_of_memory
            for a, b, size in zip(first, second, sizes, strict=True):
                if not math.isclose(size, a, rel_tol=0.01, abs_tol=10 * abs(a - b)):
                    return True
    return False
