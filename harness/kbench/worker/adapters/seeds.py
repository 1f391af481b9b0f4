"""Keep a problem's own seeds from making its inputs predictable."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy
import torch

_SEEDERS = (
    (torch, "manual_seed"),
    (torch.random, "manual_seed"),
    (torch.cuda, "manual_seed"),
    (torch.cuda, "manual_seed_all"),
    (random, "seed"),
    (numpy.random, "seed"),
)


@contextlib.contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextlib.contextmanager
def ignored() -> Iterator[None]:
    """The global generators keep their secret seeds, and NumPy's new ones get such seeds."""
    new_generator = numpy.random.default_rng

    def secret(*_: Any, **__: Any) -> numpy.random.Generator:
        return new_generator(random.getrandbits(128))

    with contextlib.ExitStack() as patches:
        for owner, name in _SEEDERS:
            patches.enter_context(replaced(owner, name, lambda *_, **__: torch.default_generator))
        patches.enter_context(replaced(numpy.random, "default_rng", secret))
        yield
