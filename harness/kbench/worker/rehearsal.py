"""Compile a solution's Triton kernels ahead, for all shapes and configurations side by side.

The solution runs on fake tensors in a worker of its own, which has no card. Triton launches nothing
there, and only notes what it would compile. Where the solution needs more, such as its own
extension, the rehearsal of that shape ends, and the rest is compiled at its first real call.
"""

import contextlib
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from kbench.protocol import messages as m
from kbench.protocol.layout import DTYPES, Layout
from kbench.worker import oversized
from kbench.worker.call import Call, Program

Job = Callable[[], Any]

_SHAPE_S = 4  # Of Python, which only a long loop of small operators takes.
_NEED_A_CARD = (
    "CUDAGraph", "Event", "Stream", "current_stream", "default_stream", "device", "empty_cache",
    "graph", "graph_pool_handle", "set_device", "stream", "synchronize",
)  # fmt: skip


class _TooSlow(BaseException):
    pass


class _MadeUpValues(TorchDispatchMode):
    """For `.item()`, which mostly gives a grid or a scale. A wrong guess wastes a compile."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.ops.aten._local_scalar_dense.default or _is_known(args[0]):
            return func(*args, **(kwargs or {}))
        return True if args[0].dtype is torch.bool else 0.5 if args[0].is_floating_point() else 1024


def find_jobs(
    command: m.Rehearse, load: Callable[[], object], construct: Callable[[m.Form], nn.Module]
) -> list[Job]:
    jobs = list[Job]()
    with _fake_card(command.card), _noting(jobs), contextlib.suppress(_TooSlow):
        if command.backward:
            mock.patch.object(torch.autograd.Function, "apply", classmethod(_both_passes)).start()
        load()
        for form in command.forms:
            arm = m.Arm(arguments=form.arguments, differentiate=command.backward)
            with contextlib.suppress(Exception), _alarm():
                _call(construct(form), arm)
    return jobs


def run_side_by_side(
    jobs: Sequence[Job], processes: int, tell: Callable[[m.Compiled], None]
) -> None:
    """Each leaves its result in Triton's cache. Threads would wait for each other's Python."""
    waiting, running, done = [_build_driver, *jobs], set[int](), 0
    while waiting or running:
        if waiting and len(running) < processes:
            running.add(_forked(waiting.pop(0)))
        elif (ended := os.wait()[0]) in running:
            running.remove(ended)
            tell(m.Compiled(done=done, total=len(jobs)))
            done += 1


def _is_known(tensor: torch.Tensor) -> bool:
    return getattr(tensor, "constant", tensor) is not None


def _forked(job: Job) -> int:
    if pid := os.fork():
        return pid
    try:
        with oversized.refused_early():
            kernel = job()
        if kernel:  # Up to Triton 3.6, each signature has a launcher in C.
            from triton.backends.nvidia.driver import CudaLauncher

            CudaLauncher(kernel.src, kernel.metadata)
    finally:
        os._exit(0)


def _build_driver() -> None:
    from triton.backends.nvidia.driver import CudaUtils

    CudaUtils()


def _call(model: nn.Module, arm: m.Arm) -> None:
    def view(layout: Layout) -> torch.Tensor:
        dtype = DTYPES[layout.dtype]
        return torch.empty_strided(layout.shape, layout.strides, dtype=dtype, device="cuda")

    Call(Program(model, {}), arm, arm.arguments, view).forward()


@torch.no_grad()
def _both_passes(function: Any, *args: Any) -> Any:
    """In place of `Function.apply`, since autograd's engine needs the card."""
    context = mock.Mock(needs_input_grad=[isinstance(x, torch.Tensor) for x in args])
    context.save_for_backward = lambda *saved: setattr(context, "saved_tensors", saved)
    if function.setup_context is torch.autograd.Function.setup_context:
        result = function.forward(context, *args)
    else:
        function.setup_context(context, args, result := function.forward(*args))
    with contextlib.suppress(Exception):
        outputs = result if isinstance(result, tuple) else (result,)
        function.backward(context, *tree_map_only(torch.Tensor, torch.empty_like, outputs))
    return result


@contextlib.contextmanager
def _alarm() -> Iterator[None]:
    def ring(*_: object) -> None:
        raise _TooSlow

    signal.signal(signal.SIGVTALRM, ring)
    signal.setitimer(signal.ITIMER_VIRTUAL, _SHAPE_S)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


@contextlib.contextmanager
def _noting(jobs: list[Job]) -> Iterator[None]:
    from triton import AsyncCompileMode, JITFunction

    def note(job: Job) -> Future[object]:
        jobs.append(job)
        never: Future[object] = Future()
        never.set_exception(RuntimeError("not compiled yet"))
        return never

    def compile_only(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        return launch(kernel, *args, **kwargs | {"warmup": True})

    launch = JITFunction.run
    with (
        mock.patch.object(JITFunction, "run", compile_only),
        AsyncCompileMode(SimpleNamespace(submit=note), ignore_errors=True),
    ):
        yield


@contextlib.contextmanager
def _fake_card(facts: dict[str, Any]) -> Iterator[None]:
    """`facts` are the card's properties, as torch names them."""
    from torch._subclasses import fake_tensor
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    card = SimpleNamespace(**facts)
    for_triton = {
        "multiprocessor_count": card.multi_processor_count,
        "max_shared_mem": card.shared_memory_per_block_optin,
        "max_num_regs": card.regs_per_multiprocessor,
        "warpSize": card.warp_size,
    }
    driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", 10 * card.major + card.minor, 32),
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
            get_active_torch_device=lambda: torch.device("cuda", 0),
            utils=SimpleNamespace(get_device_properties=lambda _: for_triton),
        )
    )
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "is_current_stream_capturing": False,
        "get_device_name": card.name,
        "get_device_capability": (card.major, card.minor),
        "get_device_properties": card,
    }
    stand_ins: dict[str, Any] = {name: mock.MagicMock() for name in _NEED_A_CARD}
    stand_ins |= {name: mock.Mock(return_value=answer) for name, answer in answers.items()}
    with (
        fake_tensor.FakeTensorMode(allow_non_fake_inputs=True),
        _MadeUpValues(),
        mock.patch.object(fake_tensor.FakeTensorMode, "avoid_device_init", True),
        mock.patch.object(fake_tensor, "init_gpu_context"),
        mock.patch("weakref.getweakrefs", return_value=[]),  # Else `Module.to` refuses fake ones.
        mock.patch.multiple(torch.cuda, **stand_ins),
    ):
        torch.compiler.set_stance("force_eager")
        yield
