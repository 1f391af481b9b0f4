"""A builder: the process that takes the code out of one submission, and has it compiled.

It runs none of that code. The builds that the text foretells start at once, all side by side.
It is apart from the judge because reading hostile text can take seconds of Python's time.
"""

import os
import shutil
import socket
import subprocess
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from kbench import build, quotas
from kbench.build import crash, variants
from kbench.build.machine import machine
from kbench.errors import MachineError, MissingBackEnd
from kbench.formats import replies, submission
from kbench.protocol import session
from kbench.protocol.channel import Channel, Message
from kbench.schema import packed, text
from kbench.schema.feedback import Failed, error
from kbench.schema.options import Options
from kbench.schema.solution import Solution
from kbench.schema.verdict import Build, CompiledKernel, Status
from kbench.storage.paths import make_folder, python_command

_POLL_S = 0.1
MAX_BUILDS = 32
BUILD_LIMIT_S = 900  # For all the builds of one solution.
MAX_FORETOLD = 8
CRASH_BUILD_LIMIT_S = 20
DEFAULT_ARCH = "9.0"  # What is compiled for where there is no card.
MAX_KERNELS = 1000
_COMMANDS = (
    session.Extract,
    session.AwaitBuilds,
    session.BuildExtension,
    session.StartVariants,
    session.Places,
    session.LocateCrash,
)


def serve(connection: socket.socket) -> None:
    """Until the judge hangs up. The compilers end with this process."""
    os.sched_setaffinity(0, quotas.compilers_cores())
    channel, builds = Channel(connection), None
    threading.Thread(target=lambda: channel.hung_up(None) and os._exit(0), daemon=True).start()
    while True:
        command = channel.expect(*_COMMANDS)
        reply: Message
        try:
            if isinstance(command, session.Extract):
                solution = _extract(command.source, command.function)
                target = packed.header_of(command.source).architecture
                builds = Builds(solution, command.options, command.arch, target)
                reply = session.Extracted(solution=solution, building=builds.pending)
            elif isinstance(command, session.AwaitBuilds) and builds:
                reply = builds.await_foretold(record=command.record)
            elif isinstance(command, session.BuildExtension) and builds:
                reply = builds.answer(builds.parse(command.spec), command.folder, command.variant)
            elif isinstance(command, session.StartVariants) and builds:
                reply = builds.start_variants(command.variants)
            elif isinstance(command, session.Places) and builds:
                specs = list(builds.recorded.values())
                places = [variants.locate(place, specs, solution) for place in command.places]
                reply = session.Places(places=places)
            elif isinstance(command, session.LocateCrash) and builds:
                reply = session.Located(line=builds.crashed_line(command.output))
        except Failed as failed:
            so_far = builds.so_far if builds else session.Builds()
            reply = session.Refused(status=failed.status, feedback=failed.feedback, builds=so_far)
        except Exception as fault:
            reply = session.Fault.of(fault)
        channel.post(reply)


def _extract(submitted: str, function: str | None) -> Solution:
    try:
        return submission.solution(submitted, function)
    except replies.BadSource as bad:
        status: Status = "rejected" if bad.code == "source_too_large" else "invalid"
        raise Failed(status, error(bad.code, bad.message, bad.hint, bad.line)) from None


def _await_headers(*, sandboxed: bool) -> None:
    """Waiting for the light precompiled header is quicker than one build without it.

    Its maker is a process of its own, so the work is not lost when this evaluation ends.
    """
    if not all(build.headers_ready()):
        maker = subprocess.Popen(
            python_command(build.warm_up, None, sandboxed), start_new_session=True
        )
        while maker.poll() is None and not build.headers_ready()[0]:
            time.sleep(_POLL_S)


def _hand_over(built: Path, folder: Path) -> Path:
    library = folder / built.name
    if not library.exists():
        make_folder(folder)
        shutil.copyfile(built, library)
        library.chmod(0o755)
    return library


class Builds:
    def __init__(
        self, solution: Solution, options: Options, arch: str | None, target: str | None = None
    ) -> None:
        """`arch` is None without a card. `target` is what the solution says it was written for."""
        self._source, self._options, self.arch = solution.files[solution.main], options, arch
        self._files, self._target = solution.files, target
        self._pool = ThreadPoolExecutor(max(min(quotas.core_count() // 2, 8), 2))
        self._started: dict[str, Future[build.BuildResult]] = {}
        self._foretold = build.predict(self._source)[:MAX_FORETOLD]
        self._asked: list[str] = []
        self.recorded: dict[str, build.BuildSpec] = {}
        self._loaded: dict[str, tuple[build.BuildSpec, Path | None]] = {}  # By folder.
        self._waited = 0.0
        self.so_far = session.Builds()
        for spec in self._foretold:
            if not spec.needs_cuda or arch or options.mode == "compile":
                self._start(spec)

    @property
    def pending(self) -> bool:
        return not all(future.done() for future in self._started.values())

    def await_foretold(self, *, record: bool) -> session.Builds:
        """With `record`, those that the solution has not asked for count as if it had."""
        for future in self._started.values():
            future.exception()
        if record:
            for spec in self._foretold:
                if spec.identity not in self._asked:
                    self.answer(spec, None)
        return self.so_far

    def parse(self, claim: object) -> build.BuildSpec:
        try:
            if len(self._asked) >= MAX_BUILDS:
                raise ValueError(f"it is one of more than {MAX_BUILDS}")
            return build.BuildSpec.from_json(claim)
        except ValueError as problem:
            message = f"The solution asked for a build that is refused: {problem}."
            hint = "Build each extension once, at import, from a few source strings."
            raise Failed("rejected", error("build_refused", message, hint)) from None

    def start_variants(self, wanted: list[session.Variant]) -> session.Builds:
        for variant in wanted:
            for spec in self.recorded.values():
                self._start(variants.of(spec, variant))
        return self.so_far

    def answer(
        self, spec: build.BuildSpec, folder: Path | None, variant: session.Variant | None = None
    ) -> session.Builds:
        """Wait for the build, and put its library into `folder`. A variant leaves no record."""
        if variant and folder:
            return self._answer_tool(spec, folder, variant)
        start = time.monotonic()
        result = self._start(spec).result()
        self._waited += time.monotonic() - start
        if spec.needs_cuda and not result.ok and not result.timed_out:
            self._raise_if_the_machine_is_at_fault(spec)
        if spec.identity not in self._asked:
            self._record(spec, result)
        self._asked.append(spec.identity)
        if result.timed_out or self._waited > BUILD_LIMIT_S:
            message = f"Building '{spec.name}' did not finish within {BUILD_LIMIT_S} s."
            hint = "Unroll less, and instantiate fewer templates."
            raise Failed("timeout", error("build_timeout", message, hint))
        if not result.ok:
            failure = f"Error building extension '{spec.name}': {self.so_far.errors[-1].message}"
            return self.so_far.model_copy(update={"failure": failure})
        if (
            not folder
            or not result.library
            or (spec.needs_cuda and self._options.mode == "compile")
        ):
            self.so_far = self.so_far.model_copy(update={"built_not_loaded": True})
            return self.so_far
        library = _hand_over(result.library, folder / spec.identity[:16])
        self._loaded[library.parent.name] = (spec, result.library)
        if library not in self.so_far.libraries:
            self.so_far.libraries.append(library)
        return self.so_far.model_copy(update={"library": library})

    def _raise_if_the_machine_is_at_fault(self, failed: build.BuildSpec) -> None:
        remedy = "Install a CUDA toolkit that can, and set CUDA_HOME."
        if self.arch and (lack := machine().lacks_architecture(self.arch)):
            raise MachineError(f"{lack}. {remedy}")
        if not self._target or (capability := self._target.removesuffix("a")) == self.arch:
            return
        if lack := machine().lacks_architecture(capability):
            raise MissingBackEnd(f"{lack}, which this solution was written for. {remedy}")
        on_target = replace(failed, architectures=(self._target,))
        if self.arch and self._start(on_target).result().ok:
            raise MissingBackEnd(
                f"This solution was written for sm {self._target}. It compiles for that, but not "
                f"for this card, of sm {self.arch}. Judge it on a card of sm {capability}."
            )

    def _answer_tool(
        self, spec: build.BuildSpec, folder: Path, variant: session.Variant
    ) -> session.Builds:
        if spec.identity not in self.recorded:
            return self.so_far.model_copy(
                update={"failure": "It did not ask for this build before."}
            )
        result = self._start(variants.of(spec, variant)).result()
        if not result.library:
            failure = f"Error building extension '{spec.name}': {result.log[-300:]}"
            return self.so_far.model_copy(update={"failure": failure})
        library = _hand_over(result.library, folder / spec.identity[:16])
        return self.so_far.model_copy(update={"library": library})

    def crashed_line(self, output: str) -> int | None:
        report = crash.REPORT.search(output)
        spec, library = self._loaded.get(report[1] if report else "", (None, None))
        if not (report and spec and library):
            return None
        try:
            rebuilt = self._build(crash.with_lines(spec), self.arch, CRASH_BUILD_LIMIT_S).library
        except ValueError:  # It has as many flags as a build may have.
            return None
        if not rebuilt:
            return None
        place = (spec, (library, rebuilt), report[2].split(), self._source)
        return crash.line(*place, sandboxed=self._options.sandbox)

    def _start(self, spec: build.BuildSpec) -> Future[build.BuildResult]:
        if spec.needs_cuda and not self.arch and self._options.mode != "compile":
            raise MissingBackEnd(
                f"The extension '{text.printable(spec.name)}' needs a GPU, but it was run "
                "on the CPU. Run it on a machine with a CUDA card, or use --compile-only."
            )
        key = spec.identity
        if key not in self._started:
            self._started[key] = self._pool.submit(self._build, spec, self.arch)
        return self._started[key]

    def _build(
        self, spec: build.BuildSpec, arch: str | None, timeout: float = BUILD_LIMIT_S
    ) -> build.BuildResult:
        if not self._options.stock_build:
            _await_headers(sandboxed=self._options.sandbox)
        return build.build(
            spec,
            arch=(arch or DEFAULT_ARCH) if spec.needs_cuda else None,
            link=bool(arch) or not spec.needs_cuda,
            stock=self._options.stock_build,
            sandboxed=self._options.sandbox,
            timeout=timeout,
        )

    def _record(self, spec: build.BuildSpec, result: build.BuildResult) -> None:
        self.recorded[spec.identity] = spec
        for kernel in result.kernels[: MAX_KERNELS - len(self.so_far.kernels)]:
            self.so_far.kernels[kernel.name] = CompiledKernel(
                name=build.plain_name(kernel.name),
                registers=kernel.registers,
                local_bytes=kernel.stack_bytes,
                spill_bytes=kernel.spill_store_bytes,
                shared_bytes=kernel.shared_bytes,
            )
        self.so_far.records.append(
            Build(
                name=text.printable(spec.name[:100]),
                ok=result.ok,
                path=result.path,
                reason=text.printable(result.reason),
                cached=result.cached,
                seconds=round(result.seconds, 3),
            )
        )
        self.so_far = self.so_far.model_copy(update={"log": self.so_far.log + result.log})
        if not result.ok:
            hint = f"Fix the source of the extension '{self.so_far.records[-1].name}'."
            for found in build.diagnostics(result, spec, self._source, self._files):
                item = error("compile_error", found.message, hint, found.line)
                item.file, item.excerpt = found.file, text.printable(found.excerpt)
                self.so_far.errors.append(item)
