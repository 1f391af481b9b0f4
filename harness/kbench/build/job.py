"""What the steps of one build share."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kbench.build import resources
from kbench.build.flags import Flags
from kbench.build.machine import Machine
from kbench.build.messages import Error, errors_in
from kbench.build.spec import BuildSpec
from kbench.build.workspace import Workspace

_ASKS_FOR_REPORT = re.compile(r"(^|[=,])(-v|--verbose)\b|res(ource)?-usage")


@dataclass(frozen=True)
class Outcome:
    """Of one step. A failure that is not `final` leaves the decision to a slower route."""

    ok: bool
    log: str = ""
    errors: tuple[Error, ...] = ()
    final: bool = False
    kernels: tuple[resources.KernelResources, ...] = ()

    @property
    def summary(self) -> str:
        return self.errors[0].text[:120] if self.errors else "a compiler failed"


@dataclass(frozen=True)
class Job:
    spec: BuildSpec
    machine: Machine
    flags: Flags
    workspace: Workspace

    @property
    def prepared(self) -> list[Path]:
        """Further folders that the compilers read."""
        return []

    @property
    def link_support(self) -> tuple[list[str], list[str]]:
        """For units that are not exact: the linker's further objects, and flags for libraries."""
        return [], []

    def run(self, argv: Sequence[str], product: str, final: bool = False) -> Outcome:
        ok, log = self.workspace.run(argv, product, read=self.prepared)
        kernels = resources.kernels_in(log, self.flags.arch) if self.flags.arch else ()
        if not any(map(_ASKS_FOR_REPORT.search, self.flags.nvcc_extra)):
            log = resources.without_report(log)
        return Outcome(True, log, kernels=kernels) if ok else self.failure(log, final)

    def failure(self, log: str, final: bool) -> Outcome:
        errors = errors_in(log, {file.name for file in self.spec.files})
        for error in errors:
            if error.missing_header and self.spec.with_cuda:
                self.machine.require_header(error.missing_header)
        return Outcome(False, log, tuple(errors), final)

    def line(self, error: Error) -> str:
        """The line that an error is about."""
        name, number = error.place or ("", 0)
        texts = [file.text for file in self.spec.files if file.name == name]
        return "".join(texts[0].split("\n")[number - 1 : number]) if texts else ""

    def demangle(self, symbols: Sequence[str]) -> list[str]:
        listing = self.workspace.write(f"symbols-{abs(hash(tuple(symbols)))}", "\n".join(symbols))
        output = f"{Path(listing).name}.txt"
        self.run(["sh", "-c", 'c++filt <"$0" >"$2"', listing], output)
        return self.workspace.read(output).decode(errors="replace").splitlines() or list(symbols)
