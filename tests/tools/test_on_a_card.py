"""The real tools."""

import pytest
from judging import judge
from tools import planted, slow

pytestmark = pytest.mark.gpu


def results(verdict):
    return {run.tool: run.result for run in verdict.tools}


@pytest.mark.parametrize("name", planted.FAULTS)
def test_a_planted_fault_is_traced_to_its_line(name):
    tool, source = planted.FAULTS[name]
    asked = None if name in planted.FOUND_UNASKED else True
    verdict = judge(source, planted.CENTRE, device="cuda", sanitize=asked)
    assert not verdict.ok and results(verdict).get(tool) == "failed", verdict.tools
    found = next(item for item in verdict.feedback if item.message.startswith(tool))
    assert (found.level, found.line) == ("error", planted.marked_line(source))
    assert "`centre`" in found.message


@pytest.mark.parametrize("name", planted.SOUND)
def test_a_sound_solution_is_not_failed(name):
    verdict = judge(planted.SOUND[name], planted.CENTRE, device="cuda", sanitize=True)
    assert verdict.status == "correct", verdict.feedback
    assert results(verdict)["memcheck"] == results(verdict)["initcheck"] == "passed"
    assert [(k.name, k.registers > 0) for k in verdict.compiled] == [("centre", True)]


def test_each_slow_kernel_gets_its_reason():
    verdict = judge(slow.SOLUTION, slow.COPY, device="cuda", ncu=True)
    assert {k.name: k.limit for k in verdict.counters} == {name: name for name in slow.REASONS}
    assert verdict.ncu_report.startswith(b"NVR")
    assert [k.name for k in verdict.compiled if k.spill_bytes] == ["spills"]
