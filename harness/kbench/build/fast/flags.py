"""What a solution's flags mean for the quick routes."""

import re
from collections.abc import Sequence

from kbench.build.fast.cxx.tokens import Unreadable
from kbench.build.flags import NO_HALF_OPERATORS
from kbench.build.job import Job

# Options of nvcc that leave host code alone, with and without a value.
_DEVICE_OPTION = re.compile(
    r"gencode|generate-code|arch|gpu-architecture|code|gpu-code|Xptxas|ptxas-options|maxrregcount"
    r"|ftz|prec-div|prec-sqrt|fmad|t|threads|diag-suppress|Xcudafe|l|L|split-compile|dopt"
)
_DEVICE_SWITCH = re.compile(
    r"use_fast_math|expt-relaxed-constexpr|(expt-)?extended-lambda|lineinfo|generate-line-info"
    r"|w|g|G|restrict|extra-device-vectorization|res-usage|resource-usage|m64|disable-warnings"
    r"|Wno-deprecated-gpu-targets|allow-unsupported-compiler"
)
_SHARED_FLAG = re.compile(r"-[DUI].+|-O[0-3]")
# A macro that torch's or the system's headers may test, so that they must be read again.
_CONFIGURING = re.compile(
    r"-[DU](?!__CUDA_NO_|_USE_MATH_DEFINES)(_|AT_|C10_|TORCH_|CAFFE2_|P[yY]|USE_(CUDA|ROCM))"
    r"|-std=|-Ofast|-ffast-math|-ffinite-math-only|-fno-(exceptions|rtti)|-include|-Werror"
)
_KEEPS_PRECOMPILED = re.compile(r"-[DUI].+|-O[0-3]|-W[^,]+|-w|-fPIC")


def host_half(job: Job) -> list[str]:
    """What nvcc would pass on to the host's compiler."""
    assert job.machine.cuda is not None
    passed = [*NO_HALF_OPERATORS, f"-I{job.machine.cuda}/include/cccl"]
    flags = iter(job.flags.nvcc_extra)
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
        elif _DEVICE_OPTION.fullmatch(option):
            next(flags, "") if not equals else None
        elif not _DEVICE_SWITCH.fullmatch(option) and not re.fullmatch(r"-[lL].+|-t\d+", flag):
            raise Unreadable(f"it passes {flag} to nvcc")
    return passed


def without_defaults(job: Job, extra: Sequence[str]) -> list[str]:
    """Flags without those that change nothing in the code."""
    return [f for f in extra if f != job.machine.standard and not re.fullmatch(r"-g\d?", f)]


def configures_headers(flags: Sequence[str]) -> bool:
    return any(_CONFIGURING.match(flag) for flag in flags)


def precompiled_level(flags: Sequence[str]) -> str | None:
    """The optimisation level, or None if a precompiled header cannot be trusted with these flags.

    GCC accepts a header made with other code generation flags, and may then crash.
    """
    if not all(_KEEPS_PRECOMPILED.fullmatch(flag) for flag in flags):
        return None
    return next((flag for flag in reversed(flags) if flag.startswith("-O")), "-O0")
