"""The story of one evaluation: source, reference, build, load, check, time, verdict."""

import re

import torch

from kbench import source, text
from kbench.errors import HarnessError, MachineError, ProblemError
from kbench.judge import audit, faults, ownership, stats, timing
from kbench.judge.bench import Bench
from kbench.judge.builds import Builds
from kbench.judge.checks import Checks
from kbench.judge.failure import Failed, error, note, warning
from kbench.judge.jit_store import JitStore
from kbench.judge.peer import Died, Raised, RunnerFault
from kbench.judge.session import Session, versions
from kbench.judge.timing import Measurement
from kbench.verdict import Precision, Status, Verdict

_SMALL_BYTES = 512 << 20  # A problem that moves more frees its memory while it waits for a build.
_MOST_KERNELS = 50


def judge(session: Session) -> Verdict:
    """Raises a `KbenchError` when the fault is not the solution's."""
    try:
        _evaluate(session)
    except Failed as failure:
        _book(session, failure)
    except RunnerFault as fault:
        _book(session, _blame(session, fault))
    return _summarise(session)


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
    timed = bench.problem.timed if options.mode == "full" else []
    measurements = [timing.prepare(bench, shape) for shape in timed]
    verdict.audit = bench.within_memory(lambda: audit.quick(bench, checks))
    if any(m.traffic.total > _SMALL_BYTES for m in measurements) or not timed:
        session.before_parking = bench.free
    session.await_builds()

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
        return source.extract(submitted)
    except source.BadSource as bad:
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
    results = [timing.conclude(bench, m) for m in measurements]
    for m, (figures, remarks, unconfirmed) in zip(measurements, results, strict=True):
        verdict.timings.append(figures)
        verdict.feedback += remarks + timing.add_baselines(bench, m, figures)
        verdict.unranked_reason = verdict.unranked_reason or unconfirmed
    speedup, low, high = stats.combine([(t.speedup, *t.interval) for t in verdict.timings])
    verdict.speedup, verdict.interval = speedup, (low, high)
    if session.options.stock_only:
        verdict.unranked_reason = "only the problem's own inputs were checked"
    verdict.ranked = verdict.unranked_reason is None


def _blame(session: Session, fault: RunnerFault) -> Failed:
    if fault.peer is session.solution and session.loaded:
        if isinstance(fault, Raised) and session.builds and session.builds.errors:
            if session.verdict.stage == "load":
                session.verdict.stage = "build"
            return Failed("compile_error", *session.builds.errors)
        return faults.blame(fault, session.card.device, session.options.timeout)
    raise not_the_solution(session, fault)


def not_the_solution(session: Session, fault: RunnerFault) -> Exception:
    name = session.request.problem.name
    if isinstance(fault, Raised) and fault.out_of_memory:
        return MachineError(f"There is too little free memory for the reference of {name}: {fault}")
    if isinstance(fault, Died) and fault.finished.returncode in (-9, -15):
        return HarnessError(f"A runner was killed, through no fault of the solution: {fault}")
    if isinstance(fault, Raised) and any(kind.endswith(".DriverError") for kind in fault.types):
        return HarnessError(f"The CUDA driver refused what kbench needs: {fault}")
    return ProblemError(f"The reference of {name} fails: {fault}")


def _book(session: Session, failure: Failed) -> None:
    session.verdict.status = failure.status
    session.verdict.feedback[:0] = failure.feedback


def _summarise(session: Session) -> Verdict:
    verdict = session.conclude()
    if session.builds and verdict.status != "compile_error":
        for swallowed in session.builds.errors:
            message = f"A build failed, and the solution went on without it: {swallowed.message}"
            verdict.feedback.append(
                swallowed.model_copy(update={"level": "warning", "message": message})
            )
    lines = session.request.source.split("\n")
    for item in verdict.feedback:
        if item.line is not None and not 0 < item.line <= len(lines):
            item.line = None
        if item.line and not item.excerpt:
            item.excerpt = text.printable(lines[item.line - 1][:300])
    if not verdict.ok:
        verdict.unranked_reason = f"its status is {verdict.status}"
        verdict.summary = text.shorten(verdict.feedback[0].message, 600)
    elif verdict.speedup is None:
        verdict.unranked_reason = "it was not timed"
        verdict.summary = (
            "It builds; nothing was run."
            if verdict.mode == "compile"
            else "It is right; it was not timed."
        )
    else:
        verdict.summary = f"It is right, at {verdict.speedup:.3g}× the reference's speed."
        if not verdict.ranked:
            verdict.summary += f" It is not ranked: {verdict.unranked_reason}."
    if verdict.machine.device == "cpu" and verdict.cases:
        small = any(shape.cpu for shape in session.request.problem.timed)
        where = "on one core of the CPU" + ", at the problem's small shapes" * small
        verdict.feedback.append(
            note("cpu", f"This ran {where}. It says nothing of speed on a GPU.")
        )
    return verdict
