"""Carry what Triton compiled for a solution over to the next run of the very same source.

The judge keeps the archive but never opens it, and hands it to no other solution.
"""

import contextlib
import gc
import re
import tarfile
from pathlib import Path

from kbench.schema.verdict import CompiledKernel

FOLDER = ".triton"
_GENERATED = re.compile(r"triton_((poi|red|per|tem|for|spl|unk)_fused|mm$|bmm$|$)")


def kernel_names() -> list[str]:
    """Of all that Triton has compiled here, but for what `torch.compile` generated."""
    names = {path.stem for path in (Path.home() / FOLDER).glob("*/*.cubin")}
    return sorted(name for name in names if not _GENERATED.match(name))


def loaded_kernels() -> list[CompiledKernel]:
    """Each different variant of them that was loaded onto the card."""
    if not (names := kernel_names()):
        return []
    from triton.compiler import CompiledKernel as Variant

    found = {
        (kernel.name, kernel.n_regs, 4 * kernel.n_spills, kernel.metadata.shared)
        for kernel in gc.get_objects()
        if type(kernel) is Variant and hasattr(kernel, "n_regs") and kernel.name in names
    }
    return [
        CompiledKernel(name=name[:200], registers=registers, local_bytes=local, shared_bytes=shared)
        for name, registers, local, shared in sorted(found)
    ]


def restore(descriptor: int) -> None:
    with (
        open(descriptor, "rb") as file,
        contextlib.suppress(tarfile.TarError),
        tarfile.open(fileobj=file) as archive,
    ):
        archive.extraction_filter = lambda member, _: member  # It can only harm its own author.
        archive.extractall(Path.home())


def save(descriptor: int) -> None:
    with open(descriptor, "wb") as file:
        if (Path.home() / FOLDER).is_dir():
            with tarfile.open(fileobj=file, mode="w") as archive:
                archive.add(Path.home() / FOLDER, FOLDER)
