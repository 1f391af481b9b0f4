"""One source file, compiled as torch compiles it."""

from kbench.build.job import Job, Outcome
from kbench.build.spec import SourceFile


class Unit:
    def __init__(self, job: Job, index: int, file: SourceFile) -> None:
        self.file = file
        self.outcome = Outcome(False)
        self.product = self._object = f"{index}.o"
        self.missing_names: frozenset[str] = frozenset()  # of definitions that were left out
        self._job = job
        self._cuda = file.is_cuda and job.spec.with_cuda

    @property
    def is_stock(self) -> bool:
        return True

    @property
    def exact(self) -> bool:
        """Whether the product links just as the stock build's does."""
        return True

    def advance(self) -> None:
        """Compile by the next route. The last one's failure is final."""
        self.outcome = self._stock()

    def retreat(self, why: str) -> None:
        """Give up a product that is not exact."""

    def describe(self) -> str:
        return "the stock build was asked for"

    def _stock(self) -> Outcome:
        flags = self._job.flags
        command = flags.nvcc() if self._cuda else flags.cxx(flags.cxx_extra)
        path = self._job.workspace.path(f"src/{self.file.name}")
        return self._job.run([*command, "-c", path], self._object, final=True)
