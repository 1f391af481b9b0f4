"""What the steps of one build share."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kbench.build.flags import Flags
from kbench.build.machine import Machine
from kbench.build.messages import Error, errors_in
from kbench.build.prelude import Light
from kbench.build.spec import BuildSpec
from kbench.build.workspace import Workspace


@dataclass(frozen=True)
class Outcome:
    """Of one step. A failure that is not `final` leaves the decision to a slower route."""

    ok: bool
    log: str = ""
    errors: tuple[Error, ...] = ()
    final: bool = False


@dataclass(frozen=True)
class Job:
    spec: BuildSpec
    machine: Machine
    flags: Flags
    workspace: Workspace
    light: Light | None
    full: Path | None

    def run(self, argv: Sequence[str], product: str, final: bool = False) -> Outcome:
        prepared = [self.light.folder] if self.light else []
        prepared += [self.full.parent] if self.full else []
        ok, log = self.workspace.run(argv, product, read=prepared)
        return Outcome(True, log) if ok else self.failure(log, final)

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
