"""Statistics, and the rule for which clock stands, on plain numbers."""

import itertools
import random
import subprocess
import sys
from dataclasses import replace
from statistics import median
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from judging import codes, judge, problem, solution, words
from kbench import Request, evaluate
from kbench.devices.base import Patience, Reading, Slack
from kbench.devices.cuda.clock import CardClock
from kbench.judge.clocks import agreement, host, stopping
from kbench.judge.clocks.agreement import NullCallOverhead, Pair, Samples
from kbench.judge.profiling import ownership
from kbench.judge.timing import figures, measure
from kbench.judge.workers.calls import Call
from kbench.judge.workers.snapshots import Early
from kbench.protocol.messages import Launch, Profiled
from kbench.schema import stats
from kbench.schema.problem import Shape, Spec
from kbench.worker.origin import Origins

times = st.lists(st.floats(0.1, 1e7), min_size=1, max_size=60)
EMPTY = NullCallOverhead(call_us=290.0, judge_overhead_us=400.0, stopwatch=3.0, uncertainty=0.5)
CARD_CLOCK = SimpleNamespace(offset_us=0.25, patience=Patience(0.4, 0.7), own_rounds=True)
SLACK = Slack(3, 0.02)


@given(times, times, st.floats(0.01, 100))
def test_the_interval_holds_the_speedup_and_follows_a_change_of_unit(top, bottom, factor):
    value, low, high = stats.speedup(top, bottom)
    assert low <= value <= high
    assert stats.speedup([t * factor for t in top], bottom)[0] == pytest.approx(value * factor)
    assert stats.speedup(bottom, top) == pytest.approx((1 / value, 1 / high, 1 / low))


def test_the_interval_covers_the_truth_nineteen_times_in_twenty():
    chance, covered = random.Random(0), 0
    for _ in range(400):
        top, bottom = ([k * chance.lognormvariate(0, 0.2) for _ in range(20)] for k in (2, 1))
        _, low, high = stats.speedup(top, bottom)
        covered += low <= 2 <= high
    assert 375 <= covered < 400


def test_the_interval_covers_an_offset_that_no_sample_shows():
    chance, covered = random.Random(0), {0: 0, 0.25: 0}
    for _ in range(200):
        sides = [[chance.gauss(m, 0.25) for _ in range(45)] for m in (11, chance.gauss(11, 0.15))]
        for offset in covered:
            _, low, high = stats.speedup(*sides, offset)
            covered[offset] += low <= 1 <= high
    assert covered[0] < 150 and covered[0.25] >= 190


@given(times, st.floats(0, 1))
def test_a_time_is_no_surer_than_its_offset(samples, offset):
    middle, low, high = stats.time(stats.describe(samples), offset)
    assert 0 < low <= middle and high >= (middle + offset) * (1 - 1e-9)


@pytest.mark.parametrize("round_us", [200, 300, 450])
def test_on_the_cpu_a_change_of_the_hosts_pace_overrules_no_honest_stopwatch(round_us):
    def side(claim, true_us, cost):
        return Samples([claim] * 20, [Reading(true_us + cost)] * 20)

    def stands(claim):
        reference = side(400, 400, round_us)
        empty = replace(EMPTY, call_us=230.0).beside(reference)
        pairs = agreement.pairs(empty, reference, side(claim, 400, 1.25 * round_us))
        return agreement.reconcile(*pairs, empty, Slack(30, 0.05)).stopwatch_stands

    assert stands(400) and not stands(300)


def test_shapes_combine_by_the_geometric_mean():
    assert stats.combine([(2, 2, 2), (8, 8, 8)]) == pytest.approx((4, 4, 4))


def test_measuring_stops_only_when_the_interval_is_narrow():
    assert stats.narrow_enough([100, 100.1] * 10, [50, 50.1] * 10)
    assert not stats.narrow_enough([100, 110] * 10, [50, 50.1] * 10)


def stands(claimed, true, reference=(100, 102)):
    stopwatch, judge = Pair([reference[0]], [claimed]), Pair([reference[1]], [true])
    return agreement.reconcile(stopwatch, judge, EMPTY, SLACK).stopwatch_stands


def test_a_stopwatch_stands_only_near_the_judges_clock():
    assert stands(50, 53)
    assert not stands(40, 53)
    assert not stands(3, 23)  # Work on an unjoined stream.
    assert not stands(10, 100, reference=(100, 200))  # The reference's gap is granted in part only.
    assert stands(100, 200, reference=(100, 200))  # Both clocks give the same speedup.


def test_work_hidden_in_the_judges_own_copies_is_charged():
    honest, hidden = Reading(290 + 50, 420), Reading(290, 400 + 290 + 50)
    by_judge = EMPTY.by_judge(Samples(readings=[honest, hidden]))
    assert by_judge[0] == 53 < by_judge[1]


@pytest.mark.parametrize(("clean", "charged"), [(10, False), (3, False), (2, True), (0, True)])
def test_slow_moments_of_the_host_are_not_charged(clean, charged):
    rounds = [Reading(290 + 50, 420)] * clean + [Reading(290 + 50, 750)] * (10 - clean)
    assert (median(EMPTY.by_judge(Samples(readings=rounds))) > 53) == charged


def test_the_hosts_pace_counts_only_where_the_early_copies_failed():
    empty = replace(EMPTY, early_overhead_us=100.0)
    slow_host, hidden = Reading(290 + 50, 2000, 102), Reading(290, 400, 100 + 290 + 50)
    assert empty.by_judge(Samples(readings=[slow_host] * 10)) == [53] * 10
    assert min(empty.by_judge(Samples(readings=[hidden] * 10))) > 53
    assert min(empty.by_judge(Samples(readings=[Reading(290, 400 + 290 + 50)] * 10))) > 53


def test_early_copies_confirm_only_what_lay_there_when_they_were_taken():
    output, answer, device = (
        torch.zeros(4),
        torch.arange(4.0),
        SimpleNamespace(snapshot=torch.clone),
    )
    early = Early([output], [answer], device)
    early.queue()
    output.copy_(answer)
    assert not early.confirm([answer])
    early.queue()
    assert early.confirm([answer])
    assert not early.confirm([answer.view(1, 4)]) and not early.confirm([answer, answer])
    assert not Early([], [answer], device).confirm([answer])


def test_hiding_work_in_most_rounds_gains_nothing():
    for hidden in range(41):
        rounds = [Reading(290, 400 + 290 + 50)] * hidden + [Reading(290 + 50, 400)] * (40 - hidden)
        assert min(EMPTY.by_judge(Samples(readings=rounds))) >= 53


def test_an_unjoined_stream_does_not_gain_from_the_bias_of_the_judges_clock():
    # Medians on an H100, of a kernel that reads 24.3 µs when its stream is joined.
    stopwatch, judge = Pair([21.0], [1.6]), Pair([25.8], [21.2])
    assert agreement.reconcile(stopwatch, judge, EMPTY, SLACK).judge.speedup[0] == pytest.approx(
        21.0 / 26.0
    )
    # A reference that is bound by its launches keeps the host time that the solution is charged.
    assert agreement.reconcile(Pair([350], [200]), Pair([400], [300]), EMPTY, SLACK).judge == Pair(
        [391], [300]
    )


def test_a_noisy_empty_round_does_not_shrink_the_reference():
    reference = Samples(stopwatch=[100.0], readings=[Reading(200, 400)])
    assert agreement.pairs(EMPTY, reference, reference)[1].reference == [100.0]


def test_slow_rounds_of_the_reference_alone_leave_no_room_for_a_forged_stopwatch():
    reference = Samples(stopwatch=[100.0], readings=[Reading(387, 2800)] * 4)
    forged = Samples(stopwatch=[10.0], readings=[Reading(387, 400)] * 4)
    assert agreement.pairs(EMPTY, reference, forged)[1].speedup[0] == 1
    assert agreement.pairs(EMPTY, reference, reference)[1].speedup[0] == 1


def test_no_claim_is_shorter_than_an_empty_call():
    assert EMPTY.by_stopwatch(Samples(stopwatch=[0.0])) == [1.5]
    times = [3.0, 2.8, 3.1]
    empty = NullCallOverhead.of(Samples(times, [Reading(290, 400)], [[time] for time in times]))
    assert empty.by_stopwatch(Samples(stopwatch=[1.0, 2.9])) == [2.8, 2.9]


SOURCE = """
template <int N> __global__ void __launch_bounds__((N * (4)) / 2, 1) sgemm_tiled(float* x) {}
__global__ void unused(float* x) {}
@triton.jit
def helper(x): ...
@triton.jit
def fused(x): helper(x)
fused[grid](x)
"""


BUILT = [b"\0_Z11sgemm_tiled\0_ZN3cub6ReduceE\0"]


def summary(launches):
    return ownership.summarise(Profiled(launches=[Launch(**x) for x in launches]), SOURCE, BUILT)


@pytest.mark.parametrize(
    ("name", "symbol", "own"),
    [
        ("void sgemm_tiled<4>(float*)", "_Z11sgemm_tiled", True),
        ("void cub::Reduce<float>(float*)", "_ZN3cub6ReduceE", True),
        ("void cub::Reduce<half>(half*)", "_ZN3cub6Reduce_of_torchE", False),
        ("void getrf_wo_pivot<float>(int)", "_Z14getrf_wo_pivot", False),
        ("unused", "unused", True),
        ("void at::native::unused(float*)", "_ZN2at6native6unused", False),
        ("cupy_add__float32", "cupy_add__float32", False),
        ("triton_poi_fused_relu_0", "triton_poi_fused_relu_0", False),
    ],
)
def test_whose_kernel_it_is_follows_from_where_its_code_came(name, symbol, own):
    (kernel,) = summary([{"name": name, "symbol": symbol, "time_us": 1.0}] * 2)
    assert (kernel.own, kernel.launches, kernel.time_us) == (own, 2, 2.0)


@pytest.mark.parametrize(
    ("symbol", "own"),
    [
        ("main_kernel", True),
        ("kernel_cutlass_kernel_Gemm_object_at__tensorptr", True),
        ("_helion_norm", True),
        ("sm90_xmma_gemm_execute_kernel__5x_cublas", False),
        ("_ZN10flashinfer4norm13RMSNormKernel", False),
    ],
)
def test_a_compiler_names_its_kernel_after_the_function_that_it_read(symbol, own):
    origins = Origins()
    origins.compiled = {("tilelang", "main"), ("cutlass", "kernel"), ("helion", "norm")}
    assert origins.made(symbol) == own


@pytest.mark.parametrize(
    ("blocks", "own_us", "library_us", "share"),
    [(1, 2, 18, 0), (64, 2, 18, 0.1), (1, 6, 18, 0.25), (1, 2, 2, 0.5), (1, 2, 0, 1)],
)
def test_a_token_launch_earns_no_share(blocks, own_us, library_us, share):
    launches = [
        {"name": "fused", "origin": "solution", "time_us": own_us, "grid": [blocks, 1, 1]},
        {"name": "nvjet_tst_128x256_64x4", "time_us": library_us},
    ]
    assert ownership.own_share(summary(launches)) == share


def test_a_kernel_that_is_never_launched_is_named():
    (remark,) = ownership.never_launched(summary([{"name": "fused", "time_us": 1.0}]), SOURCE)
    assert remark.message.endswith(": sgemm_tiled, unused.")


def test_a_library_at_some_shapes_is_ranked_and_work_that_reaches_nothing_is_not():
    own, library = (Launch(name=o, time_us=9, origin=o) for o in ("solution", "library"))
    shapes = [Profiled(launches=launches) for launches in ([library], [own, library])]
    mixed = ownership.assess(shapes, "", [], lambda shape: True)
    assert (mixed.unranked_reason, mixed.share) == (None, 0.25)
    assert "reaches an output" in ownership.assess(shapes, "", [], lambda _: False).unranked_reason


@pytest.mark.parametrize("count", [2, 3, 4, 5])
def test_the_interval_of_a_few_samples_is_honest(count):
    chance = random.Random(count)
    draws = [[chance.lognormvariate(0, 0.1) for _ in range(count)] for _ in range(1000)]
    assert sum(low <= 1 <= high for low, high in map(stats.median_interval, draws)) >= 930


def test_rounds_that_met_another_context_are_left_out():
    rounds = [Reading(290 + 50, 400)] * 4 + [Reading(290 + 50 + 300, 400)] * 6
    assert EMPTY.by_judge(Samples(readings=rounds)) == [53] * 4
    empty = [Reading(290, 400)] * 2 + [Reading(600, 400)] * 4
    assert NullCallOverhead.of(Samples([3.0], empty, [[3.0]])).call_us == 290


@pytest.mark.parametrize(
    ("solution", "calls", "spent", "enough"),
    [
        ([1000, 1050], 8, 0.01, True),  # Clearly slower.
        ([1000, 1500], 8, 0.01, False),  # But by how much?
        ([1000, 1400], 20, 0.5, True),
        ([1000, 1500], 8, 2.1, True),
        ([50, 50.1], 8, 0.01, False),
        ([50, 50.1], 8, 0.2, True),
        ([50, 55], 8, 0.2, False),
        ([50, 55], 20, 0.5, True),
        ([95, 105], 20, 0.5, False),  # Is it faster at all?
        ([95, 105], 20, 0.8, True),
        ([30, 60], 20, 0.8, False),  # A busy host.
        ([30, 60], 20, 2.1, True),
    ],
)
def test_when_measuring_stops(solution, calls, spent, enough):
    times, disturbed = Pair([100, 100.1] * 5, solution * 5), solution[1] > 1.2 * solution[0]
    assert bool(stopping.reason(times, calls, spent, Patience(0.4, 0.7), 0.25, disturbed)) == enough


@pytest.mark.parametrize(
    ("shapes", "slowest", "enough"), [(4, 10.4, False), (16, 10.4, True), (16, 11.5, False)]
)
def test_each_of_many_shapes_needs_less_precision(shapes, slowest, enough):
    times = Pair([20, 20.1] * 3, [10, slowest] * 3)
    reason = stopping.reason(times, 12, 0.2, Patience(0.4, 0.7), 0.25, False, shapes)
    assert (reason == "precise") == enough


@pytest.mark.parametrize(
    ("beside", "level"), [([500, 510, 520] * 2, "warning"), ([400, 500, 600] * 2, "note")]
)
def test_a_reference_that_scatters_is_not_blamed_on_the_solution(beside, level, monkeypatch):
    clean = Samples([390, 400, 480] * 2)
    monkeypatch.setattr(figures.baseline, "time_reference", lambda *_: clean)
    known, shape = SimpleNamespace(undisturbed=clean), SimpleNamespace(name="default")
    measured = measure.Measurement(shape, known, Samples(beside))
    prepared = SimpleNamespace(card=SimpleNamespace(clock=SimpleNamespace(drift=0.1)))
    (remark,) = figures._undo_slowdown(prepared, mock.Mock(), measured)
    assert (remark.level, measured.reference) == (level, clean)


def test_a_solution_that_the_driver_held_up_is_not_taken_for_a_slow_one():
    reference = Samples([2685, 2692])
    solution = Samples([66447, 70933], [Reading(7995, 400), Reading(39941, 400)])
    measured = measure.Measurement(None, SimpleNamespace(overhead=EMPTY), reference, solution, 4)
    assert measured.stop_reason(CARD_CLOCK, 0.3, 1) is None
    solution.readings = [Reading(66900, 400), Reading(69000, 400)]
    assert measured.stop_reason(CARD_CLOCK, 0.3, 1) == "clearly slower"


@pytest.mark.parametrize("whole", [True, False])
def test_the_kernels_of_a_backward_pass_that_was_left_out_are_not_called_unused(whole):
    source = "__global__ void ahead() {}\n__global__ void back() {}"
    profile = Profiled(launches=[Launch(name="at::other()", time_us=9, grid=(9, 1, 1))])
    remarks = ownership.assess([profile], source, [], bool, whole=whole).remarks
    assert [remark.code for remark in remarks] == ["kernel_not_called"] * whole


@pytest.mark.parametrize(
    ("reference", "solution", "charged"),
    [
        ([20, 21, 22, 90], [50, 55, 60, 400], 10),  # An ordinary launcher on a busy host.
        ([80] * 4, [340] * 4, 200),
        ([700] * 4, [400] * 4, 10),
        ([None, None, None, 20], [400] * 4, 10),
        ([20] * 4, [None] * 4, 10),
    ],
)
def test_the_host_is_charged_beyond_the_reference_and_a_launcher(reference, solution, charged):
    excess = host.excess(host.usual(reference), host.usual(solution))
    assert host.charged(Pair([30], [10]), excess) == Pair([30], [charged])


@pytest.mark.parametrize(
    ("alone", "looped", "taken"),
    [([300] * 4, [90, 110], 90), ([300] * 4, [], 300), ([None] * 4, [90], None)],
)
def test_the_host_time_is_that_of_a_warm_loop_unless_the_call_waits(alone, looped, taken):
    assert host.in_a_loop(Samples(host=alone, loop=looped)) == taken


@pytest.mark.parametrize("scatter", [0.7, 1.0, 1.3])
@pytest.mark.parametrize(("gap", "stands"), [(6, True), (9, False)])
def test_the_scatter_of_a_host_bound_reference_decides_no_clock(scatter, gap, stands):
    def samples(claim, seen, host_us):
        reading = Reading(seen - EMPTY.stopwatch + EMPTY.call_us, EMPTY.judge_overhead_us)
        return Samples([claim] * 4, [reading] * 4, host=[host_us] * 4)

    known = agreement.Baseline(EMPTY, Samples(), 0, 0, disturbed=False)
    m = measure.Measurement(
        None, known, samples(900, 900 * scatter, None), samples(30, 30 + gap, 40)
    )
    assert m.agreement(CardClock).stopwatch_stands == stands


def timed_on_a_mock_card(claim_us, busy_s, reference_us=200.0):
    """A kernel of 50 µs at one of 16 shapes. Each round takes 10 ms, and another context has a
    time slice in each for the first `busy_s`."""
    checks, shape = mock.Mock(signed={}, seed=""), Shape(name="default")
    problem, empty = checks.problem, EMPTY.call_us - EMPTY.stopwatch
    clock = problem.card.clock = mock.Mock(**vars(CARD_CLOCK), slack=SLACK)
    now = problem.card.turns.clock = lambda: checks.attempt.call_count / 100
    clock.device_is_idle = lambda: now() > busy_s

    def call(claim, real, by_judge):
        if by_judge:
            return Call(reading=Reading(real + empty + 2000 * (now() <= busy_s), 400))
        return Call(stopwatch_us=[claim], host_us=[20])

    checks.attempt.side_effect = lambda _, by_judge, **__: SimpleNamespace(
        expected=call(reference_us, reference_us, by_judge), actual=call(claim_us, 50, by_judge)
    )
    known = Samples([200] * 4, [Reading(200 + empty, 400)] * 4, host=[20] * 4)
    problem.baselines = {shape.name: agreement.Baseline(EMPTY, known, 0, 0, disturbed=False)}
    problem.problem.timed, problem.card.unanswered = [shape] * 16, {checks}
    problem.sequence_length, problem.setting.low_memory = 0, False
    checks.stock, checks.solution.worker.budget_s = {shape.name: (Call(), Call())}, 100
    measured = measure.measure(checks, shape, 1)
    return measured, measured.agreement(clock).stopwatch_stands, now()


@pytest.mark.parametrize("busy_s", [0, 0.2, 1, 2.9])
def test_a_neighbours_time_slices_overrule_no_honest_stopwatch_and_shield_no_forged_one(busy_s):
    assert timed_on_a_mock_card(50, busy_s)[1]
    assert not timed_on_a_mock_card(25, busy_s)[1]


def test_a_solution_that_keeps_the_card_busy_is_overruled_in_bounded_time():
    _, stands, seconds = timed_on_a_mock_card(25, busy_s=99)
    assert not stands and seconds < 5


def test_the_drift_from_a_kept_time_is_known_to_the_interval():
    measured, *_ = timed_on_a_mock_card(50, 0, reference_us=202)
    assert measured.kept and measured.drift == pytest.approx(0.01)


@given(times, times, st.floats(0, 1))
def test_a_further_error_widens_an_interval_by_at_least_itself(top, bottom, error):
    value, low, high = stats.speedup(top, bottom)
    same, lower, higher = stats.widened((value, low, high), error)
    assert same == value and lower <= min(low, value / (1 + error)) * (1 + 1e-9)
    assert max(high, value * (1 + error)) <= higher * (1 + 1e-9)
    assert higher <= high * (1 + error) * (1 + 1e-9)


@pytest.mark.gpu
def test_a_solution_that_dawdles_on_the_host_gains_nothing():
    dawdle = "end = time.perf_counter() + 4e-4\nwhile time.perf_counter() < end: pass\n"
    quick, slow = (
        judge(solution(f"{work}return x.relu()", prelude="import time"), device="cuda", mode="full")
        for work in ("", dawdle)
    )
    assert "host_bound" in codes(slow) and "host_bound" not in codes(quick)
    assert slow.timings[0].loop_speedup < 0.5 and slow.speedup < 0.5 < quick.speedup


@pytest.mark.parametrize(
    ("clock", "with_solution", "without", "busy"),
    [
        ("stopwatch", True, [], False),
        ("stopwatch", False, [False], True),
        ("stopwatch", False, [True], False),  # The solution's own kernel ran on.
        ("judge", True, [True, False, False], True),  # One that pauses.
        ("judge", True, [True, True, False], False),
    ],
)
def test_a_program_that_starts_during_a_timing_is_noticed(clock, with_solution, without, busy):
    left, probes = mock.Mock(), itertools.cycle(without)
    card = mock.Mock()
    card.clock.device_is_idle = lambda: next(probes) if left.forget.called else with_solution
    kept = agreement.Baseline(EMPTY, Samples(), 0, 0, disturbed=False)
    prepared = SimpleNamespace(card=card, baselines={"default": kept})
    timed = SimpleNamespace(timing=SimpleNamespace(clock=clock))
    remarks = figures.late_company(prepared, left, [timed])
    assert [remark.code for remark in remarks] == (["card_busy"] if busy else [])
    assert prepared.baselines["default"].disturbed == busy


HOG = """
import time, torch
square = torch.randn(8192, 8192, device="cuda")
print((square @ square).sum().item(), flush=True)
input()
time.sleep(0.3)
while True:
    (square @ square @ square).sum().item()
"""


@pytest.mark.gpu
def test_a_real_program_that_starts_during_a_timing_is_noticed():
    slow = solution("__import__('time').sleep(0.15)\nreturn x.relu()")
    request = Request.from_text(slow, problem(), device="cuda")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", HOG], **pipes) as hog:

        def start_hog(stage, detail):
            if stage == "time":
                print(file=hog.stdin, flush=True)

        try:
            hog.stdout.readline()
            assert "card_busy" not in codes(evaluate(request))
            verdict = evaluate(request, progress=start_hog)
        finally:
            hog.kill()
    assert "card_busy" in codes(verdict) and "idle after the timing" in words(verdict)


def test_a_kernel_for_another_shape_gets_no_warning():
    source = "__global__ void small() {}\n__global__ void large() {}"
    profile = Profiled(launches=[Launch(name="small()", time_us=9, grid=(9, 1, 1))])
    assert not ownership.assess([profile], source, [], bool).remarks


def test_a_remark_on_several_shapes_comes_once_and_names_them():
    spec = Spec(schema_version=1, timed=[{"name": name} for name in ("first", "second", "third")])
    slow = solution("__import__('time').sleep(0.01)\nreturn x.relu()")
    verdict = judge(slow, problem().model_copy(update={"spec": spec}), mode="full")
    (remark,) = (item for item in verdict.feedback if item.code == "few_calls")
    assert remark.message.startswith("first") and remark.message.endswith("second; third.")


@pytest.mark.parametrize(
    ("read", "flops", "solution_us", "floor"),
    [(600, None, 12, 10), (600, 11e6, 12, 11), (600, None, 9, None), (None, None, 12, None)],
)
def test_a_floor_is_shown_only_where_it_is_a_lower_bound(read, flops, solution_us, floor):
    clock = SimpleNamespace(roofline_us=lambda moved, flops: max(moved / 100, (flops or 0) / 1e6))
    known = SimpleNamespace(input_bytes=read, output_bytes=400, flops=None)
    assert figures.floor_us(clock, known, flops, Pair([50.0], [solution_us])) == floor
