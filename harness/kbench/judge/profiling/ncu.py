"""Nsight Compute on one call of the solution."""

import re

from kbench.judge.profiling import bottleneck, tools
from kbench.judge.profiling.tools import NotRun, Program, Subject
from kbench.protocol import messages as m
from kbench.schema.verdict import KernelCounters

MAX_LAUNCHES = 24
_ARGUMENTS = (
    "--config-file off --profile-from-start off --apply-rules no "
    "--clock-control none --pipeline-boost-state dynamic "  # The card's settings are not ours.
    "--section SpeedOfLight --section LaunchStats --section Occupancy "
    "--csv --page raw --print-units base --print-kernel-base mangled --kernel-name-base mangled "
    f"--launch-count {MAX_LAUNCHES} --metrics {','.join(bottleneck.METRICS.values())}"
)
_COMPLAINT = re.compile(r"^==ERROR== (?!The application returned)(.{0,300})", re.M)


def run(subject: Subject) -> tuple[list[KernelCounters], bytes]:
    """The counters, and the report unless that is too large. Raises `NotRun`."""
    with Program("ncu", subject.job) as program:
        fault = None
        try:
            _watch(subject, program)
        except Exception as error:
            fault = error
        log, report = program.log(fault), program.read("profile.ncu-rep")
    trouble = tools.reason(fault, _complaint(log))
    if not (counters := bottleneck.read(log)):
        subject.keep_log("ncu", log)
        raise NotRun(trouble or "it saw no launch of the solution's own kernels")
    return counters, report if len(report) <= tools.MAX_FILE_BYTES else b""


def _watch(subject: Subject, program: Program) -> None:
    arguments = [*_ARGUMENTS.split(), "--force-overwrite", "--export", f"{program.folder}/profile"]
    names = [*map(re.escape, (*subject.cuda, *subject.jit))]
    names += [f"{re.escape(start)}.*" for start in tools.mangled_starts(subject.jit)]
    wrapper = program.wrapper([*arguments, "--kernel-name", f"regex:^({'|'.join(names)})$"])
    with tools.started(subject, wrapper) as worker, tools.loaded(subject, worker, "lines") as model:
        arm = model.stage(subject.inputs)
        worker.ask(m.Probe(arm=arm, tune=True), m.Probed)
        # The counters are the whole card's, and the tool holds them until it ends.
        with subject.problem.card.alone(), worker:
            tools.probe(subject, worker, m.Probe(arm=arm, tune=True, profiled=True))
            tools.finish(worker)


def _complaint(log: str) -> str:
    found = _COMPLAINT.search(log)
    return found[1] if found else ""
