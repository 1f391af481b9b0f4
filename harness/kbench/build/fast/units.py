"""The routes from one source file to something that can be linked, quickest first."""

from collections.abc import Iterator
from dataclasses import replace
from enum import Enum

from kbench.build.fast import blame, host
from kbench.build.fast.cxx.light import uses_torch
from kbench.build.fast.cxx.source import Source, flatten
from kbench.build.fast.cxx.tokens import Unreadable
from kbench.build.fast.halves import Halves, is_unknown_to_torch
from kbench.build.fast.job import FastJob
from kbench.build.fast.prelude import NATIVE
from kbench.build.job import Outcome
from kbench.build.spec import SourceFile
from kbench.build.units import Unit


class Route(Enum):
    PLAIN = "needs no header of torch"
    LIGHT = "light headers"
    SPLIT = "split, light headers"
    FULL = "precompiled headers"
    SPLIT_FULL = "split, all headers"
    LEAN = "unsplit, light headers"
    STOCK = "stock"


class FastUnit(Unit):
    _job: FastJob

    def __init__(self, job: FastJob, index: int, file: SourceFile) -> None:
        super().__init__(job, index, file)
        self.route = Route.STOCK
        self.why = ""  # it is not on the quickest route
        self._index = index
        self._attempts = self._fast_attempts()

    @property
    def is_stock(self) -> bool:
        return self.route is Route.STOCK

    @property
    def exact(self) -> bool:
        return self.route in (Route.STOCK, Route.PLAIN, Route.FULL)

    def advance(self) -> None:
        try:
            outcome = next(self._attempts, None)
        except Unreadable as reason:
            self.why, outcome = str(reason), None
        if outcome is None:
            self.route, self.product, self.missing_names = Route.STOCK, self._object, frozenset()
            outcome = self._stock()
        elif not outcome.ok and not outcome.final:
            self.why = self.why or f"a quicker route failed ({outcome.summary})"
        self.outcome = outcome

    def retreat(self, why: str) -> None:
        if not self.exact:
            self.why, self.outcome = why, Outcome(False)

    def describe(self) -> str:
        return f"{self.file.name}: {self.route.value}" + (f", as {self.why}" if self.why else "")

    def _fast_attempts(self) -> Iterator[Outcome]:
        spec = self._job.spec
        if not self._job.machine.is_gcc:
            raise Unreadable("the host's compiler is not GCC")
        files = {file.name: file.text for file in spec.files}
        source = Source(flatten(self.file.name, files, spec.include_paths))
        if not uses_torch(source):
            self.route = Route.PLAIN
            yield self._stock()
        elif self._cuda:
            yield from self._cuda_attempts(source)
        else:
            yield from self._cxx_attempts(source)

    def _cxx_attempts(self, source: Source) -> Iterator[Outcome]:
        job, name, extra = self._job, str(self._index), self._job.flags.cxx_extra
        light = None
        try:
            self.route = Route.LIGHT
            light = host.compile_light(
                job, name, host.light_text(job, source.text), extra, self._object
            )
            if light.ok:
                yield light
            else:
                self.why = f"the light header was not enough ({light.summary})"
        except Unreadable as reason:
            self.why = str(reason)
        # Only then is the precompiled header just what the file would have read.
        first = source.tokens[1:2]
        if any([i.token] == first and i.header == "torch/extension.h" for i in source.includes):
            self.route = Route.FULL if job.full else Route.STOCK
            full = host.compile_full(job, name, source.text, extra, self._object)
            if not full.ok and light and not light.ok:
                self.route, self.why = Route.LIGHT, ""
            yield replace(host.fuller_report(full, light), final=not full.ok)

    def _cuda_attempts(self, source: Source) -> Iterator[Outcome]:
        try:
            halves = Halves(self._job, source, self._index)
            outcome = halves.compile()
        except Unreadable as reason:
            self.why = str(reason)
        else:
            self.why = halves.all_headers if outcome.ok else ""
            self.route = Route.SPLIT_FULL if self.why else Route.SPLIT
            self.product, self.missing_names = halves.product, halves.missing_names
            yield outcome
        self.route, self.product, self.missing_names = Route.LEAN, self._object, frozenset()
        yield self._lean(source)

    def _lean(self, source: Source) -> Outcome:
        job = self._job
        binds = bool({"py", "pybind11", "PYBIND11_MODULE"} & source.words(source.code()))
        header = host.includes("kbench/light.h" if binds else "kbench/tensor.h")
        path = job.workspace.write(
            f"lean-{self._index}.cu", header + host.light_text(job, source.text)
        )
        outcome = job.run([*job.flags.nvcc(), f"-I{NATIVE}", "-c", path], self._object)
        if not outcome.errors:
            return outcome
        error = outcome.errors[0]
        if (
            error.direct
            and (name := blame.undefined_name(error))
            and "namespace" not in source.text
        ):
            given = "\n".join(i.token.text for i in source.includes if "/cuda/" in i.header)
            return replace(outcome, final=is_unknown_to_torch(job, str(self._index), name, given))
        final = error.direct and error.missing_header is not None
        return replace(
            outcome, final=final or blame.whole_file_error_is_authors(error, job.line(error))
        )
