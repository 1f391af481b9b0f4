"""What each CUDA kernel uses, as `ptxas -v` reports it."""

import re
from dataclasses import dataclass

_ENTRY = re.compile(
    r"^ptxas info *: Compiling entry function '(?P<name>[\w$]+)' "
    r"for 'sm_(?P<sm>\d{1,4})(?P<a>\w?)'\n"
    r"(?:ptxas (?!info *: Compiling).*\n){0,8}?ptxas info *: Function properties for (?P=name)\n"
    r" +(?P<stack>\d{1,9}) bytes stack frame, (?P<stores>\d{1,9}) bytes spill stores, "
    r"(?P<loads>\d{1,9}) bytes spill loads\n"
    r"(?:ptxas warning.*\n){0,8}ptxas info *: Used (?P<registers>\d{1,9}) registers"
    r"(?:.*?, (?P<shared>\d{1,9}) bytes smem)?",
    re.MULTILINE,
)
# Other remarks of ptxas, such as those on serialised wgmma, are worth reading.
_REPORT = re.compile(
    r"^(?:ptxas info *: (?:Compil|Function properties|Used |\d+ bytes)"
    r"| +\d+ bytes stack frame).*\n?",
    re.MULTILINE,
)


@dataclass(frozen=True)
class KernelResources:
    name: str  # mangled
    registers: int  # of a thread
    stack_bytes: int
    spill_store_bytes: int
    spill_load_bytes: int
    shared_bytes: int  # static, of a block


def kernels_in(log: str, arch: str) -> tuple[KernelResources, ...]:
    """Of a kernel's versions for several architectures, the one that a card of `arch` loads."""
    card = int(arch.replace(".", ""))
    entries = sorted(
        _ENTRY.finditer(log), key=lambda e: (int(e["sm"]) <= card, int(e["sm"]), e["a"])
    )
    figures = ("registers", "stack", "stores", "loads", "shared")
    best = {entry["name"]: [int(entry[figure] or 0) for figure in figures] for entry in entries}
    return tuple(KernelResources(name, *best[name]) for name in sorted(best))


def plain_name(symbol: str) -> str:
    """`scale` from `_ZN3ops5scaleIfEEvPT_`, or from `scale` itself."""
    name, at = symbol, 0
    if start := re.match(r"_Z(N?)", symbol):
        at = start.end()
        while size := re.compile(r"L?(\d{1,3})").match(symbol, at):
            at = size.end() + int(size[1])
            name = symbol[size.end() : at]
            if not start[1]:
                break
    return re.sub(r"[^\w$]", "_", name, flags=re.ASCII)[:200] or "_"


def without_report(log: str) -> str:
    return _REPORT.sub("", log)
