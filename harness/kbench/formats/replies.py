"""Find the Python in a submission. Lines keep their numbers, so errors point at the text sent."""

import ast
import builtins
import re
import warnings
from dataclasses import dataclass

MAX_SOURCE_BYTES = 1 << 20
MAX_READ_BYTES = 8 * MAX_SOURCE_BYTES + 8  # Of a file: enough to be refused, in any encoding.
_MAX_CANDIDATES = 8  # Bounds the parsing that one submission can cause.
_FENCE = re.compile(r"([ \t]*)(`{3,}|~{3,})[ \t]*([\w+#-]*)[^`]*")
_PYTHON = ("", "python", "py", "python3")


class BadSource(Exception):
    def __init__(self, code: str, message: str, hint: str, line: int | None = None) -> None:
        super().__init__(message)
        self.code, self.message, self.hint, self.line = code, message, hint, line


@dataclass(frozen=True)
class _Block:
    start: int
    end: int
    indent: int = 0


def bounded(text: str) -> str:
    """No more than it takes for `extract` to refuse it."""
    return text[: MAX_SOURCE_BYTES + 1]


def extract(text: str) -> str:
    """The code that defines `ModelNew`, from a file, a fenced block or a whole chat reply."""
    if len(text.encode(errors="replace")) > MAX_SOURCE_BYTES:
        raise BadSource(
            "source_too_large",
            f"The source is larger than the limit of {MAX_SOURCE_BYTES >> 20} MiB.",
            "Send one solution, and compute large tables instead of listing them.",
        )
    lines = text.split("\n")
    blocks = _blocks(lines)
    wanted = [b for b in blocks if any(_defines(line) for line in lines[b.start : b.end])]
    errors = []
    for choice in [None, *_choices(lines, wanted or blocks)]:
        code = text if choice is None else _only(lines, [choice])
        try:
            tree = _parse(code)
        except BadSource as error:
            errors.append(error)
            continue
        _require_model_new(tree)
        return code if choice is None else _with_what_it_needs(lines, choice, blocks, tree)
    raise errors[min(1, len(errors) - 1)]  # The likeliest block's error, if there is a block.


def _defines(line: str) -> bool:
    return re.match(r"\s*(class\s+ModelNew\b|ModelNew\s*=)", line) is not None


def _blocks(lines: list[str]) -> list[_Block]:
    """Fenced blocks that may be Python, and the text before a fence that nothing opened."""
    blocks: list[_Block] = []
    opened: tuple[int, int, str] | None = None
    after_fence, seen_definition = 0, False
    for number, line in enumerate(lines):
        fence = _FENCE.fullmatch(line)
        if not fence:
            seen_definition = seen_definition or _defines(line)
            continue
        if opened and not fence[3]:
            if opened[2] in _PYTHON:
                blocks.append(_Block(opened[0], number, opened[1]))
            opened = None
        elif not opened and seen_definition and not fence[3]:
            blocks.append(_Block(after_fence, number))
        else:
            opened = (number + 1, len(fence[1]), fence[3].lower())
        after_fence, seen_definition = number + 1, False
    if opened and opened[2] in _PYTHON:
        blocks.append(_Block(opened[0], len(lines), opened[1]))
    return blocks


def _choices(lines: list[str], blocks: list[_Block]) -> list[_Block]:
    """The last block, since a reply ends with its final answer; then longer readings of it."""
    if not blocks:
        return []
    last = blocks[-1]
    fences = [n for n, line in enumerate(lines) if _FENCE.fullmatch(line)]
    # A fence inside a docstring cuts the block short, at either end.
    starts = [n + 1 for n in fences if n + 1 < last.start][::-1]
    ends = [n for n in fences if n > last.end]
    longer = [_Block(last.start, end, last.indent) for end in ends[:2]]
    longer += [_Block(s, e) for s in [*starts[:2], 0] for e in [last.end, *ends[-1:]]]
    return [last, *longer][:_MAX_CANDIDATES]


def _only(lines: list[str], blocks: list[_Block]) -> str:
    kept = [""] * max(block.end for block in blocks)
    for block in blocks:
        for number in range(block.start, block.end):
            line = lines[number]
            kept[number] = line if line[: block.indent].strip() else line[block.indent :]
    return "\n".join(kept) + "\n"


def _with_what_it_needs(lines: list[str], last: _Block, blocks: list[_Block], tree: ast.AST) -> str:
    """Add the earlier blocks that define names which the last one uses."""
    chosen, bound, used = [last], _bound(tree), _used(tree)
    for block in [b for b in blocks if b.end < last.start][::-1][:_MAX_CANDIDATES]:
        try:
            earlier = _parse(_only(lines, [block]))
        except BadSource:
            continue
        defined = _bound(earlier)
        if "ModelNew" not in defined and defined & (used - bound):
            chosen.append(block)
            bound, used = bound | defined, used | _used(earlier)
    code = _only(lines, chosen)
    _parse(code)
    return code


def _parse(code: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):  # CUDA in strings is full of odd escapes.
            compile(code, "solution.py", "exec", dont_inherit=True)
            return ast.parse(code)
    except SyntaxError as error:
        line = error.lineno or code.count("\n", 0, max(code.find("\0"), 0)) + 1
        cut_off = "unterminated" in error.msg or "never closed" in error.msg
        raise BadSource(
            "syntax_error",
            f"Syntax error at line {line}: {error.msg}.",
            "Close it, or send the whole file if it was cut off."
            if cut_off
            else "Send Python, with CUDA or C++ in strings passed to load_inline.",
            line,
        ) from None
    except ValueError as error:
        raise BadSource("syntax_error", f"Not Python: {error}.", "Send a text file.") from None
    except (RecursionError, MemoryError):
        message = "The source is nested more deeply than Python can parse."
        raise BadSource("syntax_error", message, "Split the expression.") from None


def _bound(tree: ast.AST) -> set[str]:
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef | ast.FunctionDef):
            names.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.split(".")[0])
        elif isinstance(node, ast.arg):
            names.add(node.arg)
    return names


def _used(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} - set(dir(builtins))


def _require_model_new(tree: ast.Module) -> None:
    nodes = list(ast.walk(tree))
    by_name = any(isinstance(n, ast.Constant) and n.value == "ModelNew" for n in nodes)
    if by_name or "ModelNew" in _bound(tree):
        return
    classes = [node for node in nodes if isinstance(node, ast.ClassDef)]
    if not classes:
        raise BadSource(
            "no_model_new",
            "The source defines no class ModelNew." if tree.body else "The source is empty.",
            "Define `class ModelNew(nn.Module)` with the arguments of the problem's Model.",
        )
    last = classes[-1]
    raise BadSource(
        "no_model_new",
        f"The source defines no class ModelNew; line {last.lineno} defines {last.name}.",
        f"Rename {last.name} to ModelNew.",
        last.lineno,
    )
