"""A pool over a Ray cluster: one actor for each GPU, or without GPUs for each node.

An actor judges a whole request, so both sides are timed on its card. Only the driver stores
verdicts and decides on retries, which is why Ray's own retries are off.
"""

import contextlib
import logging
import os
import socket
import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Literal

import kbench
from kbench import errors
from kbench.errors import HarnessError, KbenchError, MachineError
from kbench.frontends.batch.pool import default_jobs
from kbench.schema import text
from kbench.schema.request import Options, Request
from kbench.schema.verdict import Verdict

PATIENCE_S = 300  # Without any worker. A node may be booting, or its GPUs held by another job.
_SURVEY_S = 2  # Between looks for nodes that came or went.
_MOST_STARTS = 3  # In a row, of an actor that never answers.
_CONNECT_S = 10


class _Judge:
    def version(self) -> str:
        return kbench.__version__

    def judge(self, request: str) -> tuple[str, str]:
        """The verdict as JSON; or an error's class and message."""
        try:
            return "", kbench.evaluate(Request.model_validate_json(request)).model_dump_json()
        except KbenchError as error:
            return type(error).__name__, f"On {socket.gethostname()}: {error}"


@dataclass
class _Worker:
    node: str
    jobs: int
    actor: Any = None
    greeting: Future[str] = field(default_factory=Future)
    starts: int = 0
    lost: str = ""
    running: list[Future[Verdict]] = field(default_factory=list)

    @property
    def ready(self) -> bool:
        return not self.lost and self.greeting.done() and not self.greeting.exception()


class RayPool:
    def __init__(self, address: str, options: Options, jobs: int | None = None) -> None:
        """`jobs` is the number of evaluations in flight on each worker."""
        self._ray, self._jobs = _connect(address), jobs
        has_gpus = options.device != "cpu" and self._ray.cluster_resources().get("GPU", 0) > 0
        self.device: Literal["cpu", "cuda"] = "cuda" if has_gpus else "cpu"
        if options.device == "cuda" and not has_gpus and options.mode != "compile":
            self._ray.shutdown()
            raise MachineError(f"The Ray cluster at {address} has no GPU. Pass --device cpu.")
        self._workers: dict[tuple[str, int], _Worker] = {}
        self._surveyed, self._last_served = -float("inf"), time.monotonic()

    def has_room(self) -> bool:
        if time.monotonic() - self._surveyed > _SURVEY_S:
            self._survey()
        return self._freest() is not None

    def submit(self, request: Request) -> Future[Verdict]:
        result: Future[Verdict] = Future()
        if (worker := self._freest()) is None:
            result.set_exception(HarnessError("The Ray worker was lost."))
            return result
        actor = worker.actor

        def deliver(answer: Future[tuple[str, str]]) -> None:
            try:
                kind, content = answer.result()
                if not kind:
                    result.set_result(Verdict.model_validate_json(content))
                else:
                    result.set_exception(getattr(errors, kind, HarnessError)(content))
            except Exception as error:
                if worker.actor is actor:
                    worker.lost = _cause(error)
                result.set_exception(HarnessError(f"A Ray worker was lost: {_cause(error)}"))

        if request.options.device == "auto":  # A node that has lost its card must not use its CPU.
            options = request.options.model_copy(update={"device": self.device})
            request = request.model_copy(update={"options": options})
        worker.running.append(result)
        actor.judge.remote(request.model_dump_json()).future().add_done_callback(deliver)
        return result

    def close(self) -> None:
        self._ray.shutdown()  # The actors end with their owner, and the judges with the actors.

    def _freest(self) -> _Worker | None:
        for worker in self._workers.values():
            worker.running = [future for future in worker.running if not future.done()]
        free = [w for w in self._workers.values() if w.ready and len(w.running) < w.jobs]
        freest = min(free, key=lambda w: len(w.running) / w.jobs, default=None)
        if freest and (version := freest.greeting.result()) != kbench.__version__:
            raise MachineError(
                f"A node has kbench {version} and this machine {kbench.__version__}. "
                "Install one version everywhere."
            )
        return freest

    def _survey(self) -> None:
        self._surveyed = time.monotonic()
        try:
            places = self._places()
        except Exception as error:
            raise MachineError(f"The Ray cluster does not answer: {_cause(error)}") from None
        self._workers = {
            place: self._workers.get(place) or _Worker(place[0], jobs)
            for place, jobs in places.items()
        }
        for worker in self._workers.values():
            if worker.greeting.done() and (failure := worker.greeting.exception()):
                worker.lost = _cause(failure)
            elif worker.ready:
                worker.starts, self._last_served = 0, self._surveyed
            if (worker.actor is None or worker.lost) and worker.starts < _MOST_STARTS:
                self._start(worker)
        if self._workers and all(causes := [w.lost for w in self._workers.values()]):
            raise MachineError(f"No Ray worker starts. Is kbench on every node? {causes[0]}")
        if self._surveyed - self._last_served > PATIENCE_S:
            raise MachineError(f"The Ray cluster has had no free worker for {PATIENCE_S} s.")

    def _places(self) -> dict[tuple[str, int], int]:
        """For each node and card, the number of evaluations that it takes at once."""
        places = {}
        for node in (node for node in self._ray.nodes() if node["Alive"]):
            cores, gpus = (int(node["Resources"].get(kind, 0)) for kind in ("CPU", "GPU"))
            if self.device == "cuda":
                for card in range(gpus):
                    places[node["NodeID"], card] = self._jobs or default_jobs(cores // gpus, 1)
            elif cores:
                places[node["NodeID"], 0] = self._jobs or default_jobs(cores, 0)
        return places

    def _start(self, worker: _Worker) -> None:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        if worker.actor is not None:
            with contextlib.suppress(Exception):  # It is most likely dead already.
                self._ray.kill(worker.actor)
        worker.actor = (
            self._ray.remote(_Judge)
            .options(
                num_cpus=0,
                num_gpus=int(self.device == "cuda"),
                max_concurrency=worker.jobs,
                max_restarts=0,
                max_task_retries=0,
                scheduling_strategy=NodeAffinitySchedulingStrategy(worker.node, soft=False),
            )
            .remote()
        )
        worker.greeting = worker.actor.version.remote().future()
        worker.starts, worker.lost = worker.starts + 1, ""


def _connect(address: str) -> Any:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import ray
    except ImportError:
        raise MachineError("--ray needs Ray: pip install ray.") from None
    host, _, port = address.removeprefix("ray://").rpartition(":")
    try:
        if port.isdigit():  # Ray itself would retry for minutes.
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_S).close()
        elif address != "auto":
            raise ValueError("give HOST:PORT, or auto")
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, ValueError, RuntimeError, ImportError, OverflowError) as error:
        raise MachineError(
            f"Cannot reach a Ray cluster at {address}: {_cause(error)}. "
            "`ray start --head` starts one."
        ) from None
    return ray


def _cause(error: BaseException) -> str:
    return text.shorten(" ".join(str(error).split()), 500) or type(error).__name__
