"""Compiler command lines: torch's own, and what a solution's flags mean for the faster routes."""

import re
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path

from kbench.build.cxx.tokens import Unreadable
from kbench.build.machine import Machine
from kbench.build.spec import BuildSpec

NO_HALF_OPERATORS = [
    "-D__CUDA_NO_HALF_OPERATORS__",
    "-D__CUDA_NO_HALF_CONVERSIONS__",
    "-D__CUDA_NO_BFLOAT16_CONVERSIONS__",
    "-D__CUDA_NO_HALF2_OPERATORS__",
]
# Options of nvcc that leave host code alone, with and without a value.
_DEVICE_OPTIONS = frozenset(
    [
        "gencode",
        "generate-code",
        "arch",
        "gpu-architecture",
        "code",
        "gpu-code",
        "Xptxas",
        "ptxas-options",
        "maxrregcount",
        "ftz",
        "prec-div",
        "prec-sqrt",
        "fmad",
        "t",
        "threads",
        "diag-suppress",
        "Xcudafe",
        "l",
        "L",
        "split-compile",
        "dopt",
    ]
)
_DEVICE_SWITCHES = frozenset(
    [
        "use_fast_math",
        "expt-relaxed-constexpr",
        "expt-extended-lambda",
        "extended-lambda",
        "lineinfo",
        "w",
        "g",
        "G",
        "generate-line-info",
        "restrict",
        "extra-device-vectorization",
        "res-usage",
        "resource-usage",
        "m64",
        "Wno-deprecated-gpu-targets",
        "disable-warnings",
        "allow-unsupported-compiler",
    ]
)
_SHARED_FLAG = re.compile(r"-[DUI].+|-O[0-3]")
# A macro that torch's or the system's headers may test, so that they must be read again.
_CONFIGURING = re.compile(
    r"-[DU](?!__CUDA_NO_|_USE_MATH_DEFINES)(_|AT_|C10_|TORCH_|CAFFE2_|P[yY]|USE_(CUDA|ROCM))"
    r"|-std=|-Ofast|-ffast-math|-ffinite-math-only|-fno-(exceptions|rtti)|-include|-Werror"
)
_KEEPS_PRECOMPILED = re.compile(r"-[DUI].+|-O[0-3]|-W[^,]+|-w|-fPIC")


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
        self._machine, self._arch = machine, arch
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
        assert self._arch is not None
        number = self._arch.replace(".", "")
        # `native` asks the card, and a build has none.
        extra = [
            re.sub(r"\bnative$", f"sm_{number}", f) if "march" not in f and "tune" not in f else f
            for f in self.nvcc_extra
        ]
        if not any("arch" in flag for flag in extra):
            extra.insert(0, f"-gencode=arch=compute_{number},code=sm_{number}")
        if not any(flag.startswith("-std=") for flag in extra):
            extra.append(self._machine.standard)
        fixed = [*NO_HALF_OPERATORS, "--expt-relaxed-constexpr", "--compiler-options", "-fPIC"]
        return [*self._machine.nvcc, *self._common, *fixed, *extra]

    def host_half(self) -> list[str]:
        """What nvcc would pass on to the host's compiler."""
        assert self._machine.cuda is not None
        passed = [*NO_HALF_OPERATORS, f"-I{self._machine.cuda}/include/cccl"]
        flags = iter(self.nvcc_extra)
        for flag in flags:
            option, equals, value = flag.lstrip("-").partition("=")
            if _SHARED_FLAG.fullmatch(flag):
                passed.append(flag)
            elif flag in ("-D", "-U", "-I"):
                passed.append(flag + next(flags, ""))
            elif option in ("Xcompiler", "compiler-options"):
                passed += (value or next(flags, "")).replace(",", " ").split()
            elif option == "std":
                passed.append(f"-std={value or next(flags, '')}")
            elif option in _DEVICE_OPTIONS:
                next(flags, "") if not equals else None
            elif option not in _DEVICE_SWITCHES and not re.fullmatch(r"-[lL].+|-t\d+", flag):
                raise Unreadable(f"it passes {flag} to nvcc")
        return passed

    def without_defaults(self, extra: Sequence[str]) -> list[str]:
        """Flags without those that change nothing in the code."""
        return [f for f in extra if f != self._machine.standard and not re.fullmatch(r"-g\d?", f)]


def system_includes(machine: Machine, cuda: bool) -> list[str]:
    folders = [str(folder) for folder in machine.include_folders(cuda)]
    return [word for folder in folders if folder != "/usr/include" for word in ("-isystem", folder)]


def configures_headers(flags: Sequence[str]) -> bool:
    return any(_CONFIGURING.match(flag) for flag in flags)


def precompiled_level(flags: Sequence[str]) -> str | None:
    """The optimisation level, or None if a precompiled header cannot be trusted with these flags.

    GCC accepts a header made with other code generation flags, and may then crash.
    """
    if not all(_KEEPS_PRECOMPILED.fullmatch(flag) for flag in flags):
        return None
    return next((flag for flag in reversed(flags) if flag.startswith("-O")), "-O0")
