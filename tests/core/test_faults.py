"""Whatever goes wrong, the message is true, nothing is left over, and the next run is unharmed."""

import errno
import functools
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from judging import eventually, judge, problem, request, solution, words
from kbench import Problem, errors, evaluate
from kbench.client import launcher
from kbench.storage import store
from kbench.storage.locks import Lock

PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
# The solution names its process, so that the test can find it.
HANG = """
open("/proc/self/comm", "w").write("{name}")
while True:
    pass
"""


@pytest.fixture
def name():
    return f"kb{os.urandom(5).hex()}"


@pytest.fixture(autouse=True)
def next_run_is_unharmed(request):
    yield
    assert judge(device="cuda" if request.node.get_closest_marker("gpu") else "cpu").ok


def named(name):
    for file in Path("/proc").glob("[0-9]*/comm"):
        try:
            if file.read_text().strip() == name:
                return int(file.parent.name)
        except OSError:
            continue
    return None


def gone(*pids):
    return eventually(lambda: not any(Path(f"/proc/{pid}/fd/0").exists() for pid in pids))


def hanging(name, **arguments):
    pool = ThreadPoolExecutor(1)
    future = pool.submit(evaluate, request(solution(HANG.format(name=name))), **arguments)
    return future, eventually(lambda: named(name), 60)


def test_a_killed_worker(name):
    future, worker = hanging(name)
    os.kill(worker, signal.SIGKILL)
    assert "SIGKILL" in words(future.result())
    assert "from outside" in words(future.result())


def test_cancelling(name):
    cancel = threading.Event()
    future, worker = hanging(name, cancel=cancel)
    cancel.set()
    with pytest.raises(errors.Cancelled):
        future.result()
    assert gone(worker)


@pytest.mark.parametrize("warm", ["--warm", "--no-warm"])
def test_control_c(name, warm, tmp_path):
    (tmp_path / "s.py").write_text(solution(HANG.format(name=name)))
    (tmp_path / "p.py").write_text(problem().source)
    command = [sys.executable, "-m", "kbench", "submit", "s.py", "-p", "p.py", "--device", "cpu"]
    # A job in a shell's background inherits SIGINT as ignored, which a terminal's does not.
    as_in_a_terminal = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(
        [*command, warm], cwd=tmp_path, stderr=subprocess.PIPE, preexec_fn=as_in_a_terminal
    ) as client:
        worker = eventually(lambda: named(name), 60)
        client.send_signal(signal.SIGINT)
        assert b"Traceback" not in client.stderr.read()
    assert client.returncode == 130
    assert gone(worker)


def test_a_full_disk_leaves_no_half_run(tmp_path, monkeypatch):
    verdict = judge()

    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(errors.MachineError, match="No space left"):
        store.save(verdict, "", tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_timeout_leaves_no_process(name):
    assert judge(solution(HANG.format(name=name)), timeout=1).status == "timeout"
    assert named(name) is None


def test_a_hang_under_the_profiler_alone_does_not_fail_a_solution():
    forward = "while torch.autograd._profiler_enabled():\n    pass\nreturn x.relu()"
    verdict = judge(solution(forward), mode="full", timeout=5)
    assert (verdict.status, verdict.ranked) == ("passed", False)
    assert "the profiled call did not end" in words(verdict)


def test_the_reference_does_not_use_up_the_timeout():
    slow = problem("time.sleep(0.3)\nreturn x.relu()", prelude="import time")
    assert judge(against=slow, timeout=1.5).ok


def test_a_flood_of_output_is_rejected():
    verdict = judge(solution("while True:\n    print('x' * 100000)"))
    assert verdict.status == "rejected"
    assert "printed output" in words(verdict)
    assert len(verdict.log) < 40000


def test_a_crash_names_its_signal_and_line():
    verdict = judge(solution("ctypes.string_at(0)", prelude="import ctypes"))
    assert "SIGSEGV" in verdict.summary
    assert "string_at" in verdict.feedback[0].excerpt


@pytest.mark.parametrize(
    ("faulty", "message"),
    [
        (problem("raise ValueError('bad reference')"), "bad reference"),
        (problem(inputs="1 / 0"), "ZeroDivisionError"),
        (problem(prelude="import no_such_module"), "no_such_module"),
        (problem("return 'text'"), "cannot be compared"),
        (problem("return x + torch.tensor(list(os.urandom(64)))", prelude="import os"), "random"),
        (Problem(name="test", source="x = 1"), "defines no Model"),
    ],
)
def test_a_faulty_problem_is_no_verdict(faulty, message):
    with pytest.raises(errors.ProblemError, match=message):
        judge(against=faulty)


@pytest.mark.parametrize(
    "source",
    [
        solution("return x.cuda().relu()"),
        solution(
            prelude="from torch.utils.cpp_extension import load_inline\n"
            "load_inline('k', 'void f();', '__global__ void k() {} void f() {}', functions=['f'])"
        ),
    ],
)
def test_a_solution_that_needs_a_card_is_no_verdict_on_the_cpu(source):
    with pytest.raises(errors.MachineError, match="needs a GPU"):
        judge(source)


def test_a_lock_is_exclusive_and_dies_with_its_owner(tmp_path, monkeypatch):
    monkeypatch.setenv("KBENCH_LOCKS", str(tmp_path))
    hold = "from kbench.storage.locks import *; Lock('cpu', '0').try_acquire()\n"
    hold += "print(flush=True); input()"
    lock = Lock("cpu", "0")
    with subprocess.Popen([sys.executable, "-c", hold], **PIPES) as owner:
        owner.stdout.readline()
        assert not lock.try_acquire()
        owner.kill()
    assert lock.try_acquire()
    monkeypatch.undo()


FAULTY_KERNELS = '''
from torch.utils.cpp_extension import load_inline
CUDA = """
__global__ void wild(float* x) { x[1ll << 40] = 1; }
__global__ void endless(volatile float* x) { while (x[0] == x[0]) {} }
void launch(torch::Tensor x, bool hang) {
  if (hang) endless<<<1, 1>>>(x.data_ptr<float>()); else wild<<<1, 1>>>(x.data_ptr<float>());
}
"""
HOST = "void launch(torch::Tensor x, bool hang);"
kernels = load_inline("faulty", HOST, CUDA, functions=["launch"])
def by_judge():
    import traceback
    return any(getattr(f.f_locals.get("command"), "flag", 0) for f, _ in traceback.walk_stack(None))
'''


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("forward", "status", "message"),
    [
        ("kernels.launch(x, False)", "runtime_error", "illegal memory access"),
        ("kernels.launch(x, True)", "timeout", "never ends"),
        ("torch.empty(1 << 40, device='cuda')", "runtime_error", "out of memory"),
        # These wait for a round that the judge's clock times, in which the judge waits on the card.
        ("by_judge() and kernels.launch(x, True)", "timeout", "never ends"),
        ("by_judge() and kernels.launch(x, False)", "runtime_error", "illegal"),
    ],
)
def test_a_fault_on_the_card(forward, status, message):
    source = solution(f"{forward}\nreturn x.relu()", prelude=FAULTY_KERNELS)
    verdict = judge(source, device="cuda", mode="full", timeout=2)
    assert verdict.status == status
    assert message in words(verdict)


@pytest.mark.gpu
def test_the_judges_clock_sees_the_worker_after_a_copy_as_long_as_a_time_slice():
    """An empty round is two context switches, which it misses if they happen before it starts."""
    inputs = [f"torch.randn({rows}, 1 << 14)" for rows in (64, 20_000, 32_000)]
    verdicts = [judge(against=problem(inputs=x), device="cuda", mode="full") for x in inputs]
    small, *large = (verdict.timings[0].empty_round_us for verdict in verdicts)
    assert min(large) > small / 2


@pytest.mark.gpu
def test_a_problem_is_judged_in_little_more_memory_than_its_reference_needs():
    launcher.stop()  # An idle judge would give up its memory, and so leave more room.
    hog = (
        "import torch; x = torch.empty(torch.cuda.mem_get_info()[0] - (7 << 30), "
        "dtype=torch.uint8, device='cuda'); print(flush=True); input()"
    )
    against = problem(inputs="torch.randn(1 << 14, 1 << 14)")  # 1 GiB in, and 1 GiB out.
    with subprocess.Popen([sys.executable, "-c", hog], **PIPES) as other:
        other.stdout.readline()
        try:
            verdict = judge(against=against, device="cuda", stock_only=True)
        finally:
            other.kill()
    assert verdict.ok
    assert "lean" in [item.code for item in verdict.feedback]
