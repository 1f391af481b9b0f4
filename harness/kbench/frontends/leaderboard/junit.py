"""JUnit XML: a suite for each board, one for what was not judged, and one for the gate."""

import re
from typing import Literal, NamedTuple
from xml.etree import ElementTree

from kbench.frontends.leaderboard import figures
from kbench.frontends.leaderboard.schema import Change, Entry, Leaderboard

_NOT_IN_XML = re.compile("[\ufffe\uffff]")


class _Case(NamedTuple):
    problem: str
    name: str
    kind: Literal["failure", "error", "skipped"] | None
    message: str


def render(board: Leaderboard) -> str:
    root = ElementTree.Element("testsuites", name="kbench")
    if board.gate:
        _suite(root, "gate", [_of_change(change) for change in board.gate.changes])
    for one in board.boards:
        name = ", ".join([one.contest.problem, *figures.conditions(one.contest)])
        _suite(root, name, [_of_entry(one.contest.problem, entry) for entry in one.entries])
    if board.not_judged:
        cases = [
            _Case(n.problem, n.name, "error" if n.exit_code else "skipped", n.reason)
            for n in board.not_judged
        ]
        _suite(root, "not judged", cases)
    ElementTree.indent(root)
    return _NOT_IN_XML.sub("\ufffd", ElementTree.tostring(root, "unicode")) + "\n"


def _of_change(change: Change) -> _Case:
    message = f"{change.outcome}: {change.detail}".removesuffix(": ")
    if change.outcome == "elsewhere":
        return _Case(change.problem, change.name, "skipped", message)
    return _Case(change.problem, change.name, "failure" if change.fails else None, message)


def _of_entry(problem: str, entry: Entry) -> _Case:
    name = f"{entry.run}/{entry.name}" if entry.run else entry.name
    if entry.status != "passed":
        return _Case(problem, name, "failure", f"{entry.status}: {entry.reason}")
    standing = f"rank {entry.rank}" if entry.ranked else f"unranked: {entry.reason}"
    return _Case(problem, name, None, f"{figures.times(entry.speedup)}, {standing}")


def _suite(root: ElementTree.Element, name: str, cases: list[_Case]) -> None:
    suite = ElementTree.SubElement(root, "testsuite", name=name, tests=str(len(cases)))
    for attribute, kind in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(attribute, str(sum(case.kind == kind for case in cases)))
    for case in cases:
        element = ElementTree.SubElement(suite, "testcase", classname=case.problem, name=case.name)
        if case.kind:
            ElementTree.SubElement(element, case.kind, message=case.message)
        else:
            ElementTree.SubElement(element, "system-out").text = case.message
