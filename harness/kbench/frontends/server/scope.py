"""What the operator lets callers judge. Callers name registered problems: no path, no source."""

from dataclasses import dataclass, field
from typing import Any

from kbench.errors import KbenchError, UsageError
from kbench.formats import catalog
from kbench.schema.problem import Problem
from kbench.schema.request import Options, Request, checked


@dataclass(frozen=True)
class Scope:
    options: Options = field(default_factory=Options)
    bound: Problem | None = None
    """The only problem, if there is just one."""

    @classmethod
    def of(cls, problem: str | None, **options: Any) -> "Scope":
        """From the operator's own words, in which a problem may be a path."""
        return cls(checked(Options, **options), None if problem is None else catalog.load(problem))

    def problem(self, name: str | None) -> Problem:
        if self.bound and name not in (None, self.bound.name):
            raise UsageError(f"Only {self.bound.name} is judged here. Leave `problem` out.")
        if self.bound:
            return self.bound
        if name is None:
            raise UsageError("`problem` is missing. Name one of those that list_problems gives.")
        return catalog.by_name(name)

    def summaries(self) -> dict[str, str]:
        if self.bound:
            return {self.bound.name: self.bound.summary}
        found = {}
        for name in catalog.names():
            try:
                found[name] = catalog.by_name(name).summary
            except KbenchError:
                found[name] = "This problem is faulty."
        return found

    def request(self, source: str, problem: Problem | None, **choices: Any) -> Request:
        """`choices` are the caller's name and options. Without `problem`, the source tells it."""
        if choices.get("timeout", 0) > self.options.timeout:
            raise UsageError(f"The timeout can be at most {self.options.timeout:g} s here.")
        if self.options.device not in ("auto", choices.get("device", self.options.device)):
            raise UsageError(f"Only the device {self.options.device} is served here.")
        return Request.from_text(source, problem, **self.options.model_dump() | choices)
