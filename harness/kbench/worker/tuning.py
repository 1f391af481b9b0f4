"""Triton's autotuner compiles side by side, measures briefly on a quiet card, and keeps its choice.

Other tuners run as they are, on the budget for tuning.
"""

import contextlib
import contextvars
import functools
import gc
import hashlib
import math
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from kbench import quotas
from kbench.devices.base import Device
from kbench.protocol import messages as m
from kbench.protocol.channel import Channel, Message
from kbench.worker import oversized
from kbench.worker.jit_cache import Archive

Launch = Callable[[], object]

_HEAT_MS, _FINAL_MS = 1.5, 5.0  # Triton gives each configuration 125.
_FINALISTS, _CLOSE = 4, 1.15
# Clearing the cache once takes the card less long than a launch takes the host, whose pace would
# then decide between short kernels.
_CLEARINGS = 3
_CHOICE = "choice"
_LONG_TUNERS = {
    "helion.runtime.kernel": ("BoundKernel", "autotune"),
    "tilelang.autotuner.tuner": ("AutoTuner", "run"),
}


def fastest(launches: dict[int, Launch], measure: Callable[[Launch, float], float]) -> int:
    """A short heat for all, and a longer final for the few that are close."""
    times = {number: measure(launch, _HEAT_MS) for number, launch in launches.items()}
    order = sorted(times, key=times.__getitem__)
    close = [number for number in order if times[number] <= _CLOSE * times[order[0]]]
    if len(close) == 1:
        return close[0]
    return min(close[:_FINALISTS], key=lambda number: measure(launches[number], _FINAL_MS))


def triton_variants() -> int:
    """Roughly how many kernels a call may compile: Triton's functions and their configurations."""
    if "triton" not in sys.modules:
        return 0
    from triton import Config, JITFunction

    return sum(type(thing) in (JITFunction, Config) for thing in gc.get_objects())


class Tuner:
    def __init__(self, channel: Channel, device: Device, archive: Archive) -> None:
        self._channel, self._device, self._archive = channel, device, archive
        self.may_ask = False  # The judge listens, and has not posted its next command yet.
        self.skims = False  # Each configuration is launched once, and the first one wins.
        self._owner = os.getpid(), threading.get_ident()
        self._hooked: set[str] = set()

    def hook(self) -> None:
        """Into the tuners that have been imported by now."""
        for name in ({"triton", *_LONG_TUNERS} - self._hooked) & sys.modules.keys():
            self._hooked.add(name)
            if name == "triton":
                self._hook_cache()
                self._hook_autotuner()
                continue
            kind, method = _LONG_TUNERS[name]
            with contextlib.suppress(AttributeError):  # Another release runs on the usual budget.
                owner = getattr(sys.modules[name], kind)
                aside = self._aside_with(m.Tuning(what=f"with {name.partition('.')[0]}"))
                setattr(owner, method, aside(getattr(owner, method)))

    def _hook_cache(self) -> None:
        from triton.runtime.cache import FileCacheManager

        create = FileCacheManager.__init__

        def unpacking(manager: Any, *args: Any, **kwargs: Any) -> None:
            create(manager, *args, **kwargs)
            self._archive.unpack(Path(manager.cache_dir))

        FileCacheManager.__init__ = unpacking

    def _hook_autotuner(self) -> None:
        import triton.testing
        from triton.runtime import Autotuner

        prune, bench, do_bench = Autotuner.prune_configs, Autotuner._bench, triton.testing.do_bench
        self._do_bench = do_bench

        def pruning(tuner: Any, *args: Any, **kwargs: Any) -> Any:
            tuner.kbench_field, tuner.kbench_winner = prune(tuner, *args, **kwargs), None
            return tuner.kbench_field

        def benching(tuner: Any, *args: Any, config: Any, **meta: Any) -> Any:
            """Triton asks for one time after another. The first question runs the whole race."""

            def launched(config: Any, **more: Any) -> Launch | None:
                tuner.do_bench = _launch_once
                try:  # For a configuration that the card refuses, Triton answers with a list.
                    launch = bench(tuner, *args, config=config, **meta | more)
                finally:
                    del tuner.do_bench
                return launch if callable(launch) else None

            field = list(getattr(tuner, "kbench_field", ()))
            if config not in field:
                return bench(tuner, *args, config=config, **meta)
            if tuner.kbench_winner is None:
                with oversized.refused_early():
                    tuner.kbench_winner = field[self._race(tuner, field, launched, meta)]
            return [0.0 if config == tuner.kbench_winner else math.inf] * 3

        @functools.wraps(do_bench)
        def measuring(fn: Launch, *args: Any, **kwargs: Any) -> Any:
            fn()  # It may compile.
            with self._quiet_card():
                return do_bench(fn, *args, **kwargs)

        Autotuner.prune_configs, Autotuner._bench = pruning, benching
        triton.testing.do_bench = measuring

    def _race(
        self,
        tuner: Any,
        field: Sequence[Any],
        launched: Callable[..., Launch | None],
        meta: dict[str, Any],
    ) -> int:
        """The place of the winner in `field`."""
        from triton.runtime.cache import get_cache_manager

        if self.skims:
            return min((n for n, config in enumerate(field) if launched(config)), default=0)
        kept = get_cache_manager(_key(tuner, field, meta))
        if path := kept.get_file(_CHOICE):
            winner = int(Path(path).read_text())
            launched(field[winner])  # A kernel that adds to its output fails with or without it.
            return winner
        what = f"{tuner.base_fn.__name__}, {len(field)} configurations"
        with self._aside_with(m.Tuning(what=what[-200:])):
            contextvars.Context().run(_compile_side_by_side, field, launched)
        launches = {n: launch for n, config in enumerate(field) if (launch := launched(config))}
        if len(launches) < 2:
            return min(launches, default=0)
        with self._quiet_card() as quiet:
            if own := tuner._do_bench:
                winner = min(launches, key=lambda n: own(launches[n], quantiles=(0.5, 0.2, 0.8)))
            else:
                winner = fastest(launches, self._measure)
        if quiet:
            kept.put(str(winner), _CHOICE)
        return winner

    def _measure(self, launch: Launch, ms: float) -> float:
        from triton.runtime import driver

        def clear_for_longer(cache: object) -> None:
            for _ in range(_CLEARINGS):
                clear(cache)

        clear = driver.active.clear_cache
        with mock.patch.object(driver.active, "clear_cache", clear_for_longer):
            return self._do_bench(launch, warmup=0, rep=ms, return_mode="median")

    @contextlib.contextmanager
    def _quiet_card(self) -> Iterator[bool]:
        self._device.synchronize()  # A kernel that never ends must not hold up the others.
        with self._aside_with(m.WantCard()) as asked:
            yield asked and self._channel.expect(m.Granted).quiet

    @contextlib.contextmanager
    def _aside_with(self, message: Message) -> Iterator[bool]:
        """Gives whether the judge was told. Asides do not nest."""
        if not self.may_ask or self._owner != (os.getpid(), threading.get_ident()):
            yield False
            return
        self.may_ask = False
        self._channel.post(message)
        try:
            yield True
        finally:
            self._channel.post(m.Resumed())
            self.may_ask = True


def _launch_once(launch: Launch, quantiles: object) -> Launch:
    launch()
    return launch


def _compile_side_by_side(field: Sequence[Any], launched: Callable[..., object]) -> None:
    """An error comes again when its configuration is launched."""
    from triton import AsyncCompileMode

    with (
        ThreadPoolExecutor(min(quotas.core_count(), m.MAX_COMPILERS)) as pool,
        AsyncCompileMode(pool, ignore_errors=True),
    ):
        for config in field:
            launched(config, warmup=True)


def _key(tuner: Any, field: Sequence[Any], meta: dict[str, Any]) -> str:
    """The archive belongs to one source, so a name tells the kernel."""

    def form(value: object) -> object:
        if isinstance(value, torch.Tensor):
            return value.dtype, value.shape, value.stride()
        return value if isinstance(value, int | str) else getattr(value, "shape", None)

    arguments = {name: form(value) for name, value in (tuner.nargs | meta).items()}
    kernel = tuner.base_fn.__module__, tuner.base_fn.__qualname__
    return hashlib.sha256(repr((kernel, arguments, [*map(str, field)])).encode()).hexdigest()
