"""The judge's process: one for each card, with a thread for each client that the daemon sends."""

import base64
import contextlib
import gc
import os
import socket
import sys
import threading
from pathlib import Path

from kbench.devices.cards import Card
from kbench.errors import Cancelled
from kbench.judge import evaluate
from kbench.judge.job import Job, Stages
from kbench.judge.prepared import PreparedProblems
from kbench.judge.sharing.card import SharedCard
from kbench.judge.sharing.turns import Seat
from kbench.judge.workers.supply import SPARES, Supply, patient
from kbench.protocol import session
from kbench.protocol.channel import Channel, Closed, Message

_SWITCH_S = 0.0005  # How long another thread may keep Python from one that reads a clock.


class Judge:
    def __init__(self, daemon: Channel, card: Card, scratch: Path, *, lasting: bool) -> None:
        self._daemon, self._card, self._lasting = daemon, SharedCard(card), lasting
        self._supply = Supply(daemon, self._card.device, self._card.turns, scratch)
        self._problems = PreparedProblems(self._card, self._supply)

    def serve(self) -> None:
        """Until the daemon hangs up, and the evaluations under way are done."""
        sys.setswitchinterval(_SWITCH_S)
        if cores := self._card.device.cores():
            os.sched_setaffinity(0, cores)
        with contextlib.suppress(Closed):
            while self._daemon.expect(session.Serve):
                for descriptor in self._daemon.take_descriptors():
                    client = patient(socket.socket(fileno=descriptor))
                    threading.Thread(target=self._serve_client, args=(client,)).start()
        for thread in set(threading.enumerate()) - {threading.current_thread()}:
            thread.join()
        with self._card.turns.seated(Seat(lambda: False, contextlib.nullcontext)):
            self._supply.clear()
            self._problems.clear()

    def _serve_client(self, client: Channel) -> None:
        try:
            client.post(session.Accepted())
            self._answer(client, client.expect(session.Submit))
        except Closed:
            pass
        except Exception as error:
            _tell(client, session.Fault.of(error))
        finally:
            client.close()
            with contextlib.suppress(Exception):
                self._supply.tell_daemon(session.Served())

    def _answer(self, client: Channel, submit: session.Submit) -> None:
        card = self._card

        def announce(stage: str, detail: str) -> None:
            _tell(client, session.Progress(stage=stage, detail=detail))

        with card.turns.seated(Seat(client.hung_up, lambda: stages.meanwhile("queue"))):
            stages = Stages(announce, card.turns.clock)
            try:
                self._judge(client, Job(submit, card, self._supply, self._problems, stages), submit)
            except Cancelled:
                pass
            except Exception as error:
                _tell(client, session.Fault.of(error))
                if card.is_open and not card.device.is_usable():
                    os._exit(1)  # Every other client tries again with a new judge.
            if card.is_open:
                gc.collect()  # Tracebacks hold tensors.
                card.trim_cache()

    def _judge(self, client: Channel, job: Job, submit: session.Submit) -> None:
        self._card.unanswered.add(job)
        try:
            if submit.audit_only:
                _tell(client, session.Audited(findings=evaluate.audit_problem(job)))
                return
            with evaluate.evaluate(job) as verdict:
                self._card.unanswered.remove(job)
                self._card.turns.seat.is_cancelled = lambda: False  # Its client leaves at once.
                report = base64.b64encode(verdict.ncu_report).decode()
                _tell(client, session.Judged(verdict=verdict, ncu_report=report))
                if self._lasting:
                    self._supply.restock(SPARES if self._card.is_open else 0)
        finally:
            self._card.unanswered.discard(job)


def _tell(client: Channel, message: Message) -> None:
    """A client that is gone is noticed where the evaluation next waits."""
    with contextlib.suppress(Closed, BlockingIOError):
        client.post(message)
