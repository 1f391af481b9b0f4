"""The story of one build: look in the cache, compile each file by its quickest route, link."""

import functools
import hashlib
import re
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from kbench.build.fast import prelude
from kbench.build.fast.job import FastJob
from kbench.build.fast.units import FastUnit
from kbench.build.flags import Flags
from kbench.build.job import Job, Outcome
from kbench.build.linking import LIBRARY, link
from kbench.build.machine import Machine, machine
from kbench.build.result import BuildResult, recall, remember
from kbench.build.spec import BuildSpec
from kbench.build.units import Unit
from kbench.build.workspace import Stopped, Workspace
from kbench.errors import MachineError
from kbench.storage import cache

_LONGEST_LOG = 64_000
_MOST_FILES_AT_ONCE = 8
# A failure that installing something could mend is not kept.
_MENDABLE = re.compile(r"No such file or directory|cannot find|Killed|No space left")


def build(
    spec: BuildSpec,
    *,
    arch: str | None,
    link: bool = True,
    stock: bool = False,
    sandboxed: bool = True,
    timeout: float = 600,
) -> BuildResult:
    """Build an extension for a card such as "9.0". A failure of the solution's is a result.

    With `link` false the extension is checked but no library is kept, and no card is needed.
    """
    start = time.monotonic()
    host = machine()
    host.require(cuda=spec.needs_cuda)
    if spec.needs_cuda and arch is None:
        raise MachineError(
            "This solution builds CUDA, and there is no GPU to build it for. "
            "Run it on a machine with one, or pass --compile-only."
        )
    arch = arch if spec.needs_cuda else None
    if arch and not spec.architectures:
        spec = replace(spec, architectures=(arch,))
    facts = (spec.identity, host.fingerprint, _own_digest(), arch, link, stock, sandboxed)
    key = hashlib.sha256(repr(facts).encode()).hexdigest()[:40]
    with cache.disk_faults():
        try:
            if (result := recall(key)) is None:
                with cache.claim(key, start + timeout) as scratch:
                    workspace = Workspace(scratch, start + timeout, sandboxed)
                    job = _job(spec, host, arch, workspace, stock)
                    result = recall(key) or _build(job, key, scratch, link)
                cache.sweep()
        except TimeoutError:
            why = "the same build was under way elsewhere"
            result = BuildResult(
                False, True, None, "fast", False, why, 0, "The build ran out of time."
            )
    return replace(result, seconds=time.monotonic() - start)


def _job(
    spec: BuildSpec, host: Machine, arch: str | None, workspace: Workspace, stock: bool
) -> Job:
    for file in spec.files:
        workspace.write(f"src/{file.name}", file.text)
    flags = Flags(host, spec, arch, workspace.files / "src")
    if stock:
        return Job(spec, host, flags, workspace)
    return FastJob(spec, host, flags, workspace, prelude.light(host), prelude.full(host))


def _build(job: Job, key: str, scratch: Path, runnable: bool) -> BuildResult:
    units = [
        FastUnit(job, index, file) if isinstance(job, FastJob) else Unit(job, index, file)
        for index, file in enumerate(job.spec.sources)
    ]
    stopped = None
    try:
        outcome = _compile_and_link(job, units, runnable)
    except Stopped as error:
        stopped, outcome = error, Outcome(False, str(error))
    result = BuildResult(
        ok=outcome.ok,
        timed_out=bool(stopped and stopped.timed_out),
        library=None,
        path="stock" if any(unit.is_stock for unit in units) else "fast",
        cached=False,
        reason="; ".join(dict.fromkeys(unit.describe() for unit in units)),
        seconds=0,
        log=outcome.log[:_LONGEST_LOG],
        kernels=outcome.kernels,
    )
    if stopped or not (outcome.ok or (outcome.errors and not _MENDABLE.search(outcome.log))):
        return result
    library = job.workspace.read(LIBRARY) if outcome.ok and runnable else b""
    return remember(key, scratch, result, library)


def _compile_and_link(job: Job, units: list[Unit], runnable: bool) -> Outcome:
    """In rounds, so that a certain error in one file spares the others their slow routes."""
    while True:
        with ThreadPoolExecutor(_MOST_FILES_AT_ONCE) as pool:
            list(pool.map(lambda unit: unit.advance(), [u for u in units if not u.outcome.ok]))
        outcomes = [unit.outcome for unit in units]
        if failed := [outcome for outcome in outcomes if not outcome.ok and outcome.final]:
            return replace(failed[0], log="\n".join(outcome.log for outcome in failed))
        if all(outcome.ok for outcome in outcomes):
            linked = link(job, units, runnable)
            if linked.ok:
                kernels = dict.fromkeys(k for outcome in outcomes for k in outcome.kernels)
                log = "".join(outcome.log for outcome in (*outcomes, linked))
                return replace(linked, log=log, kernels=tuple(kernels))
            if linked.final:
                return linked
            for unit in units:
                unit.retreat(f"a quicker route did not link ({linked.summary})")


@functools.cache
def _own_digest() -> str:
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.rglob("*")):
        if path.suffix in (".py", ".h", ".map"):
            digest.update(path.read_bytes())
    return digest.hexdigest()
