"""Which headers belong to which half of a CUDA file, and which the device half must be given.

In a stock build torch's headers bring in much that kernels use without asking. Only headers that
they really bring are added here, so that code which the stock build refuses is still refused.
"""

import re
from collections.abc import Iterable

TORCH_HEADER = re.compile(r"(torch|ATen|c10|pybind11|THC)/.*|Python\.h")
# Small headers of torch that serve kernels.
TORCH_DEVICE_HEADER = re.compile(
    r"ATen/(cuda|native/cuda)/.*\.cuh|ATen/(AccumulateType|OpMathType|NumericUtils)\.h"
    r"|c10/(util/(Half|BFloat16|Float8).*|cuda/CUDAMathCompat\.h)|THC/.*\.cuh"
)
NVCC_HEADER = re.compile(
    r"(cub|thrust|cuda|cute|cutlass|cooperative_groups|nv)/.*|mma\.h|cooperative_groups\.h"
    r"|cuda_(pipeline|awbarrier).*|curand_kernel\.h|device_(launch_parameters|.*functions)\.h"
    r"|sm_\d+_.*"
)
NVCC_NAMES = frozenset(["nvcuda", "cooperative_groups", "cub", "thrust", "cute", "cutlass"])
HOST_LIBRARY_HEADER = re.compile(r"(cublas|cudnn|cusparse|cusolver|cufft)\w*\.h")
HOST_LIBRARY_NAME = re.compile(r"(?i)(cublas|cudnn|cusparse|cusolver|cufft)\w+")
HOST_STANDARD_HEADERS = frozenset(
    [
        "algorithm",
        "array",
        "chrono",
        "fstream",
        "functional",
        "iomanip",
        "iostream",
        "map",
        "memory",
        "mutex",
        "numeric",
        "optional",
        "random",
        "set",
        "sstream",
        "stdexcept",
        "string",
        "thread",
        "tuple",
        "unordered_map",
        "unordered_set",
        "vector",
    ]
)
_ALWAYS = ("cassert", "cfloat", "climits", "cstdint", "cstdio", "cstring")
# What kernels use of the standard library. Any other name of it marks host code.
_STANDARD = {
    r"min|max|clamp": "algorithm",
    r"array": "array",
    r"swap|pair|make_pair|move|forward|declval|\w+_sequence": "utility",
    r"is_\w+|enable_if\w*|conditional\w*|remove_\w+|decay\w*|\w+_constant|(true|false)_type"
    r"|make_(un)?signed\w*|common_type\w*|void_t": "type_traits",
    r"numeric_limits": "limits",
    r"u?int\w+_t|size_t|ptrdiff_t|nullptr_t|mem(cpy|set)": "cstddef",
    r"(f?abs|fm(in|ax|a|od)|exp(2|m1)?|log(2|10|1p)?|pow|sqrt|cbrt|erfc?|a?(sin|cos|tan)h?|atan2"
    r"|floor|ceil|l*round|trunc|l*rint|nearbyint|copysign|hypot|[lt]gamma|ldexp|frexp)f?"
    r"|is(nan|inf|finite)|signbit": "cmath",
}
_TORCH = {"Half": "c10/util/Half.h", "BFloat16": "c10/util/BFloat16.h"}
_BY_NAME = {
    r"(__)?(nv_)?half\w*|__\w*2half\w*": "cuda_fp16.h",
    r"(__)?(nv_)?bfloat16\w*|__\w*2bfloat16\w*": "cuda_bf16.h",
    r"__nv_(fp[468]|cvt_)\w*": "cuda_fp8.h",
    r"CU(DA_VERSION|_\w+|[a-z]\w+)|cuuint\d+_t": "cuda.h",
    r"C10_\w+|CUDA_KERNEL_ASSERT\w*": "c10/macros/Macros.h",
}
_TORCH_MACRO = re.compile(r"(AT|TORCH|PYBIND11)_\w+|C10_CUDA_\w+|Py[A-Z_]\w+")

Member = tuple[str, str]


def is_host_only(words: set[str], members: set[Member]) -> bool:
    """Whether code needs torch, a host library or more of the standard library than kernels do."""
    if any(_TORCH_MACRO.fullmatch(word) or HOST_LIBRARY_NAME.fullmatch(word) for word in words):
        return True
    return any(_header_of(member) is None for member in members)


def wanted(words: set[str], members: set[Member]) -> list[str]:
    headers = [*_ALWAYS, *filter(None, map(_header_of, sorted(members)))]
    headers += [
        h for pattern, h in _BY_NAME.items() if any(re.fullmatch(pattern, w) for w in words)
    ]
    return list(dict.fromkeys(headers))


def members_in(words: Iterable[str]) -> set[Member]:
    """Each `std::x`, `torch::x` and so on. `using namespace torch` counts as a member too."""
    texts = ["", "", *words, "", ""]
    return {
        (owner, member if after == "::" else "")
        for outer, before, owner, after, member in zip(*(texts[i:] for i in range(5)), strict=False)
        if owner in ("std", "torch", "at", "c10", "py", "pybind11")
        and (after == "::" or (before == "namespace" and owner != "std"))
        and (outer, before) != ("cuda", "::")
    }


def _header_of(member: Member) -> str | None:
    owner, name = member
    if owner != "std":
        return _TORCH.get(name)
    return next((h for pattern, h in _STANDARD.items() if re.fullmatch(pattern, name)), None)
