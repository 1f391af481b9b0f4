"""A long-lived judge: what it keeps, what it gives back, and what its neighbours cannot change."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from judging import eventually, judge, problem, request, solution
from kbench import errors, evaluate
from kbench.client import launcher
from kbench.daemon import identity
from kbench.devices.cards import Card
from kbench.devices.cuda.clock import CardClock
from kbench.frontends.executor import Executor
from kbench.judge import blame
from kbench.judge.clocks.agreement import Baseline, Samples
from kbench.judge.job import Results, Room
from kbench.judge.sharing import card as shared_card
from kbench.judge.sharing import turns
from kbench.judge.sharing.card import SharedCard, Visit
from kbench.judge.sharing.turns import Evicted, Gate, Seat, Turns
from kbench.judge.timing import ahead
from kbench.judge.timing.measure import Measurement
from kbench.schema.problem import Shape
from kbench.storage import paths

NAMED = 'open("/proc/self/comm", "w").write("{}")'


@pytest.fixture(scope="module", autouse=True)
def own_daemon(tmp_path_factory):
    """These tests kill processes, so they share none with other tests."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KBENCH_LOCKS", str(tmp_path_factory.mktemp("locks")))
        yield
        launcher.stop()


def processes():
    """The daemon's descendants and itself, each with its parent."""
    found, mark = {}, identity.address().name.encode()
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if mark in (folder / "cmdline").read_bytes():
                found[int(folder.name)] = int(
                    (folder / "stat").read_text().rpartition(")")[2].split()[1]
                )
    return found


def all_named(name):
    found = []
    for pid in processes():
        with contextlib.suppress(OSError):
            if Path(f"/proc/{pid}/comm").read_text().strip() == name:
                found.append(pid)
    return found


def named(name):
    return next(iter(all_named(name)), None)


def daemon():
    found = processes()
    return next(pid for pid, parent in found.items() if parent not in found)


def a_judge():
    """Of the daemon's children, only a judge on the CPU keeps to one core."""
    root = daemon()
    ours = [pid for pid, parent in processes().items() if parent == root]
    return next(pid for pid in ours if len(os.sched_getaffinity(pid)) == 1)


def test_a_problem_is_prepared_once_and_each_solution_gets_a_new_process():
    against = problem(f"{NAMED.format('prepared')}\nreturn x.relu()")
    source = solution("assert vars(torch).setdefault('seen', self) is self\nreturn x.relu()")
    assert judge(source, against, card=0).ok
    first = named("prepared")
    assert judge(source, against, card=0).ok
    assert first and named("prepared") == first
    os.kill(first, signal.SIGKILL)
    assert eventually(lambda: not named("prepared"))
    assert judge(source, against, card=0).ok


def large(name):
    """Its buffers are given back when no evaluation needs them."""
    return problem(f"{NAMED.format(name)}\nreturn x[:64].relu()", "torch.ones(48 << 20)")


def shared_megabytes(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("RssShmem:")[2].split()[0]) / 1000


def test_a_large_problem_stays_prepared_after_its_client_has_left():
    workers = set()
    for _ in range(2):
        assert judge(solution("return x[:64].relu()"), large("large"), stock_only=True, card=0).ok
        workers.add(named("large"))
        assert eventually(lambda: shared_megabytes(named("large")) < 50)
    assert len(workers) == 1


def test_a_large_problem_is_given_back_after_a_solution_that_does_not_load():
    assert judge(solution(prelude="1 / 0"), large("unused"), card=0).status == "runtime_error"
    assert eventually(lambda: shared_megabytes(named("unused")) < 50)


def test_a_large_problem_is_given_back_after_a_cancelled_evaluation():
    hang, cancel = solution(f"{NAMED.format('hanging')}\nwhile True: pass"), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(evaluate, request(hang, large("cancelled"), card=0), cancel=cancel)
        try:
            assert eventually(lambda: named("hanging"), 90)
            assert shared_megabytes(named("cancelled")) > 150
        finally:
            cancel.set()
    assert eventually(lambda: not named("cancelled"))


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
@pytest.mark.parametrize("victim", [a_judge, daemon, None], ids=["judge", "daemon", "reference"])
def test_a_killed_process_loses_no_verdict(victim):
    name = os.urandom(6).hex()  # The last test's reference may still be ending.
    slow = problem(
        f"{NAMED.format(name)}\ntime.sleep(0.05)\nreturn x.relu()",
        prelude=f"import time  # {time.time()}",
    )
    launcher.stop()
    with Executor() as executor, ThreadPoolExecutor(6) as pool:
        futures = [pool.submit(executor.evaluate, request(against=slow, card=0)) for _ in range(6)]
        reference = eventually(lambda: named(name), 90)
        assert reference
        os.kill(victim() if victim else reference, signal.SIGKILL)
        assert not all(future.done() for future in futures), "the kill came too late"
        assert [future.result().status for future in futures] == ["correct"] * 6


def test_without_the_retry_a_killed_judge_is_no_verdict():
    launcher.stop()
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(
            evaluate, request(solution(f"{NAMED.format('hanging')}\nwhile True: pass"))
        )
        assert eventually(lambda: named("hanging"), 90)
        os.kill(a_judge(), signal.SIGKILL)
        with pytest.raises(errors.HarnessError, match="says nothing about the solution"):
            future.result()
    assert eventually(lambda: not named("hanging"))


def test_a_neighbour_is_stopped_during_timing():
    hang = solution(f"{NAMED.format('hanging')}\nwhile True: pass")
    slow_profile = "torch.autograd._profiler_enabled() and time.sleep(0.5)\nreturn x.relu()"
    timed = request(solution(slow_profile, prelude="import time"), card=0, mode="full")
    states, cancel = {}, threading.Event()

    def look(stage, _):
        states[stage] = Path(f"/proc/{neighbour}/stat").read_text().rpartition(")")[2].split()[0]

    with ThreadPoolExecutor(1) as pool:
        pool.submit(evaluate, request(hang, card=0), cancel=cancel)
        try:
            neighbour = eventually(lambda: named("hanging"), 90)
            assert evaluate(timed, progress=look).status == "passed"
        finally:
            cancel.set()
    assert (states["start"], states["profile"]) == ("R", "T")


def test_a_timeout_in_company_counts_only_after_a_run_alone():
    def loads(_):
        stages, hang = [], request(solution("while True: pass"), card=0, timeout=2)
        assert evaluate(hang, progress=lambda stage, _: stages.append(stage)).status == "timeout"
        return stages.count("check")

    assert judge(card=0).ok
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(loads, range(2))) == [2, 2]


def test_stop_leaves_no_process():
    assert judge().ok and processes()
    assert launcher.stop()
    assert eventually(lambda: not processes(), 5)


def test_a_relative_cache_lies_in_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KBENCH_CACHE", "cache")
    monkeypatch.setenv("KBENCH_LOCKS", "locks")
    env = identity.environment()
    assert (env["KBENCH_CACHE"], env["KBENCH_LOCKS"]) == (f"{tmp_path}/cache", f"{tmp_path}/locks")


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_jobs_with_other_cores_or_cards_never_share_a_daemon():
    def address(core, **env):
        program = f"import os; os.sched_setaffinity(0, [{core}])\n"
        program += "from kbench.daemon.identity import address; print(address())"
        return subprocess.check_output([sys.executable, "-c", program], env=os.environ | env)

    first, second = sorted(os.sched_getaffinity(0))[:2]
    others = [
        address(second),
        address(first, CUDA_VISIBLE_DEVICES="1"),
        address(first, CUDA_DEVICE_ORDER="PCI_BUS_ID"),
    ]
    assert address(first) == address(first) and len({address(first), *others}) == 4


class Process(SimpleNamespace):
    __hash__ = object.__hash__
    __eq__ = object.__eq__
    killed = False
    pause = resume = lambda self: None

    def kill(self):
        self.killed = True


def seat():
    return Seat(lambda: False, contextlib.nullcontext)


def test_every_name_of_an_interpreter_finds_the_same_daemon(tmp_path, monkeypatch):
    address = identity.address()
    (tmp_path / "python").symlink_to(sys.executable)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    assert identity.address() == address
    monkeypatch.setattr(sys, "prefix", str(tmp_path))  # Another virtual environment.
    assert identity.address() != address


def test_a_new_interpreter_gets_this_kbench_even_if_another_is_installed(tmp_path, monkeypatch):
    (package := tmp_path / "kbench").mkdir()
    (package / "__init__.py").write_text("def main(): print('this one')")
    monkeypatch.setattr(paths, "PACKAGE", package)
    assert subprocess.check_output(paths.python_command("kbench:main")) == b"this one\n"


def test_only_one_without_rivals_polls_for_replies():
    card, inside, leave = Turns(spin_s=1), threading.Event(), threading.Event()

    def other():
        with card.seated(seat()), card.waiting():
            inside.set()
            leave.wait()

    with card.seated(seat()), ThreadPoolExecutor() as pool:
        seen = [card.spin_s]
        pool.submit(other)
        inside.wait()
        seen.append(card.spin_s)
        with card.alone(lambda: True, own_solution_too=False):
            seen.append(card.spin_s)
        leave.set()
    assert seen == [1, 0, 1]


def test_no_two_are_timed_at_once_and_none_is_busy_meanwhile():
    card, busy, owners, seen = Turns(), set(), set(), []
    memory, held = Gate(card, 10), []

    def evaluation(number):
        with card.seated(seat()), memory.hold(3):
            held.append(number)
            for _ in range(20):
                busy.add(number)
                time.sleep(0.0005)
                seen.append((len(owners), 0, len(held)))
                busy.remove(number)
                with card.alone(lambda: True, own_solution_too=False):
                    owners.add(number)
                    time.sleep(0.0005)
                    seen.append((len(owners) - 1, len(busy), len(held)))
                    owners.remove(number)
            held.remove(number)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(evaluation, range(8)))
    assert len(seen) == 320 and {counts[:2] for counts in seen} == {(0, 0)}
    assert max(counts[2] for counts in seen) == 3


def test_a_holder_grows_only_into_free_room_and_may_always_shrink():
    card = Turns()
    memory = Gate(card, 10)
    memory._held[seat()] = 4
    with card.seated(seat()), memory.hold(2):
        assert [memory.try_resize(amount) for amount in (7, 6)] == [False, True]
        memory._queue[seat()] = 1
        assert [memory.try_resize(amount) for amount in (3, 4)] == [True, False]


@pytest.mark.parametrize("one_stays", [False, True])
def test_small_ones_pass_a_large_one_only_while_it_is_kept_out_anyway(one_stays):
    card, inside, leave = Turns(), [], {}
    memory, tick = Gate(card, 10), mock.Mock()
    card.clock = lambda: tick.call_count

    def evaluation(name, amount):
        with card.seated(seat()), memory.hold(amount):
            inside.append(name)
            leave[name].wait()

    with ThreadPoolExecutor(4) as pool, contextlib.ExitStack() as finish:

        def ask(name, amount, waiting):
            leave[name] = threading.Event()
            finish.callback(leave[name].set)
            pool.submit(evaluation, name, amount)
            eventually(lambda: name in inside or len(memory._queue) > waiting)

        ask("first", 5, waiting=1)
        ask("large", 9, waiting=0)
        ask("small", 2, waiting=2)
        leave["first"].set()
        eventually(lambda: len(memory._held) == 1)
        ask("late", 2, waiting=1)
        if one_stays:
            eventually(lambda: tick() and "late" in inside)
            leave["late"].set()
        leave["small"].set()
        eventually(lambda: "large" in inside)
        assert inside == ["first", "small", *["late"] * one_stays, "large"]
    assert inside[-1] == ("large" if one_stays else "late")


def test_a_neighbour_whose_work_never_drains_is_evicted(monkeypatch):
    monkeypatch.setattr(turns, "_DRAIN_S", 0.05)
    card, endless, waiting = Turns(), Process(), threading.Event()

    def neighbour():
        with card.seated(seat()):
            card.seat.running.add(endless)
            with card.waiting():
                waiting.set()
                eventually(lambda: endless.killed)
                card.check()

    with ThreadPoolExecutor(1) as pool, card.seated(seat()):
        future = pool.submit(neighbour)
        waiting.wait()
        with card.alone(lambda: endless.killed, own_solution_too=False):
            assert endless.killed
        with card.waiting(), pytest.raises(Evicted):
            future.result()


def test_a_compiler_stands_still_during_a_timing_and_is_never_evicted(monkeypatch):
    monkeypatch.setattr(turns, "_MOMENT_S", 0.01)
    card, compiler, began, timed = Turns(), mock.Mock(), threading.Event(), threading.Event()

    def neighbour():
        with card.seated(seat()), card.compiling(compiler):
            began.set()
            timed.wait()
            card.check()

    with ThreadPoolExecutor(1) as pool, card.seated(seat()):
        future = pool.submit(neighbour)
        began.wait()
        with card.alone(lambda: False, own_solution_too=False):
            meanwhile = compiler.mock_calls[-1]
        timed.set()
        future.result()
    assert meanwhile == mock.call.pause() and compiler.mock_calls[-1] == mock.call.resume()


def test_another_program_on_the_card_evicts_nobody_once_it_is_known(monkeypatch):
    for name in ("_DRAIN_S", "_KILLED_S", "_MOMENT_S", "_FOREIGN_DRAIN_S"):
        monkeypatch.setattr(turns, name, 0.01)
    card, other = Turns(), seat()

    def time_beside(process, *, idle):
        other.solution = process
        with card.alone(lambda: idle, own_solution_too=False) as found:
            assert found == idle
        return process.killed

    card._seats.add(other)
    with card.seated(seat()):
        card.seat.solution = Process()  # While it lives, it may be the cause.
        assert time_beside(Process(), idle=False) and time_beside(Process(), idle=False)
        card.seat.solution = None
        assert time_beside(Process(), idle=False)
        assert not time_beside(Process(), idle=False) and not time_beside(Process(), idle=True)
        card._foreign_until = 0
        assert time_beside(Process(), idle=False)


@pytest.fixture
def company():
    cancel, hang = threading.Event(), solution(f"{NAMED.format('company')}\ntime.sleep(200)")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(evaluate, request(f"import time\n{hang}", card=0, timeout=200), cancel=cancel)
        try:
            assert eventually(lambda: named("company"), 90)
            yield
        finally:
            cancel.set()


def test_a_slow_reference_is_timed_once_and_every_answer_is_still_checked(company):
    slow = problem("time.sleep(0.03)\nreturn x.relu()", prelude="import time")
    timed = {"against": slow, "mode": "full", "card": 0}
    _, second, third = (judge(**timed).timings[0] for _ in range(3))
    claimed = [
        t.reference if t.clock == "stopwatch" else t.other_reference for t in (second, third)
    ]
    assert len(set(claimed[0].samples_us) & set(claimed[1].samples_us)) >= 8
    counting = {"prelude": "CALLS = []"}
    calls = judge(solution("CALLS.append(print())\nreturn x.relu()", **counting), slow).log.count(
        "\n"
    )
    late = f"CALLS.append(1)\nreturn x.relu() * (len(CALLS) != {calls + 7})"
    verdict = judge(solution(late, **counting), **timed)
    assert (verdict.status, verdict.stage) == ("incorrect", "time")


def test_those_that_wait_long_for_a_reference_get_their_own_for_as_long_as_they_last():
    mark = os.urandom(6).hex()
    forward = "time.sleep(0.15)\nreturn x.relu()"
    slow = problem(f"{NAMED.format(mark)}\n{forward}", prelude="import time")
    sources = [solution("return x.relu()")] * 2 + [solution("return x.relu().clamp(max=9)")]
    most = 0
    with ThreadPoolExecutor() as pool:
        verdicts = [pool.submit(judge, source, slow, card=0) for source in sources]
        while not all(verdict.done() for verdict in verdicts):
            most = max(most, len(all_named(mark)))
            time.sleep(0.05)
    assert [verdict.result().status for verdict in verdicts] == ["correct", "correct", "incorrect"]
    assert most > 1 and eventually(lambda: len(all_named(mark)) == 1)


def checked(call_bytes, others, footprint, baselines, stock_us=0):
    checks = mock.Mock(signed={}, call_bytes=call_bytes)
    checks.stock = dict.fromkeys(call_bytes, (SimpleNamespace(stopwatch_us=[stock_us]), None))
    checks.problem.configure_mock(footprint=footprint, baselines=baselines, sequence_length=0)
    checks.problem.problem.timed = [Shape(name=name) for name in call_bytes]
    checks.problem.setting.low_memory, checks.problem.card.unanswered = False, range(1 + others)
    return checks


@pytest.mark.parametrize(
    ("shapes", "others", "footprint", "answered"),
    [(12, 1, 0, 4), (12, 1, 20 << 30, 8), (4, 1, 0, 0), (12, 0, 0, 0)],
)
def test_the_small_ones_of_many_shapes_are_answered_ahead(shapes, others, footprint, answered):
    sizes = {str(n): 1 << 20 << n for n in reversed(range(shapes))}
    checks = checked(sizes, others, footprint, baselines={})
    assert ahead.answer(checks) == {}  # No shape's rounds are limited to those.
    asked = [(call.args[0].shape.name, call.args[1]) for call in checks.answer_ahead.call_args_list]
    assert asked == [(str(n), 7) for n in range(answered)]


@pytest.mark.parametrize(
    ("shapes", "ms", "rounds"), [(1, 10, None), (1, 50, 20), (4, 150, 12), (1, 900, 8), (16, 50, 8)]
)
def test_a_slow_reference_answers_as_many_rounds_ahead_as_are_timed(shapes, ms, rounds):
    sizes = {str(n): 1 for n in range(shapes)}
    known = Baseline(None, Samples([1e3 * ms], host=[None]), 0, 0, False)
    checks = checked(sizes, others=1, footprint=0, baselines=dict.fromkeys(sizes, known))
    assert ahead.answer(checks) == {name: rounds for name in sizes if rounds}


def test_a_reference_that_seems_slow_is_timed_before_it_answers_ahead(monkeypatch):
    def card_alone(problem, _):
        problem.baselines["0"] = Baseline(None, Samples([1e6], host=[None]), 0, 0, False)
        return contextlib.nullcontext()

    monkeypatch.setattr(ahead.baseline, "card_alone", card_alone)
    assert ahead.answer(checked({"0": 1}, 1, 0, baselines={}, stock_us=1e3)) == {}
    assert ahead.answer(checked({"0": 1}, 1, 0, baselines={}, stock_us=1e6)) == {"0": 8}


def test_a_kept_time_that_follows_the_values_is_of_several_draws(company):
    forward = "time.sleep(0.03 + 0.03 * float(x[0, 0].erf().abs()))\nreturn x.relu()"
    timed = {"against": problem(forward, prelude="import time"), "mode": "full", "card": 0}
    *_, last = (judge(**timed).timings[0] for _ in range(2))
    claimed = last.reference if last.clock == "stopwatch" else last.other_reference
    assert len({round(us, -3) for us in claimed.samples_us}) > 2


@pytest.mark.parametrize(
    ("now", "hosts", "shapes", "answered", "standing"),
    [
        (150, (None, 20), 1, False, "stands"),  # A busy host slows only the reference.
        (80, (None, 20), 1, False, "stands"),
        (60, (None, 20), 1, False, "too slow"),
        (100, (None, None), 16, False, "unused"),
        (100, (None, None), 1, True, "stands"),
        (103, (30, 20), 16, False, "stands"),
        (106, (30, 20), 16, False, "unused"),
        (98, (30, 20), 16, False, "unused"),
        (102, (30, 20), 4, False, "unused"),
    ],
)
def test_when_the_kept_time_of_a_reference_stands(now, hosts, shapes, answered, standing):
    known = Samples([100.0, 104.0], host=[hosts[0]] * 2)
    m = Measurement(
        None, Baseline(None, known, 0, 0, False), Samples([now]), Samples(host=hosts[1:])
    )
    m.take_kept_times(CardClock, shapes=shapes, ahead=answered)
    assert m.reference.stopwatch == (known.stopwatch if standing == "stands" else [now])
    assert (m.kept, m.baseline.disturbed) == (standing == "stands", standing == "too slow")


def test_a_kept_time_that_a_busy_host_raised_does_not_stand_by_its_best_sample():
    known = Samples([73.0] * 2 + [220.0] * 3, host=[30] * 2 + [None] * 3)
    m = Measurement(None, Baseline(None, known, 0, 0, False), Samples([73.0]), Samples(host=[20]))
    m.take_kept_times(CardClock, shapes=16, ahead=False)
    assert m.baseline.disturbed and not m.kept


@pytest.mark.parametrize("fails", [False, True])
def test_another_is_timed_while_the_card_is_lent(fails):
    card, timed = Turns(), threading.Event()

    def other():
        with card.seated(seat()), card.alone(lambda: True, own_solution_too=False):
            timed.set()

    with ThreadPoolExecutor(1) as pool, card.seated(seat()):
        with contextlib.suppress(KeyError), card.alone(lambda: True, own_solution_too=False):
            pool.submit(other)
            assert not timed.wait(0.05)
            with card.lent(lambda: True):
                with card.waiting():
                    assert timed.wait(20) and not card.has_card
                if fails:
                    raise KeyError
            assert card.has_card
        assert not card.has_card and not card._queue and card._busy == {card.seat}


def test_a_shortage_of_memory_in_company_is_first_met_by_trying_again():
    card = SimpleNamespace(
        turns=SimpleNamespace(seat=seat()), device=SimpleNamespace(is_accelerator=True)
    )
    job, rooms = SimpleNamespace(card=card, met_shortage=False), [Room.SHARED]
    while rooms[-1] is not None:
        found = Results(rooms[-1], visit=Visit(had_company=True))
        rooms.append(blame.more_room(job, found, MemoryError()))
    assert rooms == [Room.SHARED, Room.SHARED, Room.ALONE, Room.LOW_MEMORY, None]


def test_one_whose_problem_came_while_it_waited_holds_no_room_for_a_reference(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    card, counts = SharedCard(Card("cpu", "0", "test")), iter([2, 1])
    card._slots, card.total_bytes = Gate(card.turns, 3), 100

    def has_room_for_two():
        with card.turns.seated(seat()):
            return card._slots.has_room(2)

    with card.turns.seated(seat()), card.admit(alone=False, workers=lambda: next(counts)):
        assert ThreadPoolExecutor(1).submit(has_room_for_two).result()


def test_nobody_joins_others_on_a_card_that_is_nearly_full(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # As the device does, but only for this test.
    monkeypatch.setattr(shared_card, "_FULL_POLL_S", 0.001)
    card, free = SharedCard(Card("cpu", "0", "test")), [5, 10, 50]
    card.total_bytes = 100
    card.device = SimpleNamespace(is_accelerator=True, memory=lambda: (free.pop(0), 100))
    with card.turns.seated(seat()):
        card._await_free_memory()
        assert len(free) == 3
        card._visits.add(Visit())
        card._await_free_memory()
        assert not free
