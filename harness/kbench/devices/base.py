"""The one interface to a device. Neither the judge nor a worker asks which device it has."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

import torch

from kbench.protocol.channel import Channel
from kbench.protocol.layout import DTYPES, Layout, write
from kbench.protocol.messages import Arm, Go, Launch

MAX_VIEWS = 256


class Region(ABC):
    """A range of addresses, filled from the start with blocks that arrive as descriptors."""

    device: ClassVar[str]

    def __init__(self, size: int) -> None:
        self.size = size
        self.mapped = 0
        self._views: dict[Layout, torch.Tensor] = {}

    @classmethod
    @abstractmethod
    def create(cls, size: int) -> tuple[Self, int]:
        """New memory of at least `size` bytes, and the descriptor that shares it."""

    @abstractmethod
    def map(self, descriptor: int, size: int) -> None:
        """Append a block. The caller still owns the descriptor."""

    @abstractmethod
    def close(self) -> None:
        """No view of the region may be used afterwards."""

    @abstractmethod
    def bytes(self, offset: int, size: int) -> torch.Tensor:
        """A `uint8` tensor over a part of the region, with a storage of its own."""

    def view(self, layout: Layout) -> torch.Tensor:
        if layout.span == 0:
            return layout.empty(self.device)
        if layout.offset + layout.span > self.mapped:
            raise ValueError("a tensor that lies outside the shared memory")
        if layout not in self._views:  # The same few recur, and are costly to make.
            if len(self._views) > MAX_VIEWS:
                self._views.clear()
            flat = self.bytes(layout.offset, layout.span).view(DTYPES[layout.dtype])
            self._views[layout] = flat.as_strided(layout.shape, layout.strides)
        return self._views[layout].detach()

    def put(self, layout: Layout, tensor: torch.Tensor) -> None:
        write(self.view(layout), tensor)


@dataclass(frozen=True)
class Reading:
    """One round by the judge's clock, in microseconds."""

    call_us: float  # The part that includes the call.
    judge_overhead_us: float = 0.0  # The judge's own work before and after.
    early_overhead_us: float | None = None  # The same up to the early copies, if those were right.


@dataclass(frozen=True)
class Slack:
    """The stopwatch may read so many microseconds, and this share, below the judge's clock."""

    us: float
    share: float


@dataclass(frozen=True)
class Patience:
    """Seconds for timing one shape, and while it is open which side is the faster."""

    usual_s: float
    close_s: float


class Clock(ABC):
    """The judge's clock. It runs from the release of an input until the judge holds the output."""

    own_rounds: ClassVar[bool]  # Else every round gives both this clock and the stopwatch.
    spin_s: ClassVar[float]  # For how long the judge polls for a reply before it sleeps.
    slack: ClassVar[Slack]
    offset_us: ClassVar[float]  # How far a time may be off in one process, in all samples alike.
    events_us = 0.0  # What a stopwatch reads around nothing.
    lead: tuple[int, int] | None = None  # For `Arm`, so that both clocks hide the same launches.
    drift: ClassVar[float]  # How much slower the reference may get through the machine's load.
    patience: ClassVar[Patience]

    @abstractmethod
    def start(self, copies: Sequence[int]) -> None:
        """Copies of so many bytes each follow, in a round that this clock times alone."""

    @abstractmethod
    def stop(self) -> Reading | None: ...

    def release(self, arena: Region, flag: int | None, passes: int) -> None:  # noqa: B027
        """The inputs have been put into the arena. The worker is told next."""

    def resume(self, arena: Region, flag: int | None) -> None:  # noqa: B027
        """The same for the gradients that the backward pass needs."""

    def mark(self) -> None:  # noqa: B027
        """The early copies of the outputs have been queued."""

    def abandon(self) -> None:  # noqa: B027
        """The round failed."""

    def flag_is_raised(self) -> bool:
        return True

    def device_is_idle(self) -> bool:
        """Whether no other process has work on the device."""
        return True

    def roofline_us(self, moved_bytes: int, flops: float | None = None) -> float | None:
        """The least time in which the device can move these bytes and do these operations."""
        return None


class Runner(ABC):
    """A worker's end of a device: it runs a pass, and shows the judge where the outputs lie."""

    spin_s: ClassVar[float]  # For how long an armed worker polls for its signal.

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self.host_us: float | None = None  # Of the last pass under the stopwatch, as in `Returned`.

    @abstractmethod
    def arm(self, arena: Region, command: Arm) -> None: ...

    @abstractmethod
    def run(self, work: Callable[[], object], command: Go) -> Callable[[], float | None]:
        """Start a pass. The function that is returned waits for it, and reads the stopwatch."""

    @abstractmethod
    def share(self, tensors: Sequence[torch.Tensor]) -> tuple[list[tuple[int, Layout]], bool]:
        """The window and place of each, valid until the next command; and if any was copied."""

    @abstractmethod
    def trace(
        self, passes: Sequence[Callable[[], object]], repeatable: bool, extensions: Sequence[Any]
    ) -> list[Launch] | None:
        """`extensions` are the solution's modules, and the paths of its libraries for ctypes."""

    @abstractmethod
    def release(self) -> None: ...

    def load(self, binary: bytes) -> None:  # noqa: B027
        """Take the kernels with which a solution's untimed calls meet poison."""

    def drop_shared(self) -> None:  # noqa: B027
        """The judge has its copies of what was shared, so that memory may be used again."""

    def tick(self) -> None:  # noqa: B027
        """The least work that a model could do."""

    def memory(self) -> tuple[int, int] | tuple[None, None]:
        """The peak of the bytes allocated since the last look, and their growth since `arm`."""
        return None, None


class Device(ABC):
    name: ClassVar[Literal["cpu", "cuda"]]  # As torch knows it.
    region: ClassVar[type[Region]]
    clock: ClassVar[type[Clock]]
    runner: ClassVar[type[Runner]]
    is_accelerator: ClassVar[bool]  # It has device files, and memory apart from the host's.
    has_tf32: ClassVar[bool]
    arena_places: ClassVar[int]
    worker_bytes: ClassVar[int]  # What a worker takes of the memory before it loads anything.
    max_problems: ClassVar[int]  # In use at once, if memory allows. Each takes two workers.

    def __init__(self, card: str) -> None:
        """Makes it the only device of this process, but does not open it."""
        self.card = card

    @abstractmethod
    def memory(self) -> tuple[int, int]:
        """Free bytes, and all. The judge's first call opens the device, or says why it is unfit."""

    def synchronize(self) -> None:  # noqa: B027
        """Wait for all work that this process has queued."""

    def empty_cache(self) -> None:  # noqa: B027
        """Hand back the memory that this process has freed."""

    def cached_bytes(self) -> int:
        """How much that is."""
        return 0

    def isolate_allocations(self) -> None:  # noqa: B027
        """From now on each tensor is an allocation of its own, whose bounds a tool can know."""

    def profiled(self) -> AbstractContextManager[object]:
        """Around the launches that a profiler which wraps this process is to look at."""
        return nullcontext()

    def cores(self) -> set[int] | None:
        """The processor cores to which the judge and its workers must keep."""
        return None

    def properties(self) -> dict[str, Any]:
        """Those of a card, as torch names them."""
        return {}

    def binary(self) -> bytes:
        """kbench's own kernels. The judge compiles them once, for every `Runner.load`."""
        return b""

    def snapshot(self, view: torch.Tensor) -> torch.Tensor:
        return view.clone()

    def errors(
        self, actual: torch.Tensor, expected: torch.Tensor, scales: torch.Tensor, limit: float
    ) -> tuple[float, float, int] | None:
        """In one pass: the sum of squared errors, the largest |error| / (|expected| + scale), and
        how many of those exceed `limit`. Each of `scales` serves an equal run of elements.

        None if the device has no such pass for these tensors, or if a value is not finite.
        """
        return None

    def is_usable(self) -> bool:
        """False once a kernel has ruined this process's context."""
        try:
            self.synchronize()
        except RuntimeError:
            return False
        return True
