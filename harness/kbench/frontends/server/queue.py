"""A bounded queue of jobs in front of an executor.

A job is on disk before it is accepted, and its verdict before anyone sees it. A server that starts
takes up every open job, so each gets one verdict, however often it was started.
"""

import logging
import threading
from dataclasses import dataclass, field
from pathlib import Path
from queue import SimpleQueue

import anyio
from anyio import to_thread

import kbench
from kbench.errors import Cancelled, HarnessError, KbenchError
from kbench.frontends.executor import Executor, as_fault
from kbench.frontends.server.api import Busy, Fault, Health, Job
from kbench.frontends.server.jobs import Jobs
from kbench.schema.request import Request
from kbench.schema.verdict import Verdict
from kbench.storage import store

JOBS = "jobs.sqlite"
MAX_STARTS = 5  # A job that takes the server down with it must not do so for ever.
_POLL_S = 0.02
_DISK_RETRY_S = 1
_log = logging.getLogger(__name__)


@dataclass
class _Open:
    cancel: threading.Event = field(default_factory=threading.Event)
    stage: str | None = None
    """None while the job is queued."""


class Queue:
    def __init__(self, runs: Path, executor: Executor, capacity: int) -> None:
        self._runs, self._executor, self._capacity = runs, executor, capacity
        self._device, self._workers = executor.device, executor.capacity()
        self._jobs = Jobs(runs / JOBS)
        self._open: dict[str, _Open] = {}
        self._waiting: SimpleQueue[str | None] = SimpleQueue()
        self._admission, self._leaving = threading.Lock(), threading.Event()
        self._dispatcher = threading.Thread(target=self._dispatch, daemon=True)
        for id in self._jobs.unstored_ids():
            self._store(id)
        for id in self._jobs.open_ids():
            self._enqueue(id)
        self._dispatcher.start()

    def leave(self) -> None:
        """Stop judging, and release all who wait. Open jobs stay on disk for the next server."""
        self._leaving.set()
        for job in list(self._open.values()):
            job.cancel.set()

    def close(self) -> None:
        self.leave()
        self._waiting.put(None)
        self._dispatcher.join()
        self._jobs.close()

    def health(self) -> Health:
        """From memory alone, so that it answers however busy the disk is."""
        stages = [job.stage for job in list(self._open.values())]
        queued = stages.count(None)
        return Health(
            version=kbench.__version__,
            queued=queued,
            running=len(stages) - queued,
            capacity=self._capacity,
            workers=self._workers,
            device=self._device,
        )

    def submit(self, request: Request, key: str | None = None) -> str:
        with self._admission:
            if key and (id := self._jobs.with_key(key, request)):
                return id
            if len(self._open) >= self._capacity:
                raise Busy(f"The queue is full, at {self._capacity} jobs. Try again shortly.")
            id = self._jobs.add(request, key)
            self._enqueue(id)
        return id

    def cancel(self, id: str) -> None:
        """A job that has ended stays as it is."""
        self._jobs.end(id, None)
        if job := self._open.pop(id, None):
            job.cancel.set()

    async def wait(self, id: str, seconds: float) -> Job | None:
        """The job, once it has ended or the time is up. Waiting holds no thread."""
        with anyio.move_on_after(seconds):
            while id in self._open and not self._leaving.is_set():
                await anyio.sleep(_POLL_S)
        job = await to_thread.run_sync(self._jobs.get, id)
        if job and job.open and (live := self._open.get(id)) and live.stage:
            job.state, job.stage = "running", live.stage
        return job

    async def judge(self, request: Request) -> Verdict:
        """For a caller who gets no job id. So if it stops waiting, the job is cancelled."""
        id = await to_thread.run_sync(self.submit, request)
        try:
            job = await self.wait(id, float("inf"))
        finally:
            with anyio.CancelScope(shield=True):
                await to_thread.run_sync(self.cancel, id)
        if job is None or job.open:
            raise Busy("The server is stopping. Try again when it is back.")
        return job.result()

    def _enqueue(self, id: str) -> None:
        self._open[id] = _Open()
        self._waiting.put(id)

    def _dispatch(self) -> None:
        for id, fault in self._executor.map(self._see_through, iter(self._waiting.get, None)):
            if fault:
                _log.error("Job %s: %s", id, fault)

    def _see_through(self, id: str) -> None:
        if self._leaving.is_set() or not (job := self._open.get(id)):
            return
        job.stage = "start"
        outcome: Verdict | Fault
        try:
            outcome = self._evaluate(id, job)
        except Cancelled:
            return
        except Exception as error:  # Whatever went wrong, the job must end.
            outcome = Fault.of(as_fault(error))
        while True:
            try:
                self._jobs.end(id, outcome)
                break
            except KbenchError as error:  # A full disk. The outcome waits here for room.
                _log.error("%s", error)
                if self._leaving.wait(_DISK_RETRY_S):
                    return
        self._store(id)
        self._open.pop(id, None)

    def _evaluate(self, id: str, job: _Open) -> Verdict:
        def progress(stage: str, detail: str) -> None:
            job.stage = stage

        if (started := self._jobs.start(id)) is None:
            raise Cancelled
        request, starts = started
        if starts > MAX_STARTS:
            raise HarnessError(f"The server died {MAX_STARTS} times while it ran this job.")
        try:
            return self._executor.evaluate(request, progress, job.cancel)
        except Cancelled:
            self._jobs.put_back(id)
            raise

    def _store(self, id: str) -> None:
        """What cannot be stored now is still served, and is stored by the next server."""
        try:
            if run := self._jobs.unstored(id):
                verdict, source = run
                if not (self._runs / verdict.id).exists():
                    store.save(verdict, source, self._runs)
                self._jobs.mark_stored(id)
        except KbenchError as error:
            _log.error("%s", error)
