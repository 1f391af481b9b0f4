"""Fork judges, builders and workers from a process that has torch imported and CUDA untouched.

That process never reads a request, so no fork can find a solution or a seed in its memory.
"""

import contextlib
import gc
import importlib
import os
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from unittest import mock

from kbench import build, sandbox
from kbench.devices import cards
from kbench.errors import MachineError
from kbench.protocol import session
from kbench.protocol.channel import Channel, Closed, Message
from kbench.sandbox import linux
from kbench.storage.paths import python_command

WORKER_ENVIRONMENT = {
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "HF_HUB_OFFLINE": "1",
    # The driver starts one context at a time, and the usual 8 queues for copies are a third of
    # that. Kernels keep their 8, so that streams overlap as they do elsewhere.
    "CUDA_DEVICE_MAX_COPY_CONNECTIONS": "2",
}


def preload() -> None:
    """Import all that a judge needs and most that a worker would."""
    sandbox.available_guards()
    if sys.pycache_prefix:
        subprocess.Popen(
            python_command(cache_bytecode), env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}
        )
    asking = threading.Thread(target=lambda: (build.toolchain(), _has_gpus()))
    asking.start()
    import torch

    asking.join()
    # torch's extension module asks this at import, and the real answer would start the driver.
    with mock.patch.object(torch.cuda, "is_available", lambda: True):
        importlib.import_module("torch.utils.cpp_extension")
    for name in (
        "numpy.random",
        "kbench.judge.server",
        "kbench.worker.main",
        "kbench.build.service",
    ):
        importlib.import_module(name)
    importlib.import_module("kbench.judge.report").versions()
    kinds = [Message]
    for kind in kinds:
        kinds += kind.__subclasses__()
        kind.model_rebuild()
    for name in ("Verdict", "Case", "OutputErrors", "Timing", "Times", "Kernel", "Feedback"):
        getattr(importlib.import_module("kbench.schema.verdict"), name).model_rebuild()
    if _has_gpus():
        with contextlib.suppress(ImportError, AttributeError):
            importlib.import_module("triton.language")
            importlib.import_module("triton.runtime.cache").triton_key()  # Hashes all of Triton.
        if importlib.import_module("kbench.devices.cuda.driver").initialised():
            raise SystemExit("An import started CUDA in the daemon, so it cannot fork.")
    gc.freeze()  # Else each fork's first collection would copy most of the heap.


def cache_bytecode() -> None:
    """Where packages came without bytecode, each worker would compile the large ones anew."""
    os.nice(10)
    for name in (
        "transformers.modeling_utils",
        "transformers.modeling_outputs",
        "torch._inductor.compile_fx",
    ):
        with contextlib.suppress(Exception):
            importlib.import_module(name)


def spawn(order: session.SpawnWorker | session.SpawnBuilder, descriptors: list[int]) -> None:
    """If it fails, the judge finds its descriptors closed."""
    from kbench.build import service

    connection, *keepers_ends = descriptors
    with contextlib.suppress(OSError):
        if isinstance(order, session.SpawnBuilder):
            fork(lambda: service.serve(socket.socket(fileno=connection)), [connection])
        else:
            folders = tuple(order.read), tuple(order.write)
            policy = sandbox.Policy(
                frozenset(order.guards), *folders, gpu=order.gpu, env=WORKER_ENVIRONMENT
            )
            sandbox.start_keeper(
                policy, lambda: _work(connection, order.wrapper), [connection], *keepers_ends
            )
    for descriptor in descriptors:
        os.close(descriptor)


class Rehearsals:
    """Their workers come from one further fork, which has imported `torch._dynamo` for their fake
    tensors. That takes over a second, and fixes settings that other workers' code may choose."""

    _orders: Channel | None = None

    def spawn(self, order: session.SpawnWorker, descriptors: list[int]) -> None:
        """As the function of this name."""
        with contextlib.suppress(Closed, OSError):
            if self._orders is None or self._orders.hung_up():
                ours, theirs = socket.socketpair()
                with theirs:
                    fork(lambda: self._serve(Channel(theirs)), [theirs.fileno()])
                self._orders = Channel(ours)
            self._orders.post(order, descriptors)
        for descriptor in descriptors:
            os.close(descriptor)

    @staticmethod
    def _serve(orders: Channel) -> None:
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Nobody waits for the keepers here.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        with contextlib.suppress(Exception), mock.patch("torch.cuda.is_available", lambda: False):
            importlib.import_module("torch._dynamo")
        gc.freeze()
        while True:
            spawn(orders.expect(session.SpawnWorker), orders.take_descriptors())


def _work(connection: int, wrapper: list[str]) -> None:
    from kbench.worker import main

    if wrapper:
        os.dup2(connection, 0)  # The one descriptor that every wrapper passes on and leaves alone.
        os.execvp(wrapper[0], [*wrapper, *python_command(main.serve_as_program)])
    main.serve(socket.socket(fileno=connection))


def fork(body: Callable[[], object], keep: Sequence[int]) -> int:
    """A trusted child with only the descriptors in `keep`."""
    if pid := os.fork():
        return pid
    try:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        linux.close_all_but(list(keep))
        body()
    except Closed:
        pass
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)


def _has_gpus() -> bool:
    try:
        return bool(cards.gpus())
    except MachineError:  # Each client that asks for one is told.
        return False
