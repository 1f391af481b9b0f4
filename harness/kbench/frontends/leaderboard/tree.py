"""Read the solutions' folders, `<problem>/<name>`, from a folder or a git revision.

A tree may come from a stranger. No link in it is followed, and a revision is read from git's
objects, so none of its files ever lies on the disk.
"""

import hashlib
import os
import re
import subprocess
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from kbench.errors import MachineError, UsageError
from kbench.formats import files, folders, records, solution_json
from kbench.formats.replies import MAX_READ_BYTES
from kbench.frontends.leaderboard.entries import label
from kbench.schema import text
from kbench.storage import store

FOLDER = Path("solutions")
_MAX_DEPTH = 100
_DEVICE = re.compile(r"^#[ \t]*device:[ \t]*(cpu|cuda)[ \t]*$", re.M)
# A path below the tree, and how to read it. None for a link, a submodule or a special file.
_File = tuple[tuple[str, ...], Callable[[], bytes] | None]


@dataclass(frozen=True)
class Solution:
    problem: str
    name: str
    source: str

    @property
    def key(self) -> tuple[str, str]:
        return self.problem, self.name

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.source.encode()).hexdigest()

    @property
    def device(self) -> str | None:
        """The only device that it is meant for, by its `# device:` comment."""
        found = _DEVICE.search(self.source)
        return found[1] if found else None


@dataclass
class Tree:
    solutions: dict[tuple[str, str], Solution] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)
    problems: set[str] = field(default_factory=set)
    """Those with a solution, or with a skipped file that may be meant as one."""


def read(place: str, folder: Path = FOLDER) -> Tree:
    """The tree in the folder `place`, or else in `folder` at the git revision `place`."""
    on_disk = os.path.isdir(place)
    tree = Tree()
    found = list(_on_disk(Path(place)) if on_disk else _in_git(place, folder))
    plain = {parts for parts, content in found if content and len(parts) == 3}
    mains: dict[tuple[str, ...], str] = {
        p[:2]: main for main in folders.MAINS[-2::-1] for p in plain if p[2] == main
    }
    beside: dict[tuple[str, ...], list[tuple[str, Callable[[], bytes]]]] = {at: [] for at in mains}
    for parts, content in sorted(found, key=lambda file: file[0]):
        if content and parts[:2] in beside and folders.counts(parts[2:]):
            beside[parts[:2]] += [("/".join(parts[2:]), content)] * (
                parts[2:] != (mains[parts[:2]],)
            )
    for parts, content in found:
        path = label(str(Path(place if on_disk else folder, *parts)))
        if parts and (content is None or parts[-1].endswith((".py", "solution.json"))):
            tree.problems.add(label(parts[0]))
        if content is None:
            tree.skipped.append(f"{path} is not a plain file or folder, so it was not read.")
        elif len(parts) == 3 and parts[2] == mains.get(parts[:2]):
            try:
                source = _source(
                    parts[2], text.normalise(files.decode(content())), beside[parts[:2]]
                )
            except ValueError as error:
                tree.skipped.append(label(f"{path} was not read: {error}.", 1000))
                continue
            solution = Solution(label(parts[0]), label(parts[1]), source)
            if tree.solutions.setdefault(solution.key, solution) is not solution:
                tree.skipped.append(f"{path} has a name that reads like another solution's.")
        elif parts[-1].endswith(".py") and parts[:2] not in beside:
            tree.skipped.append(f"{path} is not at <problem>/<name>/{store.SOURCE}.")
    return tree


def _source(name: str, main: str, others: list[tuple[str, Callable[[], bytes]]]) -> str:
    """As `kbench submit` reads the folder. Raises ValueError."""
    if not name.endswith(".json"):
        return folders.pack(main, others, name)
    readers = dict(others)
    return solution_json.pack(
        records.parse(main), lambda path: files.decode(readers[path]()) if path in readers else None
    )


def _on_disk(folder: Path, parts: tuple[str, ...] = ()) -> Iterator[_File]:
    try:
        found = sorted(folder.iterdir())
    except OSError as error:
        raise UsageError(f"Cannot read the folder {folder}: {error.strerror}.") from None
    for path in found:
        if path.is_symlink() or not (path.is_dir() or path.is_file()):
            yield (*parts, path.name), None
        elif path.is_file():
            yield (*parts, path.name), partial(_file, path)
        elif len(parts) < _MAX_DEPTH:
            yield from _on_disk(path, (*parts, path.name))


def _file(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(MAX_READ_BYTES)
    except OSError as error:
        raise UsageError(f"Cannot read the solution {path}: {error.strerror}.") from None


def _in_git(revision: str, folder: Path) -> Iterator[_File]:
    below = Path(os.path.relpath(folder))
    command = ["git", "--literal-pathspecs", "ls-tree", "-rz", "--end-of-options"]
    command += [revision, str(below)]
    try:
        done = subprocess.run(command, capture_output=True, check=False)
    except FileNotFoundError:
        raise MachineError(f"{revision} is not a folder, and git is not installed.") from None
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip()
        raise UsageError(f"{revision} is neither a folder nor a git revision ({cause}).")
    for record in filter(None, os.fsdecode(done.stdout).split("\0")):
        facts, path = record.split("\t", 1)
        mode, _, blob = facts.split()
        parts = tuple(path.split("/")[len(below.parts) :])
        yield parts, partial(_blob, blob) if parts and mode.startswith("100") else None


def _blob(name: str) -> bytes:
    command = ["git", "cat-file", "blob", name]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as git:
        assert git.stdout
        data = git.stdout.read(MAX_READ_BYTES)
    if git.returncode and len(data) < MAX_READ_BYTES:
        raise UsageError(f"git cannot read its object {name}.")
    return data
