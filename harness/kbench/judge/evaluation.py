"""The story of one evaluation: source, reference, build, load, check, time, verdict."""

import re

import torch

from kbench.formats import replies
from kbench.judge import audit, faults, figures, outcome, ownership, timing
from kbench.judge.bench import Bench
from kbench.judge.builds import Builds
from kbench.judge.checks import Checks
from kbench.judge.failure import Failed, error, note, warning
from kbench.judge.jit_store import JitStore
from kbench.judge.peer import Raised, RunnerFault
from kbench.judge.session import Session, versions
from kbench.judge.timing import Measurement
from kbench.schema import stats
from kbench.schema.verdict import Precision, Status, Verdict

_MOST_KERNELS = 50


def judge(session: Session) -> Verdict:
    """Raises a `KbenchError` when the fault is not the solution's."""
    try:
        _evaluate(session)
    except Failed as failure:
        outcome.book(session, failure)
    except (RunnerFault, torch.OutOfMemoryError, MemoryError) as fault:
        outcome.book(session, outcome.blame(session, fault))
    return outcome.summarise(session)


def _evaluate(session: Session) -> None:
    verdict, options = session.verdict, session.options
    code = _extract(session.request.source)
    session.builds = Builds(code, options, session.card.capability, session.libraries)
    if options.mode == "compile":
        _compile_only(session, code)
        return

    session.take_card()
    session.enter("reference")
    bench = open_bench(session)
    checks = Checks(bench, verdict)
    verdict.audit = bench.within_memory(lambda: audit.quick(bench, checks))
    session.await_builds(before=bench.free_if_large)
    # Only now, since a solution could use its builds to disturb what will be subtracted.
    timed = bench.problem.timed if options.mode == "full" else []
    measurements = [timing.prepare(bench, shape) for shape in timed]
    if bench.stateful:
        bench.reset_reference()

    session.enter("load")
    jit = JitStore(verdict.solution.sha256, session.card.name, str(versions()))
    _load(session, bench, code, jit)

    session.enter("check")
    checks.run(lambda case: session.enter("check", case))

    for number, m in enumerate(measurements):
        session.enter("time", m.shape.name)
        left = len(measurements) - number
        bench.within_memory(lambda: timing.measure(bench, checks, m, left))  # noqa: B023
    if "triton" in code:
        jit.keep(bench.solution)
    if measurements:
        session.enter("profile")
        _profile(verdict, bench, code)
        _conclude_timing(session, bench, measurements)
    if bench.lean:
        message = "The card's memory was short, so the two sides took turns in holding theirs."
        verdict.feedback.append(note("lean", message))
    verdict.status = "passed" if measurements else "correct"
    session.enter("done")


def open_bench(session: Session) -> Bench:
    verdict = session.verdict
    for peer in (session.reference, session.solution):
        peer.process.await_start()
    peers = (session.reference, session.solution)
    bench = Bench(session.request, session.card, peers, verdict.seed, session.scratch)
    verdict.precision = Precision(
        name=bench.precision,
        matmul_tf32=torch.backends.cuda.matmul.allow_tf32,
        cudnn_tf32=torch.backends.cudnn.allow_tf32,
    )
    return bench


def _extract(submitted: str) -> str:
    try:
        return replies.extract(submitted)
    except replies.BadSource as bad:
        status: Status = "rejected" if bad.code == "source_too_large" else "invalid"
        raise Failed(status, error(bad.code, bad.message, bad.hint, bad.line)) from None


def _import(session: Session, code: str, descriptors: list[int] | None = None) -> None:
    session.loaded, session.solution.budget = True, session.options.timeout
    session.solution.process.resume()
    if session.solution.ask("load", descriptors, source=code).get("found") is not True:
        message = "After the source has run, there is no class ModelNew."
        hint = "Define it at the top level, not inside a function or a main block."
        raise Failed("invalid", error("no_model_new", message, hint))


def _load(session: Session, bench: Bench, code: str, jit: JitStore) -> None:
    with jit.lend() as descriptors:
        _import(session, code, descriptors)
    bench.solution.ask("draft")
    claim = bench.construct(bench.solution)
    names = [w.name for w in bench.model.weights if isinstance(claim, list) and w.name in claim]
    if names := [name for name in names if not re.search("running_(mean|var)$", name)]:
        message = (
            f"ModelNew has no place for these weights of the reference: {', '.join(names[:8])}."
        )
        hint = "Keep the reference's parameters, with their names and shapes."
        session.verdict.feedback.append(warning("unmatched_weights", message, hint))


def _compile_only(session: Session, code: str) -> None:
    builds, solution = session.builds, session.solution
    assert builds
    solution.process.await_start()
    problem = session.request.problem.source
    solution.ask("start", device="cpu", visible="", problem=problem, precision="native")
    session.enter("build")
    try:
        _import(session, code)
        solution.ask("draft")
    except Raised as fault:
        if not builds.withheld and not faults.needs_a_card(fault):
            raise
    builds.answer_the_rest()
    if builds.errors:
        raise Failed("compile_error", *builds.errors)
    if "triton" in code:
        message = "Triton compiles a kernel when it is first launched, so none was compiled."
        session.verdict.feedback.append(note("not_compiled", message))
    session.verdict.status = "compiled"
    session.enter("done")


def _profile(verdict: Verdict, bench: Bench, code: str) -> None:
    kernels = ownership.summarise(bench.profile(), code)
    if kernels is None:
        verdict.unranked_reason = "its kernels could not be profiled"
        message = "The profiler is missing, or the profiled call did not end."
        hint = "Launch kernels from the thread that calls forward."
        verdict.feedback.append(warning("not_profiled", message, hint))
        return
    verdict.kernels, share = kernels[:_MOST_KERNELS], ownership.own_share(kernels)
    verdict.own_kernel_share = share
    if bench.device == "cuda":
        verdict.feedback += ownership.never_launched(kernels, code)
    if share < ownership.LEAST_SHARE:
        verdict.unranked_reason = (
            f"its own kernels take {share:.1%} of its time, less than {ownership.LEAST_SHARE:.0%}"
        )


def _conclude_timing(session: Session, bench: Bench, measurements: list[Measurement]) -> None:
    verdict = session.verdict
    bench.dismiss_solution()
    results = [figures.conclude(bench, m) for m in measurements]
    for m, (result, remarks, unconfirmed) in zip(measurements, results, strict=True):
        verdict.timings.append(result)
        verdict.feedback += remarks + timing.add_baselines(bench, m, result)
        verdict.unranked_reason = verdict.unranked_reason or unconfirmed
    speedup, low, high = stats.combine([(t.speedup, *t.interval) for t in verdict.timings])
    verdict.speedup, verdict.interval = speedup, (low, high)
    if session.options.stock_only:
        verdict.unranked_reason = "only the problem's own inputs were checked"
    verdict.ranked = verdict.unranked_reason is None
