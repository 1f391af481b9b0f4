"""`TORCH_CUDA_ARCH_LIST`, read as torch reads it."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator

VARIABLE = "TORCH_CUDA_ARCH_LIST"
ARCHITECTURE = re.compile(r"([0-9]{1,2})\.([0-9][af]?)(\+PTX)?")
_NAMED = {
    "Volta+Tegra": "7.2",
    "Volta": "7.0+PTX",
    "Turing": "7.5+PTX",
    "Ampere+Tegra": "8.7",
    "Ampere": "8.0;8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell+Tegra": "11.0",
    "Blackwell": "10.0;10.3;12.0;12.1+PTX",
}


@contextlib.contextmanager
def apart(own: dict[str, str]) -> Iterator[None]:
    """Hide the host's value, which containers often set. `own` keeps the solution's meanwhile."""
    hosts = _take()
    os.environ.update(own)
    own.clear()
    try:
        yield
    finally:
        own.update(_take())
        os.environ.update(hosts)


def _take() -> dict[str, str]:
    return {VARIABLE: os.environ.pop(VARIABLE)} if VARIABLE in os.environ else {}


def parse(value: str) -> tuple[str, ...]:
    """Empty for the card's own."""
    names = re.split("[; ]", value) if value not in ("", "native") else []
    return tuple(sorted({each for name in names for each in _NAMED.get(name, name).split(";")}))


def gencode(architectures: Iterable[str]) -> list[str]:
    flags = set()
    for major, minor, ptx in ARCHITECTURE.findall(";".join(architectures)):
        for code in ("sm", "compute") if ptx else ("sm",):
            flags.add(f"-gencode=arch=compute_{major}{minor},code={code}_{major}{minor}")
    return sorted(flags)
