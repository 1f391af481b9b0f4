"""One call of `load_inline` or `load`, as plain data."""

import hashlib
import json
from dataclasses import asdict, dataclass, fields, replace
from functools import cached_property
from typing import Any

from kbench.build import architectures as arch_list

SCHEMA = 1
MOST_FILES = 256
MOST_CHARACTERS = 8 << 20
_MOST_WORDS = 1024
_LONGEST_WORD = 4096
_CUDA_HEADERS = ("#include <torch/types.h>", "#include <cuda.h>", "#include <cuda_runtime.h>")
_WORD_LISTS = ("functions", "cflags", "cuda_cflags", "ldflags", "include_paths", "architectures")


@dataclass(frozen=True)
class SourceFile:
    name: str  # a relative path
    text: str

    @property
    def is_cuda(self) -> bool:
        return self.name.endswith((".cu", ".cuh"))


@dataclass(frozen=True)
class BuildSpec:
    """Every instance is valid: the constructor raises ValueError otherwise."""

    name: str
    sources: tuple[SourceFile, ...]  # exactly what torch would compile
    headers: tuple[SourceFile, ...] = ()
    functions: tuple[str, ...] = ()  # for messages; `sources` already bind them
    cflags: tuple[str, ...] = ()
    cuda_cflags: tuple[str, ...] = ()
    ldflags: tuple[str, ...] = ()
    include_paths: tuple[str, ...] = ()  # absolute, or relative like the files' names
    with_cuda: bool = False
    is_python_module: bool = True
    architectures: tuple[str, ...] = ()  # such as "9.0a" or "8.0+PTX"; by default the card's

    def __post_init__(self) -> None:
        _check_word(self.name, "name")
        for field in _WORD_LISTS:
            if len(getattr(self, field)) > _MOST_WORDS:
                raise ValueError(f"{field} has more than {_MOST_WORDS} entries")
            for word in getattr(self, field):
                _check_word(word, field)
        if not isinstance(self.with_cuda, bool) or not isinstance(self.is_python_module, bool):
            raise ValueError("with_cuda and is_python_module must be true or false")
        if not self.name or not self.sources:
            raise ValueError("an extension needs a name and a source")
        for name in self.architectures:
            if not arch_list.ARCHITECTURE.fullmatch(name):
                raise ValueError(f"Unknown CUDA arch ({name}) in {arch_list.VARIABLE}")
        _check_files(self.files)

    def with_arch_list(self, value: str) -> "BuildSpec":
        """Under this `TORCH_CUDA_ARCH_LIST`. torch ignores it if a flag names an architecture."""
        if not self.with_cuda or any("arch" in flag for flag in self.cuda_cflags):
            return self
        return replace(self, architectures=arch_list.parse(value))

    @property
    def files(self) -> tuple[SourceFile, ...]:
        return self.sources + self.headers

    @property
    def needs_cuda(self) -> bool:
        return self.with_cuda

    @cached_property
    def identity(self) -> str:
        return hashlib.sha256(json.dumps(self.to_json(), sort_keys=True).encode()).hexdigest()

    def to_json(self) -> dict[str, Any]:
        data = {k: list(v) if isinstance(v, tuple) else v for k, v in asdict(self).items()}
        return {"schema": SCHEMA, **data}

    @classmethod
    def from_json(cls, data: Any) -> "BuildSpec":
        """Read what a solution's process sent."""
        names = {field.name for field in fields(cls)}
        if not isinstance(data, dict) or set(data) != names | {"schema"}:
            raise ValueError("a build request has missing or unknown fields")
        if data["schema"] != SCHEMA:
            raise ValueError("a build request has an unknown schema")
        values = {name: data[name] for name in names}
        for field in (*_WORD_LISTS, "sources", "headers"):
            if not isinstance(values[field], list):
                raise ValueError(f"{field} must be a list")
            values[field] = tuple(values[field])
        for field in ("sources", "headers"):
            if any(not isinstance(f, dict) or set(f) != {"name", "text"} for f in values[field]):
                raise ValueError(f"each of {field} must have a name and a text")
            values[field] = tuple(SourceFile(**file) for file in values[field])
        return cls(**values)


def inline_spec(
    name: Any,
    cpp_sources: Any,
    cuda_sources: Any = None,
    sycl_sources: Any = None,
    functions: Any = None,
    extra_cflags: Any = None,
    extra_cuda_cflags: Any = None,
    extra_sycl_cflags: Any = None,
    extra_ldflags: Any = None,
    extra_include_paths: Any = None,
    build_directory: Any = None,
    verbose: Any = False,
    with_cuda: Any = None,
    with_sycl: Any = None,
    is_python_module: Any = True,
    with_pytorch_error_handling: Any = True,
    keep_intermediates: Any = True,
    use_pch: Any = False,
    no_implicit_headers: Any = False,
) -> BuildSpec:
    """The spec for these arguments of `load_inline`, with the files that torch would write."""
    if sycl_sources or with_sycl:
        raise ValueError("kbench does not build SYCL extensions")
    if cpp_sources is None:
        raise TypeError("cpp_sources must be a string or a list of strings")
    cpp, cuda = _texts(cpp_sources), _texts(cuda_sources or [])
    if not no_implicit_headers:
        cpp = ["#include <torch/extension.h>", *cpp]
        cuda = [*_CUDA_HEADERS, *cuda] if cuda else []
    if functions is not None:
        if isinstance(functions, str | list):
            functions = {function: function for function in _texts(functions)}
        elif not isinstance(functions, dict):
            raise ValueError(
                f"Expected 'functions' to be a list or dict, but was {type(functions)}"
            )
        cpp.append("PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {")
        for function, doc in functions.items():
            wrapped = f"torch::wrap_pybind_function({function})"
            target = wrapped if with_pytorch_error_handling else function
            cpp.append(f'm.def("{function}", {target}, "{doc}");')
        cpp.append("}")
    sources = [SourceFile("main.cpp", "\n".join(cpp))]
    sources += [SourceFile("cuda.cu", "\n".join(cuda))] if cuda else []
    return BuildSpec(
        name=name,
        sources=tuple(sources),
        functions=tuple(functions or ()),
        cflags=words(extra_cflags),
        cuda_cflags=words(extra_cuda_cflags),
        ldflags=words(extra_ldflags),
        include_paths=words([str(path) for path in extra_include_paths or ()]),
        with_cuda=bool(cuda if with_cuda is None else with_cuda),
        is_python_module=bool(is_python_module),
    )


def words(flags: Any) -> tuple[str, ...]:
    """Flags without the empty ones, which many solutions pass."""
    return tuple(flag.strip() for flag in _texts(list(flags or ())) if flag.strip())


def _texts(value: Any) -> list[str]:
    texts = [value] if isinstance(value, str) else list(value)
    if not all(isinstance(text, str) for text in texts):
        raise TypeError("sources, functions and flags must be strings")
    return texts


def _check_text(text: Any, what: str) -> None:
    if not isinstance(text, str):
        raise ValueError(f"{what} must be text")
    text.encode()  # a lone surrogate raises a kind of ValueError


def _check_word(word: Any, what: str) -> None:
    _check_text(word, what)
    if "\0" in word or len(word) > _LONGEST_WORD:
        raise ValueError(f"{what} holds a null character or is too long")


def _check_files(files: tuple[SourceFile, ...]) -> None:
    if len(files) > MOST_FILES:
        raise ValueError(f"an extension may have at most {MOST_FILES} files")
    for file in files:
        _check_word(file.name, "a file's name")
        _check_text(file.text, file.name)
        parts = file.name.split("/")
        odd = not file.name.isprintable() or '"' in file.name or "\\" in file.name
        if odd or len(file.name.encode()) > 200 or {"", ".", ".."} & set(parts):
            raise ValueError(f"{file.name!r} is not a plain relative path")
    names = [file.name for file in files]
    if len(set(names)) < len(names) or any(a.startswith(f"{b}/") for a in names for b in names):
        raise ValueError("two files of an extension have the same path")
    if sum(len(file.text) for file in files) > MOST_CHARACTERS:
        raise ValueError(f"an extension's sources may have at most {MOST_CHARACTERS} characters")
