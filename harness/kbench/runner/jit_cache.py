"""Carry what Triton compiled for a solution over to the next run of the very same source.

The judge keeps the archive but never opens it, and hands it to no other solution.
"""

import contextlib
import tarfile
from pathlib import Path

FOLDER = ".triton"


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
