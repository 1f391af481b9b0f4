"""Which files of a folder belong to a solution or a problem. No path leaves the folder."""

import functools
import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath

from kbench.errors import UsageError
from kbench.formats import extension, files, packed, records, solution_json
from kbench.formats.replies import MAX_READ_BYTES, MAX_SOURCE_BYTES, bounded
from kbench.schema import text
from kbench.schema.solution import MAX_FILES, check_paths
from kbench.storage import store

CODE = (".py", ".cu", ".cuh", ".cpp", ".cc", ".cxx", ".c", ".h", ".hpp", ".inl", ".ptx")
MAX_PROBLEM_BYTES = 16 << 30
MAINS = (store.SOURCE, "solution.json", "submission.py", "kernel.py", "main.py")
_NOTES = (".md", ".log", ".pyc")
_IMPORT = re.compile(r"(?m)^[ \t]*(?:from[ \t]+(\.*[\w.]*)[ \t]+)?import[ \t]+\(?([\w., \t]+)")
_QUOTED = re.compile(r"""["'<}]/?([\w+-][\w./+-]{0,199})(?=\\?["'>])""")


def counts(parts: Sequence[str]) -> bool:
    """Whether this path below a folder is part of it. Notes and hidden files are not."""
    hidden = any(part[0] == "." or part in ("__pycache__", str(store.RUNS)) for part in parts)
    stored = parts[-1] in (store.VERDICT, store.TASK, store.REPRO)
    return not hidden and not stored and not parts[-1].lower().endswith(_NOTES)


def listing(folder: Path, below: Path | None = None) -> Iterator[str]:
    """The files' relative paths. A folder within that is a solution or a run is not listed."""
    try:
        found = sorted((below or folder).iterdir())
    except OSError as error:
        raise UsageError(f"Cannot read the folder {below or folder}: {error.strerror}.") from None
    for path in (path for path in found if counts([path.name])):
        if path.is_symlink() or not path.is_dir():
            yield str(path.relative_to(folder))
        elif not os.path.exists(path / store.SOURCE):
            yield from listing(folder, path)


def inside(folder: Path, name: str) -> Path:
    path = folder / name
    if not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder)):
        raise UsageError(f"{path} leads out of its folder. Put a copy of the file there.")
    if not path.is_file():
        raise UsageError(f"{path} is {'not a plain file' if path.exists() else 'missing'}.")
    return path


def read_solution(path: Path, entry: str | None = None) -> str:
    """A folder with all its files, or a file with those beside it that it names.

    `entry` is `FUNCTION`, or in a folder `FILE::FUNCTION`.
    """
    file_name, _, function = (entry or "").rpartition("::")
    whole = path.is_dir()
    folder, name = (path, file_name or main_in(path)) if whole else (path.parent, path.name)
    if file_name not in ("", name):
        raise UsageError(f"The entry point {entry} is not in {name}. Submit the folder.")
    main = files.read(folder / name, "solution", limit=MAX_READ_BYTES)
    if name.lower().endswith(".json"):
        return _from_json(folder / name, main)
    if packed.is_packed(main) and not entry:  # As it was stored.
        return bounded(main)
    if whole and not (folder / store.VERDICT).exists():
        names: Iterable[str] = listing(folder)
    else:
        names = _named(folder, main, data=name == store.SOURCE)
    others = ((n, functools.partial(_content, folder, n)) for n in names if n != name)
    try:
        return pack(main, others, name, function or None)
    except ValueError as error:
        raise UsageError(f"Cannot read the solution {path}: {error}.") from None


def _from_json(path: Path, content: str) -> str:
    def beside(name: str) -> str | None:
        return files.decode(_content(path.parent, name)) if (path.parent / name).exists() else None

    try:
        if len(content) >= MAX_READ_BYTES // 2:
            raise ValueError(f"it is larger than the limit of {MAX_SOURCE_BYTES >> 20} MiB")
        return solution_json.pack(records.parse(content), beside)
    except ValueError as error:
        raise UsageError(f"Cannot read the solution {path}: {error}.") from None


def main_in(folder: Path) -> str:
    return next((name for name in MAINS if (folder / name).exists()), store.SOURCE)


def pack(
    main: str,
    others: Iterable[tuple[str, Callable[[], bytes]]],
    name: str = store.SOURCE,
    entry: str | None = None,
) -> str:
    """It stops reading at the limit, where the judge refuses the text. Raises ValueError."""
    contents, size = dict[str, bytes](), 0
    for path, read in others:
        content = read()
        if path.endswith(CODE):
            content = text.normalise(files.decode(content)).encode()
        contents[path], size = content, size + len(content)
        if size > MAX_SOURCE_BYTES or len(contents) > MAX_FILES:
            break
    if name.endswith(extension.COMPILED):
        contents[name], entry, tvm = main.encode(), entry or "run", "TVM_FFI" in main
        flags = extension.Flags(cuda_cflags=[], ld_flags=[])
        main = extension.loader(contents, entry, flags, cuda=False, tvm=tvm)
        name = extension.LOADER
    if not contents and not entry:
        return bounded(main)
    check_paths([name, *contents])
    if entry and not entry.isidentifier():
        raise ValueError(f"{entry[:100]!r} is not the name of a function or a class")
    return bounded(packed.pack(main, contents, packed.Header(main=name, entry=entry)))


def digests(folder: Path, names: Iterable[str]) -> Mapping[str, str]:
    """Of a problem's files."""
    found, size = dict[str, str](), 0
    for name in names:
        status = (path := inside(folder, name)).stat()
        if (size := size + status.st_size) > MAX_PROBLEM_BYTES or len(found) >= 10 * MAX_FILES:
            raise UsageError(
                f"The problem's files in {folder} are beyond the limit of "
                f"{MAX_PROBLEM_BYTES >> 30} GiB and {10 * MAX_FILES:,} files."
            )
        found[text.normalise(name)] = _digest(path, status.st_size, status.st_ctime_ns)
    return found


@functools.lru_cache(maxsize=10 * MAX_FILES)
def _digest(path: Path, *_version: int) -> str:
    if path.name.endswith(CODE):
        return hashlib.sha256(files.read(path, "problem's file").encode()).hexdigest()
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise UsageError(f"Cannot read the problem's file {path}: {error.strerror}.") from None


def _content(folder: Path, name: str) -> bytes:
    try:
        with inside(folder, name).open("rb") as file:
            return file.read(MAX_READ_BYTES)
    except OSError as error:
        raise UsageError(f"Cannot read {folder / name}: {error.strerror}.") from None


def _named(folder: Path, main: str, *, data: bool) -> Iterator[str]:
    """The files that `main` imports, includes or quotes, and so on. With `data`, not only code."""
    unread, seen = [(PurePosixPath(), main[:MAX_SOURCE_BYTES])], set[str]()
    while unread:
        place, code = unread.pop()
        modules, quoted = list[str](), dict.fromkeys(_QUOTED.findall(code))
        for origin, imported in _IMPORT.findall(code):
            members = [part.split()[0] for part in imported.split(",") if part.strip()]
            modules += [f"{origin}.{member}".strip(".").split(".")[0] for member in members]
        for base in dict.fromkeys([place, PurePosixPath()]):
            wanted = [base / name for name in quoted if data or name.endswith(CODE)]
            for module in filter(None, dict.fromkeys(modules)):
                wanted.append(base / f"{module}.py")
                if os.path.isfile(folder / base / module / "__init__.py"):
                    wanted += map(PurePosixPath, listing(folder, folder / base / module))
            for path in wanted:
                if counts(path.parts) and str(path) not in seen and os.path.isfile(folder / path):
                    seen.add(str(path))
                    yield str(path)
                    if path.suffix in CODE:
                        unread.append((path.parent, files.decode(_content(folder, str(path)))))
