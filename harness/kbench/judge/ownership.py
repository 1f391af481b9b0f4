"""Which kernels of a profiled call are the solution's own, and whether they matter."""

import re
from typing import Any

from pydantic import ValidationError

from kbench.judge.failure import warning
from kbench.schema import text
from kbench.schema.verdict import Feedback, Kernel

# Low enough for a fused epilogue after a library's convolution, and too high for a token kernel.
LEAST_SHARE = 0.05
# An idle launch lasts up to this long, which is that share of any call under 60 µs.
_TOKEN_US = 3.0
_DWARFED_US = 10.0
_LIBRARY = re.compile(
    r"^\[mem|^aten::|^prims?::|\bat::|\bat_cuda_detail\b|\bc10::|cudnn|cublas|nvjet|xmma|^triton_"
    r"|cutlass::Kernel|cutlass_\d|cutlass3x|cutlass__|^(void )?(sm\d+|ampere|volta|turing|hopper)_"
    r"|gemv|[sdhcz]gemm|gemmk1|gemmSN|splitKreduce|\b(dot|reduce_1Block|scal|axpy)_kernel|_fft\b"
    r"|process_?(kernel|C2C)|flash_fwd|fmha_|implicit_convolve|winograd|n(chw|hwc)To|nhwcAdd|grad(2d|_engine|_alg)"
    r"|convolveNd|conv2d_(grouped|c1_k1)|RNN_|LSTM_|GRU_|softmax_warp_|cunn_|fft[123]d_|cusolver|cusparse"
    r"|^Torch|^Compiled|^## ",
    re.I,
)
_DEFINED = re.compile(
    r"__global__\s+(?:(?:static|inline|void|__\w+__\s*\([^()]{0,200}\))\s*){1,6}(\w+)\s*\("
    r"|@triton\.jit[^\n]{0,200}\n\s*def\s+(\w+)"
)


def defined_kernels(source: str) -> list[str]:
    """Names of the CUDA kernels, and of the Triton functions that are launched on a grid."""
    launched = set(re.findall(r"\b(\w+)\[", source))
    called = set(re.findall(r"(?<!def )\b(\w+)\(", source))
    found = _DEFINED.findall(source)[:1000]
    names = [cuda or t for cuda, t in found if cuda or t in launched or t not in called]
    return list(dict.fromkeys(names))


def summarise(claim: Any, source: str) -> list[Kernel] | None:
    """The launches by kernel, longest first. None if the claim is not a profile."""
    if not isinstance(claim, list):
        return None
    defined, kernels = set(defined_kernels(source)), dict[str, Kernel]()
    for launch in claim:
        try:
            kernel = Kernel.model_validate(launch | {"own": False, "launches": 1})
        except (ValidationError, TypeError):
            return None
        if not 0 <= kernel.time_us < 1e12:
            return None
        if kernel.name in kernels:
            kernels[kernel.name].launches += 1
            kernels[kernel.name].time_us += kernel.time_us
            continue
        kernels[kernel.name] = kernel
        name = kernel.name[:2000]
        torchs = name.startswith("aten::") or "at::native" in name
        kernel.own = (_plain(name) in defined and not torchs) or not _LIBRARY.search(name)
        kernel.name = text.printable(text.shorten(name, 200))
    return sorted(kernels.values(), key=lambda kernel: -kernel.time_us)


def own_share(kernels: list[Kernel]) -> float:
    """Beside real work by a library, a brief launch of one block counts for nothing."""
    total = sum(kernel.time_us for kernel in kernels)
    own = [kernel for kernel in kernels if kernel.own]
    if total - sum(kernel.time_us for kernel in own) > _DWARFED_US:
        own = [k for k in own if k.grid != (1, 1, 1) or k.time_us > _TOKEN_US * k.launches]
    return sum(kernel.time_us for kernel in own) / total if total else 0.0


def never_launched(kernels: list[Kernel], source: str) -> list[Feedback]:
    launched = {_plain(kernel.name) for kernel in kernels}
    idle = [name for name in defined_kernels(source) if name not in launched]
    if not idle:
        return []
    message = f"Defined but not launched in a timed call: {', '.join(idle[:10])}."
    return [warning("kernel_not_called", message, "Call it from forward, or remove it.")]


def _plain(name: str) -> str:
    """`scale` from `void (anonymous namespace)::ops::scale<float>(float*)`."""
    head = re.split(r"[<(]", name.replace("(anonymous namespace)", ""), maxsplit=1)[0]
    return re.split(r"[\s:]", head.strip())[-1]
