"""Compiling ahead and tuning. On the CPU, Triton really compiles, and a stand-in launches."""

import contextlib
import math
import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from judging import codes, eventually, module, next_seed, request, solution, words
from kbench import Problem, evaluate
from kbench.client import launcher
from kbench.devices import cards
from kbench.worker import oversized, tuning

pytest.importorskip("triton")

H100 = {"name": "H100", "major": 9, "minor": 0, "multi_processor_count": 132, "warp_size": 32}
H100 |= {"shared_memory_per_block_optin": 232448, "regs_per_multiprocessor": 65536}
KERNEL = """
import time, triton, triton.language as tl
triton.knobs.compilation.listener = lambda cache_hit, **_: cache_hit or print("compiled late")

@triton.autotune([triton.Config({"BLOCK": 256}, num_warps=n) for n in (1, 2, 4)], key=["n"])
@triton.jit
def relu(x, y, n, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, tl.maximum(tl.load(x + at, at < n), 0), at < n)

def launch(x):
    y = torch.empty_like(x)
    relu[(triton.cdiv(x.numel(), 256),)](x, y, x.numel(), x.shape[1])
    print("chose", relu.best_config.num_warps)
    return y
"""
STAND_IN = """
from types import SimpleNamespace as Thing
from triton.backends.compiler import GPUTarget
now, on_launch, on_measure = [0.0], [], []

class Event:
    def __init__(self, **_): pass
    def record(self): self.at = now[0]
    def elapsed_time(self, end): return end.at - self.at

def launcher(source, facts):
    def run(*_):
        now[0] += 0.1 if facts.num_warps == 2 else 0.2
        for act in on_launch: act()
    return run

def buffer():
    print("measured")
    for act in on_measure: act()

if not torch.cuda.is_available():
    triton.runtime.driver.set_active(Thing(
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        launcher_cls=launcher,
        utils=Thing(
            load_binary=lambda *_: (1, 1, 32, 0, 1024),
            unload_module=lambda _: None,
            get_device_properties=lambda _: {"max_shared_mem": 1 << 17},
        ),
        get_device_interface=lambda: Thing(Event=Event, synchronize=lambda: None),
        get_empty_cache_for_benchmark=buffer,
        clear_cache=lambda _: None,
    ))
"""
LAUNCH = "y = launch(x)\nreturn y if x.is_cuda else x.relu()"


@pytest.fixture(scope="module", autouse=True)
def daemon_that_knows_a_card(tmp_path_factory):
    real = launcher.python_command
    card = f"import triton, kbench.devices.cpu as cpu; cpu.Cpu.properties = lambda _: {H100}; "

    def command(*arguments):
        *start, program = real(*arguments)
        return [*start, program.replace("from kbench", card + "from kbench")]

    with pytest.MonkeyPatch.context() as patch:
        if not cards.gpus():  # On a GPU it must take turns, or it disturbs other tests' timings.
            patch.setenv("KBENCH_LOCKS", str(tmp_path_factory.mktemp("locks")))
        patch.setenv("KBENCH_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setattr(launcher, "python_command", command)
        yield
        launcher.stop()


def widths(*sizes):
    source = module("Model", "return x.relu()") + (
        "def get_inputs(n): return [torch.randn(16, n)]\ndef get_init_inputs(): return []\n"
    )
    timed = [{"name": str(n), "args": {"n": n}} for n in sizes]
    return Problem(name="widths", source=source, spec={"schema_version": 1, "timed": timed})


def run(forward=LAUNCH, more="", against=None, told=None, **options):
    source = solution(forward, prelude=KERNEL + STAND_IN + more)
    asked = request(source, against or widths(64), seed=next_seed(), **options)
    return evaluate(asked, progress=None if told is None else lambda *said: told.append(said))


def chosen(verdict):
    return set(re.findall(r"chose (\d)", verdict.log))


@pytest.mark.parametrize("sandbox", [True, False])  # Without it, each worker has another home.
def test_all_shapes_are_compiled_ahead_and_the_choice_is_kept(sandbox):
    def send(told):
        return run(more=f"# {sandbox}", against=widths(64, 128), told=told, sandbox=sandbox)

    first = send(told := [])
    assert (first.status, chosen(first)) == ("correct", {"2"}), words(first)
    assert ("compile", "6 of 6 Triton kernels") in told and ("tune", "on a quiet card") in told
    assert "compiled late" not in first.log and "measured" in first.log
    again = send(told := [])
    assert (again.status, chosen(again)) == ("correct", {"2"})
    assert "compiled late" not in again.log and "measured" not in again.log
    assert not {"compile", "tune"} & {stage for stage, _ in told}


@pytest.mark.gpu
def test_on_a_card_nothing_is_compiled_late_and_nothing_is_tuned_twice():
    def send(told):
        return run("return launch(x)", "", widths(64, 128), told, device="cuda", mode="full")

    first, again = send(told := []), send(told_again := [])
    assert (first.status, again.status, first.ranked, again.ranked) == ("passed",) * 2 + (True,) * 2
    assert ("compile", "6 of 6 Triton kernels") in told and ("tune", "on a quiet card") in told
    assert "compiled late" not in first.log + again.log and chosen(first) == chosen(again)
    assert not {"compile", "tune"} & {stage for stage, _ in told_again}


@pytest.mark.parametrize(
    ("line", "status"),
    [("tl.static_assert(BLOCK != 2)", "correct"), ("tl.load(0)", "compile_error")],
)
def test_a_configuration_may_be_refused_but_an_error_names_its_line(line, status):
    kernel = KERNEL.replace('{"BLOCK": 256}, num_warps=n', '{"BLOCK": n}')
    source = solution(
        LAUNCH, prelude=kernel.replace("    at =", f"    {line}\n    at =") + STAND_IN
    )
    verdict = evaluate(request(source, widths(64)))
    assert verdict.status == status
    assert verdict.ok or verdict.feedback[0].excerpt.strip() == line


TILES = """
@triton.autotune([triton.Config({"N": n}) for n in (32, 64, 4096)], key=[])
@triton.jit
def product(x, N: tl.constexpr):
    row, k, column = tl.arange(0, 64)[:, None], tl.arange(0, 64), tl.arange(0, N)[None, :]
    left, right = tl.load(x + 64 * row + k[None, :]), tl.load(x + N * k[:, None] + column)
    tl.store(x + N * row + column, tl.dot(left, right).to(tl.float16))

from triton.backends.nvidia.compiler import CUDABackend
def lowering(backend, module, *more, lower=CUDABackend.make_llir):
    assert "4096" not in str(module), "it would take minutes"
    return lower(backend, module, *more)
CUDABackend.make_llir = lowering
"""


def test_a_configuration_that_cannot_fit_the_card_is_not_compiled_to_its_end():
    forward = "product[1,](x.new_zeros(1 << 18).half())\nreturn x.relu()"
    verdict = run(forward, TILES, stock_only=True)
    assert verdict.status == "correct" and "compiled late" not in verdict.log, words(verdict)


BUFFERS = st.tuples(
    st.lists(st.integers(1, 4096), min_size=1, max_size=3),
    st.sampled_from([("f16", 2), ("bf16", 2), ("f32", 4), ("f8E4M3FN", 1), ("i64", 8)]),
)


@given(st.lists(BUFFERS, max_size=4))
def test_only_the_largest_buffer_in_shared_memory_counts(buffers):
    lines = ["%0 = ttng.tmem_alloc : () -> !ttg.memdesc<99999x99999x99999xf32, #tmem>"]
    for shape, (kind, _) in buffers:
        form = "x".join([*map(str, shape), kind])
        lines += [f"%a = ttg.local_alloc %b : (tensor<2x{form}>) -> !ttg.memdesc<{form}, #smem>"]
    largest = max((math.prod(shape) * size for shape, (_, size) in buffers), default=0)
    assert oversized.largest_buffer("\n".join(lines)) == largest


@pytest.mark.gpu
def test_what_torch_compile_made_is_kept():
    forward = "y = fused(x)\nprint(dict(torch._dynamo.utils.counters['inductor']))\nreturn y"
    source = solution(forward, prelude="fused = torch.compile(lambda x: x.relu() * 2 / 2)")
    first, again = (evaluate(request(source, device="cuda", mode="full")) for _ in range(2))
    assert (first.status, again.status, "fxgraph_cache_hit" in again.log) == (
        "passed",
        "passed",
        True,
    )


def test_a_tuner_of_its_own_gets_the_quiet_card_too():
    forward = "print('took', triton.testing.do_bench(lambda: launch(x), 0, 1))\nreturn x.relu()"
    verdict = run(f"x.is_cuda or {forward}", told=(told := []), stock_only=True)
    assert verdict.status == "correct" and "took 0.1" in verdict.log.replace("0.0999", "0.1")
    assert told.count(("tune", "on a quiet card")) > 1


def test_the_backward_pass_is_compiled_ahead_too():
    function = """
class Relu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.relu()
    @staticmethod
    def backward(ctx, dy):
        launch(ctx.saved_tensors[0])
        return dy * (ctx.saved_tensors[0] > 0)
"""
    forward = "return Relu.apply(x) if x.requires_grad and torch.is_grad_enabled() else x.relu()"
    verdict = run(forward, function, told=(told := []), backward=True)
    assert verdict.status == "correct" and ("compile", "3 of 3 Triton kernels") in told
    assert "compiled late" not in verdict.log


@pytest.mark.parametrize("mishap", ["os._exit(1)", "x.numpy()", "os.closerange(3, 99)"])
def test_a_rehearsal_that_fails_changes_no_verdict(mishap):
    verdict = run(f"if x.is_cuda:\n    {mishap}\n{LAUNCH}", "import os", timeout=10)
    assert (verdict.status, chosen(verdict)) == ("correct", {"2"}), words(verdict)
    assert "compiled late" in verdict.log


SLOW_HOST = """
host, driver = [0.0], triton.runtime.driver.active

def queue(host_ms, card_ms):
    host[0] += host_ms
    now[0] = max(now[0], host[0]) + card_ms

def wait():
    host[0] = max(now[0], host[0])

def launcher(source, facts):
    return lambda *_: queue(*(0.11, 0.005) if facts.num_warps == 2 else (0.1, 0.007))

driver.launcher_cls, driver.clear_cache = launcher, lambda _: queue(0.005, 0.06)
driver.get_device_interface = lambda: Thing(Event=Event, synchronize=wait)
"""


@pytest.mark.skipif(bool(cards.gpus()), reason="the stand-in models the card")
def test_the_hosts_pace_does_not_choose_between_short_kernels():
    assert chosen(run(more=SLOW_HOST, stock_only=True)) == {"2"}


def test_what_a_rehearsal_imports_reaches_no_other_worker():
    for number in range(2):
        more = f"import sys; print({number}, 'torch._dynamo' in sys.modules)"
        log = run(more=more, stock_only=True).log
        assert f"{number} False" in log and "compiled late" not in log


def test_a_kept_choice_is_still_launched_twice_so_that_adding_to_an_output_shows():
    more = "on_launch.append(lambda: print('launched'))"
    assert "measured" in run(more=more).log
    again = run(more=more).log
    assert "measured" not in again and again.split("chose")[0].count("launched") == 2


def test_a_neighbour_stands_still_while_configurations_are_measured():
    def endless(name):
        return f"(open('/proc/self/comm', 'w', 1).write('{name}\\n'), time.sleep(100))"

    def state(name):
        found = psutil.process_iter(["name", "status"])
        return next((p.info["status"] for p in found if p.info["name"].strip() == name), None)

    beside, measuring, cancel = os.urandom(6).hex(), os.urandom(6).hex(), threading.Event()
    neighbour = request(solution(endless(beside), prelude="import time"), card=0)
    slow = f"{KERNEL}{STAND_IN}on_measure.append(lambda: {endless(measuring)})"
    with ThreadPoolExecutor() as pool, contextlib.ExitStack() as leaving:
        leaving.callback(cancel.set)
        pool.submit(evaluate, neighbour, cancel=cancel)
        assert eventually(lambda: state(beside) == "sleeping", 60)
        pool.submit(evaluate, request(solution(LAUNCH, prelude=slow), card=0), cancel=cancel)
        assert eventually(lambda: state(measuring), 60)
        assert state(beside) == "stopped"


HELION = """
import sys, time, types
class BoundKernel:
    def autotune(self, seconds): time.sleep(seconds)
sys.modules["helion.runtime.kernel"] = types.SimpleNamespace(BoundKernel=BoundKernel)
DUE = [{}]
"""


@pytest.mark.parametrize(("seconds", "code"), [(2, None), (60, "tuning_timeout")])
def test_a_long_tuner_has_a_budget_of_its_own(seconds, code):
    forward = "DUE and BoundKernel().autotune(DUE.pop())\nreturn x.relu()"
    verdict = evaluate(request(solution(forward, prelude=HELION.format(seconds)), timeout=1))
    assert verdict.status == ("timeout" if code else "correct")
    assert not code or (codes(verdict)[0], "within 5 s" in words(verdict)) == (code, True)


@pytest.mark.parametrize(
    ("messages", "status"),
    [
        ("WantCard Resumed", "timeout"),
        ("Tuning Resumed", "timeout"),
        ("Tuning Tuning", "rejected"),
        ("WantCard Tuning", "rejected"),
        ("Resumed", "rejected"),
    ],
)
def test_asking_for_ever_ends(messages, status):
    forward = f"""
        import inspect
        (serving,) = [entry.frame for entry in inspect.stack() if entry.function == "serve"]
        channel = serving.f_locals["channel"]
        while True:
            for kind in {messages.split()}:
                channel.send({{"is": kind, "what": "x"}})
                kind == "WantCard" and channel.receive()
    """
    assert evaluate(request(solution(forward), timeout=0.5)).status == status


@given(st.lists(st.floats(1, 3), min_size=1, max_size=30), st.randoms())
def test_a_noisy_heat_still_gives_a_close_winner(times, chance):
    def measure(launch, ms):
        return launch() * (chance.uniform(1, 1.02) if ms < 2 else 1)

    launches = {number: (lambda time=time: time) for number, time in enumerate(times)}
    assert times[tuning.fastest(launches, measure)] <= 1.02 * min(times)
