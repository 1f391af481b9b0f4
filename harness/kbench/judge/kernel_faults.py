"""The ways in which a running kernel can fault, as CUDA's runtime, its driver and memcheck say."""

import re
from dataclasses import dataclass

from kbench.schema.verdict import Tool


@dataclass(frozen=True)
class KernelFault:
    words: str  # A pattern.
    hint: str
    tools: tuple[Tool, ...] = ("memcheck",)  # Those that find its line.


_FAULTS = (
    KernelFault(
        "illegal.(memory access|address)|on global/shared address space|invalid.address.space",
        "A kernel reads or writes out of bounds. Check its indices and bounds checks.",
    ),
    KernelFault(
        "misaligned.(shared or local )?address|is misaligned",
        "A vector access needs an address that is a multiple of its size.",
    ),
    KernelFault(
        "illegal.instruction",
        "Check that each warp's mask names the threads that take part, and the arguments of "
        "barriers and of inline PTX.",
        ("memcheck", "synccheck"),
    ),
    KernelFault(
        "hardware.stack.error|stack overflow|invalid.(program counter|pc\\b)",
        "Check a kernel's recursion, its function pointers and the indices of its local arrays.",
    ),
    KernelFault(
        "unspecified launch failure|CUDA_ERROR_LAUNCH_FAILED",
        "A kernel reached a trap, or memory that is not its own. Check its indices.",
    ),
)


def named_in(message: str) -> KernelFault | None:
    return next((fault for fault in _FAULTS if re.search(fault.words, message, re.I)), None)
