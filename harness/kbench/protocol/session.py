"""The messages among kbench's trusted processes: client, daemon, judge and builder. No torch."""

import errno
import traceback
from pathlib import Path
from typing import Any, Literal

from kbench import errors
from kbench.protocol.channel import Message
from kbench.request import Request
from kbench.schema.options import Options
from kbench.schema.solution import Solution
from kbench.schema.verdict import Build, CompiledKernel, Feedback, Status, Verdict

# A client and the daemon. Workers are forked from the daemon, so nothing here may be secret.


class Hello(Message):
    """The daemon hands the connection to the judge of a card that fits."""

    device: Literal["auto", "cpu", "cuda"]
    card: int | None = None
    compile_only: bool
    problem: str  # Its hash, since a judge that has prepared it is the better choice.


class Stop(Message):
    pass


# A client and its judge.


class Access(Message):
    """What a problem may use of its user's machine."""

    data: dict[str, Path] = {}  # The files of its folder, by their relative paths.
    own: tuple[Path, ...] = ()  # Those files, and what its variables name.
    environment: dict[str, str] = {}
    models: tuple[Path, ...] = ()  # From a hub. A solution may use them too.
    hub_environment: dict[str, str] = {}
    stamp: str = ""  # Changes when a file in those folders does.
    packages: dict[str, Path] = {}  # That the user named, by the name of the file or folder.

    @property
    def shared(self) -> list[Path]:
        return [*self.models, *self.packages.values()]


class Accepted(Message):
    pass


class Submit(Message):
    request: Request
    access: Access
    audit_only: bool = False


class Progress(Message):
    stage: str
    detail: str = ""


class Judged(Message):
    verdict: Verdict
    ncu_report: str = ""  # In Base64.


class Audited(Message):
    findings: list[str]


class Fault(Message):
    """A `KbenchError`."""

    kind: str
    message: str

    @classmethod
    def of(cls, error: BaseException) -> "Fault":
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            error = errors.MachineError(
                f"The disk is full ({error.filename or 'temporary files'})."
            )
        elif not isinstance(error, errors.KbenchError):
            story = "".join(traceback.format_exception(error))[-3000:]
            error = errors.HarnessError(f"kbench failed:\n{story}")
        return cls(kind=type(error).__name__, message=str(error))

    def error(self) -> errors.KbenchError:
        return getattr(errors, self.kind)(self.message)


# The daemon and a judge. The descriptors that go with each are named.


class Serve(Message):
    """A client's connection."""


class Served(Message):
    pass


class SpawnWorker(Message):
    """The worker's end of its connection, then the two ends of its keeper."""

    guards: list[str]
    read: list[Path]
    gpu: bool
    rehearses: bool = False
    wrapper: list[str] = []  # A command that starts it as a program, in place of a fork.
    write: list[Path] = []


class SpawnBuilder(Message):
    """The builder's end of its connection."""


# A judge and a builder.

# For a tool: with line information; or also with kernels that run only a few of their blocks.
Variant = Literal["lines", "few_blocks"]


class Extract(Message):
    """Find the code in a submission, and start the builds that it foretells."""

    source: str
    options: Options
    arch: str | None = None
    function: str | None = None  # The entry point that the problem asks for.


class Extracted(Message):
    solution: Solution
    building: bool


class AwaitBuilds(Message):
    """Wait for the foretold builds. With `record`, count them as asked for."""

    record: bool = False


class StartVariants(Message):
    """Of the builds that were asked for. `AwaitBuilds` waits for them too."""

    variants: list[Variant]


class Place(Message):
    function: str = ""
    file: str = ""
    line: int = 0
    text: str = ""  # That line, if the file is the solution's.


class Places(Message):
    """As a tool names them. The answer has them in the solution's own files, where they are."""

    places: list[Place]


class BuildExtension(Message):
    spec: Any = None  # A claim of the worker's.
    folder: Path  # Which that worker can read.
    variant: Variant | None = None


class LocateCrash(Message):
    """`Located`."""

    output: str  # The end of what the solution's process printed.


class Located(Message):
    line: int | None = None


class Builds(Message):
    """What has been built so far, and the answer to a `BuildExtension`."""

    records: list[Build] = []
    errors: list[Feedback] = []
    log: str = ""
    libraries: list[Path] = []
    kernels: dict[str, CompiledKernel] = {}  # By their symbols.
    built_not_loaded: bool = False  # A CUDA extension, for want of a card.
    library: Path | None = None
    failure: str | None = None


class Refused(Message):
    """A `Failed`."""

    status: Status
    feedback: list[Feedback]
    builds: Builds
