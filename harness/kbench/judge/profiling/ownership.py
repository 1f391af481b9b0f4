"""Which kernels of a profiled call are the solution's own, and whether they matter."""

import functools
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

from kbench.protocol.messages import Launch, Profiled
from kbench.schema import text
from kbench.schema.feedback import warning
from kbench.schema.verdict import Feedback, Kernel

MAX_KERNELS = 50
_COUNTED_KERNELS = 1000
# Low enough for a fused epilogue after a library's convolution, and too high for a token kernel.
LEAST_SHARE = 0.05
# An idle launch lasts up to this long, which is that share of any call under 60 µs.
_TOKEN_US = 3.0
_DWARFED_US = 10.0
_SYMBOL = re.compile(r"[\w$]{1,2000}", re.ASCII)  # It will stand on a tool's command line.
_IN_PTX = re.compile(r"\.entry\s+(\w+)\s*\(")
_DEFINED = re.compile(
    r"__global__\s[^;{}]{0,400}?\b(?!__)(\w+)\s*\((?:[^(){};]|\([^(){};]*\)){0,2000}\)\s*\{"
    r"|@triton\.jit[^\n]{0,200}\n\s*def\s+(\w+)"
)


@dataclass(frozen=True)
class Ownership:
    kernels: list[Kernel]
    share: float | None  # The mean of the shapes.
    remarks: list[Feedback]
    unranked_reason: str | None
    symbols: Sequence[str] = ()  # As `own_symbols` gives them.


def assess(
    profiles: Sequence[Profiled],
    source: str,
    libraries: Sequence[bytes],
    matters: Callable[[int], bool],
    *,
    whole: bool = True,
    shapes: Sequence[str] = (),
) -> Ownership:
    """`profiles` has one for each timed shape, and `matters` says whether the own work at one
    reaches a result. `libraries` were built from the solution. It is not `whole` if its backward
    pass was left out, whose kernels then rightly stay idle."""
    if any(profile.launches is None for profile in profiles):
        message = "The profiler is missing, or the profiled call did not end."
        hint = "Check that torch's CUPTI loads, and that forward does the same on every call."
        remark = warning("not_profiled", message, hint)
        return Ownership([], None, [remark], "its kernels could not be profiled")
    by_shape = [summarise(profile, source, libraries) for profile in profiles]
    for shape, own in zip(shapes, by_shape, strict=False):
        for kernel in own:
            kernel.shape = shape
    # Those of the last shape, with any that only an earlier shape launches.
    merged = {(k.name, k.backward): k for kernels in by_shape for k in kernels}
    kernels = sorted(merged.values(), key=lambda kernel: -kernel.time_us)
    shares = list(map(own_share, by_shape))
    counted = [s if s in (0, 1) or matters(n) else 0.0 for n, s in enumerate(shares)]
    share, reason = fmean(counted), None
    if max(counted) < LEAST_SHARE <= max(shares):
        reason = "nothing that its own kernels compute reaches an output"
    elif max(counted) < LEAST_SHARE:
        most = math.floor(1000 * max(shares)) / 1000  # Rounded, it could equal the limit.
        reason = f"its own kernels take {most:.1%} of its time, less than {LEAST_SHARE:.0%}"
    # Beside a kernel that runs, idle ones are for other shapes or cards.
    all_idle = whole and any(k.grid for k in kernels) and not any(k.own for k in kernels)
    remarks = never_launched(kernels, source) if all_idle else []
    return Ownership(kernels[:MAX_KERNELS], share, remarks, reason, own_symbols(profiles))


def own_symbols(profiles: Sequence[Profiled]) -> list[str]:
    """Of the GPU kernels that came from the solution's files, whichever compiler named them."""
    launches = (launch for profile in profiles for launch in profile.launches or ())
    own = (x.symbol for x in launches if x.origin == "solution" and x.grid)
    return list(dict.fromkeys(filter(_SYMBOL.fullmatch, own)))[:MAX_KERNELS]


def defined_kernels(source: str) -> list[str]:
    """Names of the CUDA kernels, and of the Triton functions that are launched on a grid."""
    launched = set(re.findall(r"\b(\w+)\[", source))
    called = set(re.findall(r"(?<!def )\b(\w+)\(", source))
    found = _DEFINED.findall(source)[:1000]
    names = [cuda or t for cuda, t in found if cuda or t in launched or t not in called]
    return list(dict.fromkeys(names))


def summarise(profile: Profiled, source: str, libraries: Sequence[bytes] = ()) -> list[Kernel]:
    """The launches by kernel, longest first."""
    kernels, (defined, spaces) = dict[tuple[str, bool], Kernel](), _names_in(source)

    def is_own(launch: Launch) -> bool:
        """The source itself may have gone to NVRTC, or to a compiler that the solution started."""
        if launch.origin != "unknown":
            return launch.origin == "solution"
        symbol, (*scopes, name) = launch.symbol.encode(errors="replace"), _path(launch.name[:2000])
        is_built = bool(symbol) and any(symbol + b"\0" in library for library in libraries)
        return is_built or (bool(name) and name in defined and spaces.issuperset(scopes))

    for launch in profile.launches or ():
        if kernel := kernels.get((launch.name, launch.backward)):
            kernel.launches += 1
            kernel.time_us += launch.time_us
        elif len(kernels) < _COUNTED_KERNELS:
            name = text.printable(text.shorten(launch.name, 200))
            fields = launch.model_dump() | {"name": name, "own": is_own(launch), "launches": 1}
            kernels[launch.name, launch.backward] = Kernel.model_validate(fields)
    return sorted(kernels.values(), key=lambda kernel: -kernel.time_us)


def own_share(kernels: list[Kernel]) -> float:
    """Beside real work by a library, a brief launch of one block counts for nothing."""
    total = sum(kernel.time_us for kernel in kernels)
    own = [kernel for kernel in kernels if kernel.own]
    if total - sum(kernel.time_us for kernel in own) > _DWARFED_US:
        own = [k for k in own if k.grid != (1, 1, 1) or k.time_us > _TOKEN_US * k.launches]
    return sum(kernel.time_us for kernel in own) / total if total else 0.0


def never_launched(kernels: list[Kernel], source: str) -> list[Feedback]:
    launched = {_path(kernel.name)[-1] for kernel in kernels}
    idle = [name for name in defined_kernels(source) if name not in launched]
    if not idle:
        return []
    message = f"Defined but not launched in a timed call: {', '.join(idle[:10])}."
    return [warning("kernel_not_called", message, "Call it from forward.")]


@functools.lru_cache(maxsize=1)  # Every shape asks, while others wait for the card.
def _names_in(source: str) -> tuple[set[str], set[str]]:
    """Of its CUDA and PTX kernels, and of its namespaces."""
    kernels = {*_IN_PTX.findall(source), *(name for name, _ in _DEFINED.findall(source))}
    return kernels, set(re.findall(r"\bnamespace\s+(\w+)\s*\{", source))


def _path(name: str) -> list[str]:
    """`ops` and `scale` from `void (anonymous namespace)::ops::scale<float>(float*)`."""
    head = re.split(r"[<(]", name.replace("(anonymous namespace)::", ""), maxsplit=1)[0]
    return head.strip().rpartition(" ")[2].split("::")
