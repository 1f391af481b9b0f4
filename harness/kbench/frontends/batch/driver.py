"""The story of a batch: see what is judged already, judge the rest, write the results."""

import contextlib
import hashlib
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from kbench.errors import KbenchError, UsageError
from kbench.frontends.batch import exports, samples
from kbench.frontends.batch.folder import Listed, Manifest, RunFolder, Settings
from kbench.frontends.batch.sources import Job, Skipped
from kbench.frontends.executor import Executor, by_problem
from kbench.schema.request import Request
from kbench.schema.verdict import Verdict
from kbench.storage import store

_RECORDED = ("mode", "rules", "backward")  # What a verdict tells where there is no manifest.


@dataclass
class Tally:
    total: int
    kept: int = 0
    """Verdicts of an earlier call that still hold."""
    statuses: Counter[str] = field(default_factory=Counter)
    """Of this call's verdicts."""
    skipped: list[Skipped] = field(default_factory=list)
    retries: int = 0
    """Evaluations begun again because their judge or node was lost."""
    seconds: float = 0.0

    @property
    def done(self) -> int:
        return self.kept + self.statuses.total() + len(self.skipped)

    @property
    def per_minute(self) -> float:
        return 60 * self.statuses.total() / self.seconds if self.seconds else 0.0


Watcher = Callable[[Tally, Verdict | Skipped | None], None]


def run(
    found: Sequence[Job | Skipped],
    folder: RunFolder,
    executor: Executor,
    *,
    again: bool = False,
    watch: Watcher = lambda tally, outcome: None,
) -> Tally:
    """Give each solution one verdict. `again` sets all the folder's verdicts aside first."""
    began, tally = time.monotonic(), Tally(len(found))
    retries: list[None] = []
    executor.on_retry = lambda: retries.append(None)
    with folder.owned():
        if again:
            for stored in store.find(folder.verdicts):
                folder.supersede(stored)
        earlier = samples.load(folder)
        manifest = _open(earlier, found, executor)
        listed = {(entry.problem, entry.name): entry for entry in manifest.solutions}
        waiting = _without_verdict(earlier, found)
        tally.kept = len(found) - len(waiting)
        watch(tally, None)
        try:
            for outcome, request in _judge(waiting, executor):
                if isinstance(outcome, Skipped):
                    tally.skipped.append(outcome)
                    listed[outcome.problem, outcome.name].fault = str(outcome.error)
                else:
                    assert request
                    store.save(outcome, request.source, folder.verdicts, request)
                    tally.statuses[outcome.status] += 1
                tally.seconds, tally.retries = time.monotonic() - began, len(retries)
                watch(tally, outcome)
        except BaseException:
            with contextlib.suppress(KbenchError):  # The first fault is the one to report.
                _close(folder, manifest)
            raise
        _close(folder, manifest)
    return tally


def _open(earlier: samples.Run, found: Sequence[Job | Skipped], executor: Executor) -> Manifest:
    settings = Settings.model_validate(executor.options.model_dump() | {"device": executor.device})
    folder = earlier.folder
    if earlier.samples:
        _require_same(earlier.manifest.settings, earlier.samples[0], settings, folder)
    keys = [(sample.problem, sample.name) for sample in earlier.samples] + [*map(_key, found)]
    # Earlier solutions keep their places, and with them their sample ids.
    places = {(e.problem, e.name): place for place, e in enumerate(earlier.manifest.solutions)}
    keys = sorted(dict.fromkeys(keys), key=lambda key: places.get(key, len(places)))
    manifest = Manifest(
        settings=settings,
        solutions=[Listed(problem=problem, name=name) for problem, name in keys],
        levels=earlier.manifest.levels | samples.levels_of({problem for problem, _ in keys}),
    )
    folder.write(manifest)
    return manifest


def _require_same(
    before: Settings | None, sample: samples.Sample, now: Settings, folder: RunFolder
) -> None:
    old = before.model_dump() if before else {key: getattr(sample, key) for key in _RECORDED}
    changes = [f"{k} {v}, not {getattr(now, k)}" for k, v in old.items() if v != getattr(now, k)]
    if changes:
        raise UsageError(
            f"{folder.path} was judged with {'; '.join(changes)}. Repeat those options, "
            "pass --out for another folder, or pass --again to judge everything anew."
        )


def _without_verdict(run: samples.Run, found: Sequence[Job | Skipped]) -> list[Job | Skipped]:
    """A verdict holds while its solution and its problem are unchanged."""
    jobs = {_key(job): job for job in found if isinstance(job, Job)}
    folder, held = run.folder, set()
    for stored in run.damaged:
        folder.supersede(stored)
    for sample in run.samples:
        key = (sample.problem, sample.name)
        if key in jobs and (key in held or _outdated(sample, jobs[key])):
            folder.supersede(sample.path)
        else:
            held.add(key)
    return [item for item in found if isinstance(item, Skipped) or _key(item) not in held]


def _outdated(sample: samples.Sample, job: Job) -> bool:
    try:
        now = (job.problem.sha256, hashlib.sha256(job.read().encode()).hexdigest())
    except UsageError:
        return True
    return now != sample.hashes


def _judge(
    waiting: Sequence[Job | Skipped], executor: Executor
) -> Iterator[tuple[Verdict | Skipped, Request | None]]:
    """Each outcome as it comes, with the request that was judged."""

    def judge(job: Job) -> tuple[Verdict, Request]:
        source, options = job.read(), executor.options
        request = Request(source=source, problem=job.problem, name=job.name, options=options)
        return executor.evaluate(request), request

    yield from ((item, None) for item in waiting if isinstance(item, Skipped))
    jobs = by_problem((job for job in waiting if isinstance(job, Job)), lambda j: j.problem_name)
    for job, result in executor.map(judge, jobs):
        if isinstance(result, KbenchError):
            yield Skipped(job.name, job.problem_name, result), None
        else:
            yield result


def _close(folder: RunFolder, manifest: Manifest) -> None:
    folder.write(manifest)
    exports.write(samples.load(folder))


def _key(item: Job | Skipped) -> tuple[str, str]:
    return (item.problem_name if isinstance(item, Job) else item.problem, item.name)
