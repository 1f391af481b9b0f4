"""Find a problem by its name or path, or from the solution that answers it."""

import ast
import difflib
import re
from pathlib import Path

from kbench import source
from kbench.errors import UsageError
from kbench.paths import bundled
from kbench.problem import Problem

_COMMENT = re.compile(r"^[ \t]*#[ \t]*problem:[ \t]*(\S[^\n]*)", re.M | re.I)
_KERNELBENCH_FILE = re.compile(r"level_(\d+)_problem_(\d+)_sample_\d+")


def registered() -> dict[str, Path]:
    """The bundled problems, and those under ./problems, by name."""
    found = {}
    for folder in (bundled("problems"), Path("problems").absolute()):
        found |= {path.stem: path for path in sorted(folder.glob("[!_]*.py"))}
        found |= {path.parent.name: path.parent for path in sorted(folder.glob("*/model.py"))}
    return found


def load(problem: str | Path) -> Problem:
    """The problem with this name, or at this path."""
    if isinstance(problem, Path) or (problem not in registered() and _exists(problem)):
        return Problem.from_path(problem)
    return by_name(problem)


def by_name(name: str) -> Problem:
    """A registered problem. Safe for names from strangers: it never reads `name` as a path."""
    known = registered()
    if name in known:
        return Problem.from_path(known[name])
    close = difflib.get_close_matches(name[:100], known, n=1)
    advice = f"Did you mean {close[0]}?" if close else f"Known problems: {', '.join(known)}."
    raise UsageError(f"There is no problem {name[:200]!r}. {advice}")


def infer(text: str, path: Path | None = None) -> Problem:
    """The problem that a solution answers. A solution may name a problem, but never a path."""
    if comment := _COMMENT.search(text):
        return by_name(comment[1].strip())
    if path is not None:
        folders = path.absolute().parts[-3:-1]
        if folders and folders[0] in registered():
            return by_name(folders[0])
        if named := _KERNELBENCH_FILE.search(path.name):
            return by_name(f"level{named[1]}/{named[2]}")
    try:
        signature = _forward_arguments(ast.parse(source.extract(text)), "ModelNew")
    except source.BadSource as error:
        raise UsageError(f"{error.message} So its problem is unknown: pass --problem.") from None
    problems = [Problem.from_path(known) for known in registered().values()]
    fits = [
        p for p in problems if signature and _forward_arguments(p.parse(), "Model") == signature
    ]
    if len(fits) == 1:
        return fits[0]
    doubt = f"it fits {' and '.join(p.name for p in fits)}" if fits else "it fits no known problem"
    raise UsageError(
        f"Cannot tell the problem from forward({', '.join(signature)}): {doubt}. "
        "Pass --problem, or add a line `# problem: NAME`."
    )


def _exists(path: str) -> bool:
    try:
        return bool(path) and Path(path).exists()
    except OSError:
        return False


def _forward_arguments(tree: ast.AST, class_name: str) -> list[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef) and node.name == class_name:
            for member in node.body:
                if isinstance(member, ast.FunctionDef) and member.name == "forward":
                    return [argument.arg for argument in member.args.args[1:]]
    return []
