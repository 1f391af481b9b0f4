"""The compilers, headers and libraries of this machine, found without importing torch."""

import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from kbench import quotas
from kbench.errors import MachineError, MissingBackEnd
from kbench.sandbox.policy import package_folders

_CPU_WHEEL = Path(__file__).resolve().parent / "cpu_wheel"
TORCH_LIBRARIES = ("c10", "torch_cpu", "torch", "torch_python")
TORCH_CUDA_LIBRARIES = ("c10_cuda", "torch_cuda")
_ENVIRONMENT = ("PATH", "CUDA_HOME", "CUDA_PATH", "CXX", "CC")
# Parts of CUDA that are installed apart from the compiler: each one's prefix and package.
_OPTIONAL_PARTS = {
    "cublas": "nvidia-cublas",
    "cusparse": "nvidia-cusparse",
    "cusolver": "nvidia-cusolver",
    "curand": "nvidia-curand",
    "cufft": "nvidia-cufft",
    "cudnn": "nvidia-cudnn-cu13",
    "nvrtc": "nvidia-cuda-nvrtc",
}
# Compilers that kernel languages run themselves, and how to get each.
_PROGRAMS = {
    "nvcc": "Install the CUDA toolkit, or set CUDA_HOME to it.",
    "tileiras": "Run `pip install 'cuda-tile[tileiras]'`.",
}
_MOST_THREADS = 16
_PART_SUFFIX = r"(_v2|Lt|Xt|Dn|Sp|_kernel|_api)?"
_CCCL_HEADERS = ("cub/cub.cuh", "thrust/complex.h", "nv/target")


@dataclass(frozen=True)
class Machine:
    cxx: str | None
    cuda: Path | None
    torch: Path

    @property
    def nvcc(self) -> list[str]:
        assert self.cuda is not None
        host = ["-ccbin", os.environ["CC"]] if os.environ.get("CC") else []
        return [str(self.cuda / "bin/nvcc"), *host]

    @cached_property
    def versions(self) -> dict[str, str]:
        found = {"host_compiler": _printed(self.cxx, "--version", r".+") if self.cxx else None}
        found["nvcc"] = _printed(self.nvcc[0], "--version", r"(?<= V)[\d.]+") if self.cuda else None
        return {tool: version for tool, version in found.items() if version}

    @property
    def is_gcc(self) -> bool:
        return "clang" not in self.versions.get("host_compiler", "clang").lower()

    @cached_property
    def on_many_cores(self) -> list[str]:
        """Flags for nvcc. Unlike its own `--split-compile`, ptxas's changes no instruction."""
        assert self.cuda is not None
        if not _printed(str(self.cuda / "bin/ptxas"), "--help", "--split-compile"):
            return []
        return [f"-Xptxas=--split-compile={min(quotas.core_count(), _MOST_THREADS)}"]

    @cached_property
    def standard(self) -> str:
        """The flag for the C++ standard that this torch builds extensions with."""
        text = (self.torch / "utils/cpp_extension.py").read_text(encoding="utf-8")
        match = re.search(r"""\[['"]-fPIC['"], ['"](-std=[\w+]+)""", text)
        return match[1] if match else "-std=c++20"

    @cached_property
    def fingerprint(self) -> str:
        """Changes with the compilers, torch and Python."""
        stamp = (self.torch / "lib/libc10.so").stat().st_mtime_ns
        facts = (self, self.versions, sys.version, os.environ.get("CC"), stamp)
        return hashlib.sha256(
            repr(facts).encode() + (self.torch / "version.py").read_bytes()
        ).hexdigest()

    def include_folders(self, cuda: bool) -> list[Path]:
        folders = [self.torch / "include", self.torch / "include/torch/csrc/api/include"]
        folders += [self.cuda / "include"] if cuda and self.cuda else []
        folders.append(Path(sysconfig.get_path("include", scheme="posix_prefix")))
        return folders + (
            [*self._wheel_folders("include"), *self._cutlass_folders(), _CPU_WHEEL] if cuda else []
        )

    def cuda_library_folders(self) -> list[Path]:
        assert self.cuda is not None
        folders = [self.cuda / "lib64", self.cuda / "lib", self.cuda / "lib64/stubs"]
        return [folder for folder in folders if folder.is_dir()]

    def library_flag(self, flag: str) -> str:
        """NVIDIA's wheels lack the unversioned names that `-l` looks for."""
        name = f"lib{flag[2:]}.so"
        if not re.fullmatch(r"-l(cu|nv)\w+", flag) or self.cuda is None:
            return flag
        if any((folder / name).exists() for folder in self.cuda_library_folders()):
            return flag
        versioned = (p for f in self._wheel_folders("lib") for p in sorted(f.glob(f"{name}.*")))
        return str(next(versioned, flag))

    def is_operator(self, name: str) -> bool:
        return f"{name}.h" in self._operator_headers

    def require(self, cuda: bool) -> None:
        if "host_compiler" not in self.versions:
            raise MachineError("There is no C++ compiler. Install g++, or set CXX to one.")
        if not any((folder / "Python.h").exists() for folder in self.include_folders(cuda=False)):
            raise MachineError("Python.h is missing. Install Python's headers, as in python3-dev.")
        if cuda and "nvcc" not in self.versions:
            raise MachineError(f"There is no nvcc. {_PROGRAMS['nvcc']}")

    def lacks_architecture(self, capability: str) -> str | None:
        """Why nvcc cannot build for such a card, if it cannot."""
        if self.cuda is None:
            return None
        listed = subprocess.run([self.nvcc[0], "--list-gpu-code"], capture_output=True, text=True)
        known = re.findall(r"\bsm_(\d+)", listed.stdout)
        if not known or capability.replace(".", "") in known:
            return None
        return f"nvcc {self.versions.get('nvcc')} cannot build for a card of sm {capability}"

    def require_header(self, header: str) -> None:
        """Raise if this header, which a compiler did not find, is one that CUDA should supply."""
        if self.cuda is None or any(
            (folder / header).exists()
            for folder in (*self.include_folders(cuda=True), self.cuda / "include/cccl")
        ):
            return
        parts = {h: "nvidia-cuda-cccl" for h in _CCCL_HEADERS if h == header}
        parts |= {
            p: n
            for p, n in _OPTIONAL_PARTS.items()
            if re.fullmatch(rf"{p}{_PART_SUFFIX}\.h", header)
        }
        for package in parts.values():
            raise MissingBackEnd(_lacks(f"the header {header}", package))
        if header.startswith(("cutlass/", "cute/")) and not self._cutlass_folders():
            raise MissingBackEnd("CUTLASS is not installed. Run `pip install nvidia-cutlass`.")
        if header == "kittens.cuh" and not os.environ.get("THUNDERKITTENS_ROOT"):
            raise MissingBackEnd(
                "ThunderKittens is not installed. Clone it, and set THUNDERKITTENS_ROOT to the "
                "clone's absolute path."
            )

    def require_library(self, name: str) -> None:
        """Raise if this library, which the linker did not find, is one that CUDA should supply."""
        for part, package in _OPTIONAL_PARTS.items():
            if name in (part, f"{part}Lt") and self.library_flag(f"-l{name}") == f"-l{name}":
                raise MissingBackEnd(_lacks(f"the library lib{name}.so", package))

    def require_programs(self, complaint: str) -> None:
        """Raise if an error says that one of CUDA's compilers was not found, and it is absent."""
        if not re.search("not found|not find|No such file", complaint):
            return
        folders = [path for f in package_folders() for path in Path(f).glob("nvidia/*/bin")]
        folders += [self.cuda / "bin"] if self.cuda else []
        folders += map(Path, os.get_exec_path())
        for name, remedy in _PROGRAMS.items():
            if name in complaint and not any(os.path.exists(f / name) for f in folders):
                raise MissingBackEnd(
                    f"This solution needs {name}, which is not installed. {remedy}"
                )

    @cached_property
    def _operator_headers(self) -> frozenset[str]:
        return frozenset(os.listdir(self.torch / "include/ATen/ops"))

    def _cutlass_folders(self) -> list[Path]:
        """The wheel need not lie beside torch: it may be in the user's site or on PYTHONPATH."""
        sources = (Path(folder, "cutlass_library/source") for folder in package_folders())
        source = next(filter(Path.is_dir, sources), None)
        return [source / "include", source / "tools/util/include"] if source else []

    def _wheel_folders(self, kind: str) -> list[Path]:
        return sorted(self.torch.parent.glob(f"nvidia/*/{kind}"))


def machine() -> Machine:
    return _discover(*(os.environ.get(name) for name in _ENVIRONMENT))


def toolchain() -> dict[str, str]:
    """The versions of `nvcc` and `host_compiler`. One that is missing has no key."""
    return dict(machine().versions)


@cache
def _discover(
    path: str | None, home: str | None, other_home: str | None, cxx: str | None, *_: object
) -> Machine:
    found = importlib.util.find_spec("torch")
    if found is None or found.origin is None:
        raise MachineError("torch is not installed. Install it with pip.")
    homes = [Path("/usr/local/cuda")]
    if nvcc := shutil.which("nvcc", path=path):
        homes = [Path(nvcc).parents[1], Path(nvcc).resolve().parents[1], *homes]
    if chosen := home or other_home:
        homes = [Path(chosen)]
    complete = (h for h in homes if (h / "bin/nvcc").exists() and (h / "include/cuda.h").exists())
    compiler = shutil.which(cxx or "c++", path=path) or shutil.which(cxx or "g++", path=path)
    # GCC reports a system header by its real path, which the light header must recognise.
    return Machine(
        compiler, next(complete, None), Path(found.origin).parents[1].resolve() / "torch"
    )


def _printed(program: str, option: str, pattern: str) -> str | None:
    try:
        done = subprocess.run([program, option], capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired):
        return None
    match = re.search(pattern, done.stdout)
    return match[0] if match else None


def _lacks(what: str, package: str) -> str:
    return (
        f"The CUDA toolkit here lacks {what}. "
        f"Install the full toolkit, or run `pip install {package}` beside torch."
    )
