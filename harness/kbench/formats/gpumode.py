"""A task of GPU MODE as a `Problem`."""

import ast
import contextlib
import os
import re
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from kbench.errors import ProblemError, UsageError
from kbench.formats import files, folders, records, replies
from kbench.formats.definitions import Lenient
from kbench.schema import text
from kbench.schema.problem import REFERENCE_FILE, Origin, Problem, Shape, Spec
from kbench.schema.solution import check_paths
from kbench.schema.verdict import Ranking

TASK, SUBMISSION = "task.yml", "submission.py"
_SET_LEVELS = 2  # A task shares files with its set, and the sets are listed above that.
_SOURCE = """\
import reference
from kbench.worker.adapters import task

globals().update(task.{call})
"""
_ENTRY = "custom_kernel"
_INTERFACE = (
    f"Write one Python file that defines `{_ENTRY}(data)` and returns what the reference's "
    "`ref_kernel(data)` returns. `data` comes from `generate_input`, and `check_implementation` "
    "decides what is right."
)
Case = dict[str, bool | int | float | str | list[int | float] | None]


class _File(Lenient):
    name: str
    source: str


class _Task(Lenient):
    files: list[_File]
    lang: Literal["py"] = "py"
    description: str | None = None
    config: dict[str, str | None] = Field(default_factory=dict)
    tests: list[Case] | None = None
    benchmarks: list[Case] | None = None
    multi_gpu: bool = False
    ranking_by: Ranking = "last"


def name_of(folder: Path) -> str:
    """Its leaderboard's name, if a set lists it."""
    for above in folder.parents[:_SET_LEVELS]:
        directory = str(folder.relative_to(above))
        for path in sorted(above.glob("*.yaml")):
            # A set that cannot be read costs only the name.
            with contextlib.suppress(UsageError, ValueError, LookupError, TypeError):
                content = files.read(path, "set")
                for listed in _yaml(content)["problems"] if directory in content else ():
                    if listed["directory"] == directory:
                        return text.printable(str(listed["name"]))[:200]
    return text.normalise(folder.name)


def read_problem(path: Path, name: str | None = None) -> Problem:
    """`path` is the task's file."""
    try:
        task = records.validated(_Task, _yaml(files.read(path, "task")))
        if task.multi_gpu:
            raise ValueError("multi_gpu: kbench judges on one card")
        texts = _texts(task, path.parent)
        harness = texts.pop(task.config.get("main") or "eval.py", "")
        if REFERENCE_FILE not in texts:
            raise ValueError(f"files: there is no {REFERENCE_FILE}")
        defined = replies.bound(records.python(texts[REFERENCE_FILE], REFERENCE_FILE))
        entry, call, interface = _ENTRY, "adapt(reference)", _INTERFACE
        starter = f"{texts[REFERENCE_FILE].rstrip()}\n\n\n{_ENTRY} = ref_kernel\n"
        if {"reference_forward", "reference_backward"} <= defined:
            stem, batch = _two_passes(task.description or "", harness)
            entry, interface = f"{stem}_forward", "Write one Python file."
            call = f"adapt_two_passes(reference, {stem!r}, {batch})"
            starter = f"{texts[REFERENCE_FILE].rstrip()}\n\n\n{entry} = reference_forward\n"
            starter += f"{stem}_backward = reference_backward\n"
        elif missing := {"generate_input", "ref_kernel", "check_implementation"} - defined:
            raise ValueError(f"{REFERENCE_FILE}: it defines no {min(missing)}")
        cases = dict[str, Case]()
        timed = _shapes(task.benchmarks or task.tests or [], "", cases)
        checked = _shapes((task.benchmarks and task.tests) or [], "test ", cases)
        if not timed:
            raise ValueError("benchmarks: there are none, and no tests")
    except ValueError as error:
        raise ProblemError(f"Cannot read the task {path}: {error}.") from None
    description, own_name = (task.description or "").strip(), name_of(path.parent)
    summary = " ".join(description.split("\n\n")[0].split()) or own_name
    return Problem(
        name=name or own_name,
        source=_SOURCE.format(call=call),
        spec=Spec(schema_version=1, summary=summary, timed=timed, check=checked, entry=entry),
        files=texts,
        origin=Origin(
            format="gpumode",
            definition=own_name,
            ranking=task.ranking_by,
            interface=f"{interface}\n\n{description}".strip(),
            starter=starter,
            records=cases,
        ),
    )


def _yaml(content: str) -> Any:
    import yaml

    try:
        return yaml.load(content, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"it is not YAML ({' '.join(str(error).split())[:300]})") from None


def _texts(task: _Task, folder: Path) -> dict[str, str]:
    """A task may take code from its set's folder, and nothing from further out."""
    check_paths([file.name for file in task.files])
    texts, shared = {}, Path(os.path.abspath(folder)).parent
    for number, file in enumerate(task.files):
        if file.source != "@SUBMISSION@":
            path = Path(os.path.abspath(folder / file.source))
            root = shared if path.name.endswith(folders.CODE) else shared / folder.name
            try:
                found = folders.inside(root, os.path.relpath(path, root))
            except UsageError as error:
                raise ValueError(f"files.{number}.source: {str(error).rstrip('.')}") from None
            texts[file.name] = files.read(found, "task's file")
    return texts


def _two_passes(description: str, harness: str) -> tuple[str, int]:
    """Such a task names its functions in its description, and its batch size in its harness."""
    named = re.search(r"(\w+)_forward\(", description)
    for node in records.python(harness, "config.main").body:
        match node:
            case ast.Assign([ast.Name("B")], ast.Constant(int() as batch)) if named:
                return named[1], batch
    raise ValueError("it has two passes, but names no NAME_forward(...) or no batch size B")


def _shapes(cases: list[Case], prefix: str, named: dict[str, Case]) -> list[Shape]:
    shapes = []
    for case in cases:
        words = ", ".join(f"{key}={value}" for key, value in case.items() if key != "seed")
        name = records.unused(prefix + text.printable(words or "default"), named)
        named[name] = case
        shapes.append(Shape(name=name, args=case))
    return shapes
