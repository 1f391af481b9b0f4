"""Compile host code: against the light header if it can be, else against all of torch's."""

import re
from dataclasses import replace

from kbench.build.fast.cxx.light import lighten, operator_headers
from kbench.build.fast.cxx.source import Source
from kbench.build.fast.cxx.tokens import Unreadable, apply
from kbench.build.fast.flags import configures_headers, precompiled_level, without_defaults
from kbench.build.fast.job import FastJob
from kbench.build.fast.prelude import LIGHT_FLAGS, NATIVE
from kbench.build.job import Outcome

NOTHING = "nothing"  # as a product: only look for errors
_MOST_ERRORS = "-fmax-errors=8"
# An error that may only mean that the light header lacks something.
_LACKING = re.compile(r"kbench|incomplete type|(member of|in namespace) '(torch|at|c10|std|py)")


def light_text(job: FastJob, text: str) -> str:
    """The text with only those headers of torch that it needs. Raises Unreadable."""
    source = Source(text)
    lightening = lighten(source, job.machine.is_operator)
    headers = [*lightening.headers, *operator_headers(source, job.machine.is_operator)]
    return includes(*headers) + apply(text, lightening.edits)


def includes(*headers: str) -> str:
    return "".join(f"#include <{header}>\n" for header in headers)


def compile_light(job: FastJob, name: str, text: str, extra: list[str], product: str) -> Outcome:
    extra = without_defaults(job, extra)
    if any(flag.startswith("-Werror") for flag in extra):
        raise Unreadable("it makes warnings errors")
    before, header = [f"-I{NATIVE}"], str(NATIVE / "kbench/light.h")
    if job.light and not configures_headers(extra):
        before += job.light.search_first
        header = job.light.header(precompiled_level(extra))
    # Read again, since the prepared header knows nothing of NDEBUG.
    path = job.workspace.write(f"light-{name}.cpp", includes("assert.h") + text)
    own = [*LIGHT_FLAGS, "-w", "-Wno-psabi", _MOST_ERRORS, "-pipe", "-include", header]
    return job.run([*job.flags.cxx(extra, before), *own, path, _stage(product)], product)


def compile_full(job: FastJob, name: str, text: str, extra: list[str], product: str) -> Outcome:
    """Compile with torch/extension.h first. It stops at the first error, which GCC finds early."""
    extra = without_defaults(job, extra)
    plain = [flag for flag in extra if not flag.startswith("-O")]
    path = job.workspace.write(f"full-{name}.cpp", text)

    def attempt(flags: list[str], product: str) -> Outcome:
        ready = job.full and precompiled_level(flags) == "-O0" and not configures_headers(flags)
        header = str(job.full) if ready else "torch/extension.h"
        own = [f"-I{NATIVE}", "-Wfatal-errors", "-include", header]
        return job.run([*job.flags.cxx(flags), *own, path, _stage(product)], product)

    # Only -O0 is precompiled. That does for code that launches kernels, but not for code that
    # is itself the kernel, which gets a quick look for errors first.
    if job.spec.with_cuda or plain == extra:
        return attempt(plain, product)
    look = attempt(plain, NOTHING) if job.full else Outcome(True)
    return attempt(extra, product) if look.ok else look


def fuller_report(confirmed: Outcome, light: Outcome | None) -> Outcome:
    """The light attempt's log has notes and further errors. Use it as far as it can be trusted."""
    if not light or not light.errors or not confirmed.errors:
        return confirmed
    first = light.errors[0]
    if (first.place, first.text) != (confirmed.errors[0].place, confirmed.errors[0].text):
        return confirmed
    doubtful = (error.start for error in light.errors[1:] if _LACKING.search(error.text))
    return replace(confirmed, log="\n".join(light.log.split("\n")[: next(doubtful, None)]))


def _stage(product: str) -> str:
    return "-fsyntax-only" if product == NOTHING else "-S" if product.endswith(".s") else "-c"
