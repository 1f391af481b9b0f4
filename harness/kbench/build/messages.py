"""The errors in the output of GCC, nvcc, ptxas and the linker."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field

_GCC = re.compile(r"(?P<file>[^\s:][^:]*):(?P<line>\d+):(?:\d+:)? +(?P<text>.*)")
_NVCC = re.compile(r"(?P<file>[^\s(][^(]*)\((?P<line>\d+)\): (?P<text>.*)")
_ERROR = re.compile(r"(?:fatal |catastrophic |internal compiler )?error(?: #[\d\w-]+)?: (.*)", re.I)
_UNPLACED = re.compile(
    r"(?:[\w/.+-]+: |<command-line>: )?(?:fatal )?error: (?!ld returned)(.*)"
    r"|(?:nvcc|ptxas|nvlink)\b.*?(?:error|fatal) +: (?!Ptx assembly aborted)(.*)"
    r"|.*?((?:multiple definition of|undefined reference to|cannot find|unrecognized option) .*)"
)
_CONTEXT = re.compile(r"(?:included from|^ +from) (?P<file>[^:]+):(?P<line>\d+)")
_NVCC_CONTEXT = re.compile(r" at line (?P<line>\d+) of (?P<file>\S+)")
_MISSING_HEADER = re.compile(r"(\S+): No such file or directory")
_LONGEST_LINE = 2000

Place = tuple[str, int]


@dataclass
class Error:
    text: str
    place: Place | None  # the nearest one in the solution's files
    direct: bool  # whether that is where the compiler put it, and not in a header it led to
    start: int  # the line of the log where it begins
    notes: list[str] = field(default_factory=list)

    @property
    def missing_header(self) -> str | None:
        match = _MISSING_HEADER.fullmatch(self.text)
        return match[1] if match else None

    @property
    def quoted(self) -> list[str]:
        return [a or b for a, b in re.findall(r"""'([^']*)'|"([^"]*)\"""", self.text)]


def errors_in(log: str, files: Collection[str]) -> list[Error]:
    errors: list[Error] = []
    context: Place | None = None  # GCC says how it got to a header before the error
    current: Error | None = None
    for number, line in enumerate(line[:_LONGEST_LINE] for line in log.split("\n")):
        located = _NVCC.fullmatch(line) or _GCC.fullmatch(line)
        found = located or _CONTEXT.search(line) or _NVCC_CONTEXT.search(line)
        place = (found["file"], int(found["line"])) if found and found["file"] in files else None
        text = located["text"] if located else ""
        if error := _ERROR.fullmatch(text):
            current = Error(error[1], place or context, place is not None, number)
            errors.append(current)
        elif text.startswith("warning"):
            current = None
        elif not located and line[:1].strip() and (error := _UNPLACED.fullmatch(line)):
            current = Error(next(filter(None, error.groups()), ""), None, False, number)
            errors.append(current)
        elif current and (text.startswith("note:") or (found and found.re is _NVCC_CONTEXT)):
            current.notes += [text.removeprefix("note:").strip()] if text else []
            if place and not current.direct and ("expansion" in text or not current.place):
                current.place = place
        elif place:
            context = place
    return errors
