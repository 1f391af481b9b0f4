"""Whether a source can do without most of torch's headers, and which few it still needs."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kbench.build.fast.cxx.source import Source
from kbench.build.fast.cxx.tokens import Edit, Token, Unreadable

WITH_BINDING = frozenset({"torch/extension.h", "torch/python.h"})
_WITH_FRONTEND = WITH_BINDING | {"torch/torch.h", "torch/all.h"}
_WITH_TORCH_NAMESPACE = _WITH_FRONTEND | {"torch/types.h", "torch/script.h"}
UMBRELLAS = _WITH_TORCH_NAMESPACE | {"ATen/ATen.h"}
_COVERED = UMBRELLAS | {
    "ATen/Functions.h",
    "ATen/NativeFunctions.h",
    "pybind11/pybind11.h",
    "pybind11/stl.h",
    "torch/serialize/tensor.h",
}
CONTEXT = "ATen/cuda/CUDAContext.h"
# All that most sources want of that header. The rest needs cuBLAS, cuSPARSE and cuSOLVER.
_STREAMS = "c10/cuda/CUDAStream.h"
_BEYOND_STREAMS = re.compile(
    r"(cublas|CUBLAS|cusparse|cusolver|AT_CUDA_|AT_CUDNN|TORCH_CU)\w*|get\w*(Properties|Handle)"
    r"|warp_size|getNumGPUs|is_available|canDeviceAccessPeer|getCUDADeviceAllocator"
)
_BINDING_NAMES = frozenset({"py", "pybind11", "PYBIND11_MODULE"})
# Besides types, constants and operators, what `torch::` may name with the same meaning as before.
_SAME_MEMBERS = frozenset(
    [
        "dtype",
        "device",
        "layout",
        "memory_format",
        "nullopt",
        "optional",
        "indexing",
        "wrap_pybind_function",
        "cuda",
    ]
)
_HEADERS_BY_NAME = {
    r"TORCH_LIBRARY\w*|TORCH_FN|RegisterOperators": "torch/library.h",
    r"indexing|index_put_|TensorIndex": "ATen/TensorIndexing.h",
    r"globalContext|hasCUDA": "ATen/Context.h",
    r"InferenceMode": "c10/core/InferenceMode.h",
    r"get_num_threads|get_thread_num": "ATen/Parallel.h",
}
_FRONTEND_HEADERS_BY_NAME = {r"parallel_for|parallel_reduce": "ATen/Parallel.h"}


@dataclass(frozen=True)
class Lightening:
    edits: list[Edit]
    headers: list[str]


def uses_torch(source: Source) -> bool:
    return any(re.match(r"(torch|ATen|c10|pybind11)/", header) for header in source.headers)


def lighten(source: Source, is_operator: Callable[[str], bool]) -> Lightening:
    """Raises Unreadable wherever the light header could accept more, or mean something else."""
    given = {include.header for include in source.includes if not include.conditional}
    code = source.code()
    names = {token.text for token in code} | source.tested
    if not given & UMBRELLAS or ("torch" in names and not given & _WITH_TORCH_NAMESPACE):
        raise Unreadable("it chooses its own headers of torch")
    if names & _BINDING_NAMES and not given & WITH_BINDING:
        raise Unreadable("it binds without torch/extension.h")
    first = min(i.token.start for i in source.includes if i.header in UMBRELLAS)
    if re.search(r"#\s*(define|undef)", source.text[:first]):
        raise Unreadable("it defines macros before torch's headers")
    members = _members(code, "torch")
    foreign = {m for m in members if not (m in _SAME_MEMBERS or re.match("k?[A-Z]", m))}
    foreign = {member for member in foreign if member == "tensor" or not is_operator(member)}
    if _sets_requires_grad(code):
        foreign.add("requires_grad")
    if foreign:
        raise Unreadable(f"it uses torch::{min(foreign)}")

    patterns = _HEADERS_BY_NAME | (_FRONTEND_HEADERS_BY_NAME if given & _WITH_FRONTEND else {})
    headers = [h for pattern, h in patterns.items() if any(re.fullmatch(pattern, n) for n in names)]
    if "cuda" in members and given & _WITH_FRONTEND:
        headers.append("torch/cuda.h")  # its namespace hides at::cuda
    edits = [include.replaced_by() for include in source.includes if include.header in _COVERED]
    if not any(_BEYOND_STREAMS.fullmatch(name) for name in names):
        edits += [
            i.replaced_by(f"#include <{_STREAMS}>") for i in source.includes if i.header == CONTEXT
        ]
    return Lightening(edits, headers)


def operator_headers(source: Source, is_operator: Callable[[str], bool]) -> list[str]:
    """Unqualified calls count too: an argument's namespace brings at::sum into reach of sum(x)."""
    code = source.code()
    called = {
        token.text
        for before, token, after in zip(code, code[1:], code[2:], strict=False)
        if after.text == "(" and before.text not in (".", "->", "::")
    }
    names = called | _members(code, "torch") | _members(code, "at")
    names = {re.sub(r"(_symint)?(_outf?|_)?$", "", name) for name in names} | names
    return [f"ATen/ops/{name}.h" for name in sorted(names) if is_operator(name)]


def _members(code: Sequence[Token], namespace: str) -> set[str]:
    return {
        member.text
        for owner, colons, member in zip(code, code[1:], code[2:], strict=False)
        if owner.text == namespace and colons.text == "::"
    }


def _sets_requires_grad(code: Sequence[Token]) -> bool:
    return any(
        name.text == "requires_grad" and (argument.text != ")" or before.text not in (".", "->"))
        for before, name, argument in zip(code, code[1:], code[3:], strict=False)
    )
