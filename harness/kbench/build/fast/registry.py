"""Join the halves of a split file: find the host's kernels, and embed and describe the device code.

The tables are appended to the host half's assembly, where even private symbols can be named.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from kbench.build.fast.cxx.launches import MARKER
from kbench.build.fast.cxx.split import Variable
from kbench.build.fast.cxx.tokens import Unreadable

_MARKER_SYMBOL = re.compile(
    rf"^\s*\.(?:comm|size)\s+(_ZZ(\w+)E{len(MARKER)}{MARKER}),", re.MULTILINE
)
_FATBIN_MAGIC = 0x466243B1  # fatbinary_section.h


@dataclass(frozen=True)
class Kernel:
    symbol: str
    marker: str


def kernels_in(assembly: str) -> list[Kernel]:
    functions = set(re.findall(r"^\s*\.type\s+(\w+), [@%]function", assembly, re.MULTILINE))
    kernels = []
    for marker, encoding in dict(_MARKER_SYMBOL.findall(assembly)).items():
        # An `extern "C"` kernel has a plain name.
        symbols = [s for s in (f"_Z{encoding}", encoding.lstrip("0123456789")) if s in functions]
        if not symbols:
            raise Unreadable("a kernel's stub has no symbol")
        kernels.append(Kernel(symbols[0], marker))
    return kernels


def instances(demangled: Sequence[str], overloaded: Collection[str]) -> list[str]:
    """Expressions for those of the kernels that are instances of templates."""
    expressions = []
    for line in demangled:
        if not line.startswith("void "):  # only a template's symbol holds its return type
            continue
        depth, index = 0, len(line)
        while index > 0 and (index == len(line) or depth):
            index -= 1
            depth += (line[index] == ")") - (line[index] == "(")
        name, parameters = line[len("void ") : index], line[index:]
        if name.partition("<")[0].rpartition("::")[2] in overloaded:
            name = f"static_cast<void (*){parameters}>({name})"
        expressions.append(name)
    return expressions


def tables(
    assembly: str, fatbin: str, image: bytes, kernels: list[Kernel], variables: list[Variable]
) -> str:
    """Assembly for the whole file. `assembly` and `fatbin` are paths; `image` is the latter's data.

    The layouts are those of native/kbench/cuda_host.h.
    """
    lines = [f'.include "{assembly}"', '.section .nv_fatbin,"a"', ".balign 8"]
    lines += ["kbench_code:", f'.incbin "{fatbin}"', '.section .nvFatBinSegment,"aw"', ".balign 8"]
    lines += ["kbench_fatbin:", f".long {_FATBIN_MAGIC}, 1", ".quad kbench_code, 0"]
    lines += ['.section .data.rel.ro,"aw"', ".balign 8", "kbench_image:"]
    lines += [".quad kbench_fatbin, kbench_kernels, kbench_variables", "kbench_kernels:"]
    names: list[str] = []
    for kernel in kernels:
        symbol = kernel.symbol.encode()
        if b".text.%s\0" % symbol not in image and b".entry %s(" % symbol not in image:
            raise Unreadable("the compilers name one of its kernels differently")
        # Left visible, a template's static variable would be one for all loaded extensions.
        lines.append(f".hidden {kernel.marker}")
        lines.append(f".quad kbench_name_{len(names)}, {kernel.symbol}, {kernel.marker}")
        names.append(kernel.symbol)
    lines += [".quad 0, 0, 0", "kbench_variables:"]
    for variable in variables:
        lines.append(f".quad kbench_name_{len(names)}, {variable.label}")
        names.append(_device_name(variable, image))
    lines.append(".quad 0, 0")
    lines += [f'kbench_name_{index}: .asciz "{name}"' for index, name in enumerate(names)]
    return "\n".join(lines) + "\n"


def _device_name(variable: Variable, image: bytes) -> str:
    pattern = re.escape(variable.path[0])
    if len(variable.path) > 1:
        nested = "".join(f"{len(part)}{part}" for part in variable.path)
        pattern = rf"_ZN(?:\d+_INTERNAL_\w{{1,200}}?)?{re.escape(nested)}E"
    if not (match := re.search(rf"[\0 ]({pattern})[\0\[; ]".encode(), image)):
        raise Unreadable(f"its device code lacks the variable {variable.path[-1]}")
    return match[1].decode()
