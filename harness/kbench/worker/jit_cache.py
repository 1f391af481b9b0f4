"""Carry what Triton compiled for a solution over to the next run of the very same source.

The judge keeps the archive but never opens it, and hands it to no other solution.
"""

import contextlib
import re
import tarfile
from pathlib import Path

FOLDER = ".triton"
_GENERATED = re.compile(r"triton_((poi|red|per|tem|for|spl|unk)_fused|mm$|bmm$|$)")


def kernel_names() -> list[str]:
    """Of all that Triton has compiled here, but for what `torch.compile` generated."""
    names = {path.stem for path in (Path.home() / FOLDER).glob("*/*.cubin")}
    return sorted(name for name in names if not _GENERATED.match(name))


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
