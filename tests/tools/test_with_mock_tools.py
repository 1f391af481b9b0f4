"""The way to a tool and back, on the CPU. The mock prints what the solution leaves for it."""

import os
import sys
from unittest import mock

import pytest
from judging import codes, judge, solution, words
from kbench import sandbox
from kbench.client import launcher
from kbench.frontends.server import reply
from kbench.judge import blame
from kbench.judge.diagnostics.bottleneck import METRICS
from kbench.judge.job import Results, Room
from kbench.judge.sharing.card import Visit
from kbench.storage import store

pytestmark = pytest.mark.skipif(
    "namespaces" not in sandbox.available_guards(), reason="the tools need namespaces"
)
MOCK = f"""#!/bin/sh
export MOCK=ncu
[ $# = 1 ] && exit 1  # It answers no question.
while [ "$1" != {sys.executable} ]; do
  case $1 in --tool) MOCK=$2;; --log-file) export LOG=$2;; --export) export REPORT=$2.ncu-rep;; esac
  shift
done
"$@"
echo '========= ERROR SUMMARY: 0 errors' >>$LOG
"""
PRELUDE = '''
import itertools, os, signal, time
KERNEL = """
__global__ void relu(float* x) {
  x[threadIdx.x + 1] = 0;
}"""
CALLS = itertools.count(1)
def under(tool, log=""):
    if os.environ.get("MOCK") == tool:
        with open(os.environ["LOG"], "a") as file:
            file.write(log)
        return True
'''
LINE = 7
FRAME = f"=========     at relu(float *)+0x70 in kbench_solution.py:{LINE}\n"
INVALID = f"========= Invalid __global__ write of size 4 bytes\n{FRAME}"
UNINITIALISED = f"========= Uninitialized __global__ memory read of size 4 bytes\n{FRAME}"


@pytest.fixture(scope="module", autouse=True)
def mocks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bin")
    for name in ("compute-sanitizer", "ncu"):
        (folder / name).write_text(MOCK)
        (folder / name).chmod(0o755)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
        yield folder
        launcher.stop()


def run(forward, **options):
    return judge(solution(forward, prelude=PRELUDE), **options)


def results(verdict):
    return {run.tool: run.result for run in verdict.tools}


def test_a_finding_fails_a_right_solution_and_a_harmless_read_does_not():
    forward = f"under('memcheck', {INVALID!r}), under('initcheck', {UNINITIALISED!r})"
    verdict = run(f"{forward}\nreturn x.relu()", sanitize=True, mode="full")
    assert (verdict.status, verdict.ranked, verdict.speedup) == ("incorrect", False, None)
    first = verdict.feedback[0]
    assert (first.code, first.line) == ("invalid_access", LINE)
    assert first.excerpt.strip() == "x[threadIdx.x + 1] = 0;"
    assert verdict.summary.startswith("memcheck, in `relu`: Invalid __global__ write")
    assert [f.level for f in verdict.feedback if f.code == "uninitialised_read"] == ["warning"]
    assert results(verdict) == {
        "memcheck": "failed",
        "initcheck": "passed",
        "racecheck": "not_run",
        "synccheck": "not_run",
    }


def test_a_tool_that_lacks_memory_says_so_and_starts_again_only_after_company():
    verdict = run("if under('memcheck'): raise MemoryError\nreturn x.relu()", sanitize=True)
    assert "Not run: memcheck, because too little memory was free." in words(verdict)
    job = mock.Mock(met_shortage=True, **{"card.turns.seat.evicted": False})
    for company, tools, room in [
        (True, verdict.tools, Room.ALONE),
        (False, verdict.tools, None),
        (True, [run for run in verdict.tools if run.tool != "memcheck"], None),
    ]:
        found = Results(Room.SHARED, visit=Visit(had_company=company), tools=tools)
        assert blame.more_room_for_tools(job, found) is room


@pytest.mark.parametrize("compiling_s", [0, 1.1])
def test_outputs_that_vary_call_the_tools_and_a_read_that_matters_fails(compiling_s):
    verdict = run(f"""
        under('initcheck', {UNINITIALISED!r})
        if (call := next(CALLS)) == 1:
            time.sleep({compiling_s})
        return x.relu() + torch.empty_like(x).nan_to_num(0).clamp(0, 9) + call / 100
    """)
    assert results(verdict).get("initcheck") == "failed", verdict.tools
    assert (verdict.status, codes(verdict)[:2]) == (
        "incorrect",
        ["uninitialised_read", "wrong_values"],
    )
    assert results(verdict)["memcheck"] == "passed"


def test_an_illegal_access_calls_memcheck_unless_that_is_switched_off():
    forward = f"""
        under('memcheck', {INVALID!r})
        raise RuntimeError('CUDA error: an illegal memory access was encountered')
    """
    verdict = run(forward)
    assert (verdict.status, verdict.feedback[0].line) == ("runtime_error", LINE)
    assert results(verdict) == {"memcheck": "failed"}
    assert run(forward, sanitize=False).tools == []


@pytest.mark.parametrize(
    ("error", "due"),
    [
        ("operation not supported on global/shared address space", {"memcheck"}),
        ("misaligned address", {"memcheck"}),
        ("hardware stack error", {"memcheck"}),
        ("invalid program counter", {"memcheck"}),
        ("unspecified launch failure", {"memcheck"}),
        ("CUDA_ERROR_INVALID_ADDRESS_SPACE", {"memcheck"}),
        ("an illegal instruction was encountered", {"memcheck", "synccheck"}),
        ("invalid configuration argument", set()),
    ],
)
def test_every_fault_of_a_running_kernel_calls_its_tools(error, due):
    assert results(run(f"raise RuntimeError('CUDA error: {error}')")).keys() == due


def test_an_illegal_instruction_is_not_blamed_on_an_index():
    report = INVALID.replace("Invalid __global__ write of size 4 bytes", "Illegal instruction")
    verdict = run(f"under('memcheck', {report!r})\nreturn x.relu()", sanitize=True)
    assert "Illegal instruction" in verdict.summary and "mask names" in verdict.feedback[0].hint


def test_steady_wrong_values_call_no_tool():
    verdict = run("return x.relu() + 1")
    assert (verdict.status, verdict.tools) == ("incorrect", [])


def test_a_tool_that_hangs_or_dies_is_not_run():
    forward = """
        under('memcheck') and time.sleep(60)
        under('initcheck') and os.kill(os.getppid(), 9) is os._exit(1)
        return x.relu()
    """
    verdict = run(forward, sanitize=True, timeout=20)
    assert verdict.status == "correct" and set(results(verdict).values()) == {"not_run"}
    assert "memcheck, because it did not finish within 5 s" in words(verdict)
    assert "initcheck, because under the tool, its process ended" in words(verdict)


def test_counters_reach_the_run_folder_and_a_model_even_if_the_sanitizer_is_broken(mocks, tmp_path):
    (mocks / "compute-sanitizer").write_text("#!/bin/sh\necho ========= Device not supported\n")
    values = {"ns": "80,000", "dram": 90, "memory": 90, "compute": 20, "blocks": 4096, "sms": 132}
    head = ",".join(f'"{name}"' for name in ("Kernel Name", *map(METRICS.get, values)))
    table = f"{head}\n" + ",".join(f'"{cell}"' for cell in ("_Z4reluPf", *values.values())) + "\n"
    verdict = run(
        f"""
        if under('ncu', {table!r}):
            open(os.environ['REPORT'], 'wb').write(b'NVR\\0\\xff')
            if signal.getitimer(signal.ITIMER_REAL)[0]:  # Its time runs out at once.
                signal.raise_signal(signal.SIGALRM)
        return x.relu()
        """,
        ncu=True,
        sanitize=True,
    )
    (mocks / "compute-sanitizer").write_text(MOCK)
    assert verdict.ok and "because the tool says: Device not supported" in words(verdict)
    assert [(k.name, k.limit) for k in verdict.counters] == [("relu", "bandwidth")]
    assert "only the first launches" in verdict.tools[-1].note
    folder = store.save(verdict, "", tmp_path)
    assert (folder / store.NCU_REPORT).read_bytes() == b"NVR\0\xff"
    assert store.load(folder).counters == verdict.counters
    assert "relu: It is bound by memory bandwidth, at 90%" in reply.for_verdict(verdict).text


def test_a_solution_without_gpu_kernels_needs_no_tool():
    verdict = judge(sanitize=True, ncu=True)
    assert verdict.status == "correct" and "tool_not_run" not in codes(verdict)
    assert [run.result for run in verdict.tools] == ["not_run"] * 5


def test_a_fault_in_a_kernel_that_the_source_does_not_name_is_traced():
    report = INVALID.replace(FRAME, "=========     at main_kernel+0x70\n")
    forward = f"""
        under('memcheck', {report!r})
        raise RuntimeError('CUDA error: an illegal memory access was encountered')
    """
    verdict = judge(solution(forward, prelude=PRELUDE.replace("__global__", "")))
    assert results(verdict) == {"memcheck": "failed"}
    assert verdict.summary.startswith("memcheck, in `main_kernel`: Invalid __global__ write")
