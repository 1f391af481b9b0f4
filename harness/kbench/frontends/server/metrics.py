"""The server's figures for Prometheus. Counters start at 0 with each server."""

from collections.abc import Callable
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from kbench.frontends.server.api import Fault, Health
from kbench.schema.verdict import Status, Verdict

CONTENT_TYPE = "text/plain; version=0.0.4"
_SECONDS = (0.25, 0.5, 1, 2, 4, 8, 15, 30, 60, 120, 300, 900)


class Metrics:
    def __init__(self, health: Callable[[], Health]) -> None:
        self._registry = own = CollectorRegistry()
        jobs = Gauge("kbench_jobs", "Open jobs.", ["state"], registry=own)
        jobs.labels("queued").set_function(lambda: health().queued)
        jobs.labels("running").set_function(lambda: health().running)
        capacity = Gauge("kbench_queue_capacity", "Open jobs that fill the queue.", registry=own)
        capacity.set_function(lambda: health().capacity)
        self.turned_away = Counter("kbench_turned_away", "Answers of 429.", registry=own)
        self.retries = Counter("kbench_retries", "Evaluations begun again.", registry=own)
        self.waited, self.judged = (
            Histogram(f"kbench_{name}_seconds", words, buckets=_SECONDS, registry=own)
            for name, words in (("queue", "A job's wait to start."), ("judge", "A job's run."))
        )
        self._verdicts = Counter(
            "kbench_verdicts", "Jobs with a verdict.", ["status"], registry=own
        )
        self._faults = Counter("kbench_faults", "Jobs that failed.", ["kind"], registry=own)
        for status in get_args(Status):  # So that a rate includes each one's first verdict.
            self._verdicts.labels(status)

    def count(self, outcome: Verdict | Fault) -> None:
        if isinstance(outcome, Verdict):
            self._verdicts.labels(outcome.status).inc()
        else:
            self._faults.labels(outcome.cause or outcome.error).inc()

    def render(self) -> bytes:
        return generate_latest(self._registry)
