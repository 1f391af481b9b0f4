"""End the compile of a Triton kernel as soon as it is clear that the card will refuse it.

Triton finds out at the launch that a kernel needs too much shared memory. Before that it may have
compiled for minutes, since the time grows steeply with the tiles.
"""

import contextlib
import math
import re
from collections.abc import Iterator
from typing import Any
from unittest import mock

_BUFFER = re.compile(r"= ttg\.local_alloc .*-> !ttg\.memdesc<((?:\d+x)+)b?[fi](\d+)")


def largest_buffer(ttgir: str) -> int:
    """In bytes. Buffers may take turns in one place, so their sum would be no lower bound."""
    found = _BUFFER.findall(ttgir)
    bits = (math.prod(map(int, shape.split("x")[:-1])) * int(width) for shape, width in found)
    return max(bits, default=0) // 8


@contextlib.contextmanager
def refused_early() -> Iterator[None]:
    """With the launch's own error. Only for callers that would drop the kernel then, too."""
    from triton import OutOfResources
    from triton.backends.nvidia.compiler import CUDABackend
    from triton.compiler.compiler import max_shared_mem
    from triton.runtime import driver

    def checked(backend: Any, module: Any, metadata: Any, options: Any, *more: Any) -> Any:
        if (need := largest_buffer(str(module)) // options.num_ctas) > room:
            raise OutOfResources(need, room, "shared memory")
        return lower(backend, module, metadata, options, *more)

    lower, room = CUDABackend.make_llir, max_shared_mem(driver.active.get_current_device())
    with mock.patch.object(CUDABackend, "make_llir", checked):
        yield
