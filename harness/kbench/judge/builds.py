"""A solution's builds: those that its text foretells start at once, and all run side by side."""

import os
import shutil
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from kbench import build
from kbench.errors import MissingBackEnd
from kbench.judge import headers
from kbench.judge.failure import Failed, error
from kbench.schema import text
from kbench.schema.request import Options
from kbench.schema.verdict import Build, Feedback
from kbench.wire import Message

MOST_BUILDS = 32
BUILD_LIMIT_S = 900  # For all the builds of one solution.
_MOST_FORETOLD = 8
DEFAULT_ARCH = "9.0"  # What is compiled for where there is no card.


class Builds:
    def __init__(self, source: str, options: Options, arch: str | None, libraries: Path) -> None:
        """`arch` is None without a card. The solution's runner can read the folder `libraries`."""
        self._source, self._options, self._libraries = source, options, libraries
        self.arch = arch
        self._pool = ThreadPoolExecutor(max(min(len(os.sched_getaffinity(0)) // 2, 8), 2))
        self._started: dict[tuple[str, str | None], Future[build.BuildResult]] = {}
        self._foretold = build.predict(source)[:_MOST_FORETOLD]
        self._asked: list[str] = []
        self._waited = 0.0
        self.records: list[Build] = []
        self.errors: list[Feedback] = []
        self.log = ""
        self.withheld = False  # Whether a CUDA extension was built but, with no card, not loaded.
        for spec in self._foretold:
            if not spec.needs_cuda or arch or options.mode == "compile":
                self._start(spec)

    @property
    def pending(self) -> bool:
        return not all(future.done() for future in self._started.values())

    def await_all(self) -> None:
        for future in self._started.values():
            future.exception()

    def parse(self, claim: object) -> build.BuildSpec:
        try:
            if len(self._asked) >= MOST_BUILDS:
                raise ValueError(f"it is one of more than {MOST_BUILDS}")
            return build.BuildSpec.from_json(claim)
        except ValueError as problem:
            message = f"The solution asked for a build that is refused: {problem}."
            hint = "Build each extension once, at import, from a few source strings."
            raise Failed("rejected", error("build_refused", message, hint)) from None

    def is_ready(self, spec: build.BuildSpec) -> bool:
        return self._start(spec).done()

    def answer(self, spec: build.BuildSpec) -> Message:
        """Wait for the build, and say what the runner is to load."""
        start = time.monotonic()
        result = self._start(spec).result()
        self._waited += time.monotonic() - start
        if spec.identity not in self._asked:
            self._record(spec, result)
        self._asked.append(spec.identity)
        if result.timed_out or self._waited > BUILD_LIMIT_S:
            message = f"Building '{spec.name}' did not finish within {BUILD_LIMIT_S} s."
            hint = "Unroll less, and instantiate fewer templates."
            raise Failed("timeout", error("build_timeout", message, hint))
        if not result.ok:
            return {"failure": f"Error building extension '{spec.name}': {self.errors[-1].message}"}
        if result.library is None or (spec.needs_cuda and self._options.mode == "compile"):
            self.withheld = True
            return {"library": None}
        return {"library": str(self._publish(result.library, spec.identity))}

    def answer_the_rest(self) -> None:
        """Finish the foretold builds that the solution has not got round to asking for."""
        for spec in self._foretold:
            if spec.identity not in self._asked:
                self.answer(spec)

    def _start(self, spec: build.BuildSpec) -> Future[build.BuildResult]:
        if spec.needs_cuda and not self.arch and self._options.mode != "compile":
            raise MissingBackEnd(
                f"The extension '{text.printable(spec.name)}' needs a GPU, but it was run "
                "on the CPU. Run it on a machine with a CUDA card, or use --compile-only."
            )
        key = (spec.identity, self.arch)
        if key not in self._started:
            self._started[key] = self._pool.submit(self._build, spec, self.arch)
        return self._started[key]

    def _build(self, spec: build.BuildSpec, arch: str | None) -> build.BuildResult:
        if not self._options.stock_build:
            headers.await_precompiled(sandboxed=self._options.sandbox)
        return build.build(
            spec,
            arch=(arch or DEFAULT_ARCH) if spec.needs_cuda else None,
            link=bool(arch) or not spec.needs_cuda,
            stock=self._options.stock_build,
            sandboxed=self._options.sandbox,
            timeout=BUILD_LIMIT_S,
        )

    def _record(self, spec: build.BuildSpec, result: build.BuildResult) -> None:
        self.records.append(
            Build(
                name=text.printable(spec.name[:100]),
                ok=result.ok,
                path=result.path,
                reason=text.printable(result.reason),
                cached=result.cached,
                seconds=round(result.seconds, 3),
            )
        )
        self.log += result.log
        if not result.ok:
            found = build.diagnostics(result, spec, self._source)
            for line, message, excerpt in [(d.line, d.message, d.excerpt) for d in found] or [
                (None, result.log[-1000:] or "The build failed.", "")
            ]:
                hint = f"Fix the source of the extension '{self.records[-1].name}'."
                self.errors.append(error("compile_error", message, hint, line))
                self.errors[-1].excerpt = text.printable(excerpt[:1000])

    def _publish(self, library: Path, identity: str) -> Path:
        target = self._libraries / identity[:16] / library.name
        if not target.exists():
            target.parent.mkdir(exist_ok=True)
            target.parent.chmod(0o755)
            shutil.copyfile(library, target)
            target.chmod(0o755)
        return target
