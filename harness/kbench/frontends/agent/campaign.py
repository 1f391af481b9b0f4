"""One agent on a set of problems."""

import fnmatch
from collections.abc import Iterator

from kbench.errors import KbenchError, UsageError
from kbench.formats import catalog
from kbench.frontends.agent.endpoint import EndpointError, TooLong
from kbench.frontends.agent.loop import Agent
from kbench.frontends.agent.trajectory import Trajectory
from kbench.schema.problem import Problem


def select(words: list[str]) -> list[Problem]:
    """The problems with these names or paths, or whose names fit these patterns."""
    found: dict[str, Problem] = {}
    for word in words:
        if "*" not in word:
            problems = [catalog.load(word)]
        elif not (problems := [*map(catalog.by_name, fnmatch.filter(catalog.names(), word))]):
            raise UsageError(f"No problem's name fits {word!r}. `kbench problems` lists them.")
        for problem in problems:
            if found.setdefault(problem.name, problem) != problem:
                raise UsageError(f"Two different problems are named {problem.name}.")
    return list(found.values())


def solve_all(
    agent: Agent, problems: list[Problem]
) -> Iterator[tuple[Problem, Trajectory | KbenchError]]:
    """Each problem's ending, as it comes. One's fault spares the rest; the endpoint's raises."""
    with agent.executor as executor:
        for problem, ending in executor.map(agent.solve, problems):
            if isinstance(ending, EndpointError) and not isinstance(ending, TooLong):
                raise ending
            yield problem, ending
