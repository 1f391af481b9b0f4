"""The one writer of the verdict."""

import contextlib
import functools
import importlib.metadata
import platform
import secrets
from collections import defaultdict
from collections.abc import Iterator
from datetime import UTC, datetime
from hashlib import sha256
from statistics import fmean

import torch

from kbench import build
from kbench.judge import plan
from kbench.judge.correctness.workloads import Workloads
from kbench.judge.job import Job, Results, Room
from kbench.judge.timing.figures import Figures
from kbench.protocol.session import Builds
from kbench.schema import packed, stats, text
from kbench.schema.feedback import note, warning
from kbench.schema.verdict import Feedback, Identity, Machine, Precision, Status, Verdict
from kbench.version import VERSION

_LOG_CHARACTERS = 32000
_SUCCESS: dict[str, Status] = {"full": "passed", "check": "correct", "compile": "compiled"}


@functools.cache
def versions() -> dict[str, str]:
    found = {"kbench": VERSION, "python": platform.python_version()}
    found |= {"torch": str(torch.__version__), "cuda": torch.version.cuda or ""}
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        found["triton"] = importlib.metadata.version("triton")
    return {name: version for name, version in (found | build.toolchain()).items() if version}


def verdict(job: Job, found: Results) -> Verdict:
    """It ends the solution's process, to have all that it printed."""
    request, options, card, now = job.request, job.options, job.card.card, datetime.now(UTC)
    builds = found.builder.builds if found.builder else Builds()
    printed = found.worker.process.finish().output if found.worker else ""
    printed += "".join(found.tool_logs)
    status = found.failure.status if found.failure else _SUCCESS[options.mode]
    timings = [] if found.failure else [figures.timing for figures in found.figures]
    combined = _overall_speedup(found.figures) if timings else None
    feedback = _feedback(job, found, builds, status)
    unranked = _unranked_reason(job, found, status, feedback)
    stage, cases = job.stages.reached, found.checks.cases if found.checks else []
    workloads = found.checks.workloads if found.checks else Workloads(request.problem)
    return Verdict(
        status=status,
        speedup=combined and combined[0],
        interval=combined and combined[1:],
        ranked=unranked is None,
        unranked_reason=unranked,
        summary=_summary(found, status, combined and combined[0], unranked),
        feedback=feedback,
        stage="build" if status == "compile_error" and builds.errors and stage == "load" else stage,
        id=f"{now:%Y%m%d-%H%M%S-%f}"[:-3] + f"-{secrets.token_hex(4)}",
        created=now,
        problem=Identity(name=request.problem.name, sha256=job.whole_problem.sha256),
        solution=Identity(name=request.name, sha256=sha256(request.source.encode()).hexdigest()),
        files=packed.paths_in(request.source),
        mode=options.mode,
        timeout=options.timeout,
        backward=request.backward,
        rules=options.rules,
        precision=Precision(name=options.cast, matmul_tf32=options.cast == "tf32"),
        seed=job.seed,
        machine=Machine(
            device=card.device,
            card=card.name,
            versions=versions() | ({"driver": card.driver} if card.driver else {}),
            sandbox=sorted(job.guards),
        ),
        builds=builds.records,
        stock_passed=found.checks and found.checks.stock_passed,
        cases=[] if options.mode == "compile" else plan.completed(cases, job.planned),
        failed_draws=found.checks.failed_draws if found.checks and found.failure else None,
        timings=timings,
        suite=workloads.suite(found.code.author if found.code else ""),
        own_kernel_share=found.ownership and found.ownership.share,
        kernels=found.ownership.kernels if found.ownership else [],
        compiled=found.compiled,
        tools=found.tools,
        counters=found.counters,
        ncu_report=found.ncu_report,
        audit=found.audit,
        seconds=job.stages.seconds(),
        log=text.printable(text.shorten(builds.log + printed, _LOG_CHARACTERS)),
    )


def _overall_speedup(figures: list[Figures]) -> tuple[float, float, float]:
    """The machine's pace is the same for all shapes, so its error does not average out."""
    combined = stats.overall_speedup([of_shape.timing for of_shape in figures])
    shared = fmean(of_shape.shared_error for of_shape in figures)
    return stats.widened(combined, shared) if len(figures) > 1 else combined


def _feedback(job: Job, found: Results, builds: Builds, status: Status) -> list[Feedback]:
    items = [*(found.failure.feedback if found.failure else ()), *found.remarks]
    items += found.checks.remarks if found.checks else ()
    items += found.ownership.remarks if found.ownership else ()
    items += _once_for_all_shapes(found.figures)
    if status != "compile_error":
        for failed in builds.errors:
            message = f"A build failed, and the solution went on without it: {failed.message}"
            items.append(failed.model_copy(update={"level": "warning", "message": message}))
    narrow = job.options.stock_only or job.options.rules == "kernelbench"
    if narrow and found.checks and found.checks.stock_passed:
        items.append(note("stock_only", "Only the problem's own inputs were checked."))
    if found.room is Room.LOW_MEMORY and not found.failure:
        message = "The card's memory was short, so the two sides took turns in holding theirs."
        items.append(note("lean", message))
    if not job.card.device.is_accelerator and found.checks and found.checks.cases:
        small = any(shape.cpu for shape in job.request.problem.timed)
        where = "on one core of the CPU" + (", at the problem's small shapes" if small else "")
        items.append(note("cpu", f"This ran {where}. It says nothing of speed on a GPU."))
    if (origin := job.request.problem.origin) and origin.unusable:
        place, cause = next(iter(origin.unusable.items()))
        message = f"Workloads that cannot be run: {len(origin.unusable)}. {place}: {cause}."
        items.append(warning("unusable_workloads", message, "Mend the problem's files."))
    source, texts = job.request.source, packed.texts(job.request.source)
    for item in (item for item in items if item.line is not None):
        if item.file is None:
            item.file, item.line = packed.place_of(source, item.line or 0)
        lines = (texts.get(item.file) or "").split("\n")
        if item.file not in texts or not item.line or not 0 < item.line <= len(lines):
            item.file = item.line = None
        elif not item.excerpt:
            item.excerpt = text.printable(lines[item.line - 1][:300])
    return items


def _once_for_all_shapes(figures: list[Figures]) -> Iterator[Feedback]:
    by_code = defaultdict[str, list[tuple[str, Feedback]]](list)
    for of_shape in figures:
        for remark in of_shape.remarks:
            by_code[remark.code].append((of_shape.timing.shape, remark))
    for (shape, remark), *others in by_code.values():
        if more := dict.fromkeys(name for name, _ in others if name != shape):
            likewise = text.shorten("; ".join(more), 600)
            remark = remark.model_copy(
                update={"message": f"{remark.message} Likewise: {likewise}."}
            )
        yield remark


def _unranked_reason(
    job: Job, found: Results, status: Status, feedback: list[Feedback]
) -> str | None:
    if found.failure:
        return f"its status is {status}"
    if not found.ownership:
        return "it was not timed"
    if job.options.stock_only:
        return "only the problem's own inputs were checked"
    if job.request.problem.settings != job.whole_problem.settings and job.options.shapes:
        return "only some of the problem's shapes were judged"
    if (origin := job.request.problem.origin) and origin.unusable:
        return "some of the problem's workloads cannot be run"
    if any(item.code == "lower_precision" for item in feedback):
        return "it computes in a lower precision than the problem's"
    if any(item.code == "precision_untested" for item in feedback):
        return "its precision could not be tested"
    reasons = [found.ownership.unranked_reason, *(figures.unconfirmed for figures in found.figures)]
    return next(filter(None, reasons), None)


def _summary(found: Results, status: Status, speedup: float | None, unranked: str | None) -> str:
    if found.failure:
        return text.shorten(found.failure.feedback[0].message, 600)
    if speedup is None:
        return (
            "It builds; nothing was run."
            if status == "compiled"
            else "It is right; it was not timed."
        )
    summary = f"It is right, at {speedup:.3g}× the reference's speed."
    return f"{summary} It is not ranked: {unranked}." if unranked else summary
