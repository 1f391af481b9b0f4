"""What a runner needs of its device, and how it tells the judge where the outputs lie."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch

from kbench.device import Layout, Region
from kbench.model.outputs import as_tensor, flatten
from kbench.wire import Channel, Message


class Backend(ABC):
    device: str
    spin = 0.0  # Seconds for which an armed runner polls for its signal.

    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    @abstractmethod
    def arm(self, arena: Region, *, poison: bool, forget: bool, place: int) -> None:
        """`forget` says that the judge has unmapped every window. `place` numbers the inputs'."""

    @abstractmethod
    def call(self, forward: Callable[[], object], flag: int | None) -> tuple[object, Message]:
        """What must stay alive until the judge has read the outputs, and the reply."""

    @abstractmethod
    def trace(
        self, forward: Callable[[], object], repeatable: bool
    ) -> list[dict[str, Any]] | None: ...

    @abstractmethod
    def release(self) -> None: ...

    @abstractmethod
    def tick(self) -> None:
        """The least work that a model could do."""

    @abstractmethod
    def peak_bytes(self) -> int | None: ...

    def _leaves(self, result: object) -> tuple[list[Message], list[torch.Tensor]]:
        """A description of each leaf, and those leaves that are tensors with memory here."""
        described: list[Message] = []
        tensors = []
        for name, leaf in flatten(result):
            leaf = as_tensor(leaf, self.device)
            described.append({"name": name, "type": type(leaf).__name__})
            if not isinstance(leaf, torch.Tensor):
                described[-1]["other"] = "None" if leaf is None else f"a {type(leaf).__name__}"
            elif leaf.device.type != self.device:
                described[-1]["other"] = f"a tensor on {leaf.device.type}"
            elif leaf.layout != torch.strided or (leaf.numel() and not leaf.data_ptr()):
                described[-1]["other"] = "a tensor without dense memory of its own"
            else:
                tensors.append(leaf.resolve_conj().resolve_neg())
        return described, tensors

    @staticmethod
    def _reply(described: list[Message], places: list[tuple[int, Layout]]) -> Message:
        with_memory = [leaf for leaf in described if "other" not in leaf]
        for leaf, (window, layout) in zip(with_memory, places, strict=True):
            leaf |= {"window": window, "layout": layout.to_json()}
        return {"outputs": described}
