"""Compiler command lines, as torch makes them."""

import re
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path

from kbench.build import architectures
from kbench.build.machine import Machine
from kbench.build.spec import BuildSpec

NO_HALF_OPERATORS = [
    "-D__CUDA_NO_HALF_OPERATORS__",
    "-D__CUDA_NO_HALF_CONVERSIONS__",
    "-D__CUDA_NO_BFLOAT16_CONVERSIONS__",
    "-D__CUDA_NO_HALF2_OPERATORS__",
]


def split_words(flags: Iterable[str]) -> list[str]:
    """torch passes flags through a shell, so one entry may hold several, and quotes."""
    text = " ".join(flags)
    try:
        return shlex.split(text)
    except ValueError:
        return text.split()


class Flags:
    """`sources` is the folder that holds the spec's files."""

    def __init__(self, machine: Machine, spec: BuildSpec, arch: str | None, sources: Path) -> None:
        self._machine, self.arch = machine, arch
        self._gencode = architectures.gencode(spec.architectures)
        self.cxx_extra = split_words(spec.cflags)
        self.nvcc_extra = split_words(spec.cuda_cflags)
        self._common = [f"-DTORCH_EXTENSION_NAME={spec.name}", "-DTORCH_API_INCLUDE_EXTENSION_H"]
        self._common += [f"-I{sources / path}" for path in spec.include_paths]
        self._common += system_includes(machine, spec.with_cuda)

    def cxx(self, extra: Sequence[str], before: Sequence[str] = ()) -> list[str]:
        """`before` holds include folders that are searched before torch's."""
        assert self._machine.cxx is not None
        return [self._machine.cxx, *before, *self._common, "-fPIC", self._machine.standard, *extra]

    def nvcc(self) -> list[str]:
        assert self.arch is not None
        number = self.arch.replace(".", "")
        # `native` asks the card, and a build has none.
        extra = [
            re.sub(r"\bnative$", f"sm_{number}", f) if "march" not in f and "tune" not in f else f
            for f in self.nvcc_extra
        ]
        if not any("arch" in flag for flag in extra):
            extra = self._gencode + extra
        if not any(flag.startswith("-std=") for flag in extra):
            extra.append(self._machine.standard)
        fixed = [*NO_HALF_OPERATORS, "--expt-relaxed-constexpr", "--compiler-options", "-fPIC"]
        return [*self._machine.nvcc, *self._common, *fixed, "-Xptxas=-v", *extra]


def system_includes(machine: Machine, cuda: bool) -> list[str]:
    folders = [str(folder) for folder in machine.include_folders(cuda)]
    return [word for folder in folders if folder != "/usr/include" for word in ("-isystem", folder)]
