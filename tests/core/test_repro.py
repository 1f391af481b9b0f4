"""The `repro.py` of a failed run, and the errors that come with their own line."""

import ast
import re
import subprocess
import sys

import pytest
from judging import DEVICES, judge, problem, request, solution
from kbench import evaluate
from kbench.storage import store
from kbench.worker import setup, tracebacks

NORM = {"init": "self.norm = nn.LayerNorm(64)"}
COUNTS = {"init": "self.register_buffer('total', torch.zeros(64))"}


def stored(runs, source, against, **options):
    asked = request(source, against, **options)
    verdict = evaluate(asked)
    return verdict, store.save(verdict, asked.source, runs, asked)


def repro(folder):
    return subprocess.run([sys.executable, folder / "repro.py"], capture_output=True, text=True)


def worst(text):
    return re.search(r"The worst, .*? is expected", text)[0]


@pytest.mark.parametrize("device", DEVICES)
def test_a_wider_input_is_drawn_again_until_the_solution_is_mended(tmp_path, device):
    against = problem("return self.norm(x)", "torch.rand(32, 64)", **NORM)
    reply = f"Here it is.\n```python\n{solution('return self.norm(x.abs())', **NORM)}```"
    verdict, folder = stored(tmp_path, reply, against, device=device)
    done = repro(folder)
    assert "mixed signs" in verdict.summary and "without the sandbox" in done.stderr
    assert (done.returncode, worst(done.stdout)) == (1, worst(verdict.summary))
    (folder / "solution.py").write_text(reply.replace(".abs()", ""))
    assert repro(folder).returncode == 0


@pytest.mark.parametrize(
    ("right", "wrong", "parts", "options"),
    [
        (
            "return self.norm(x)",
            "return self.norm(x.detach()) + (x - x.detach())",
            NORM,
            {"backward": True},
        ),
        ("self.total += x[0]\nreturn x + self.total", "return x + x[0]", COUNTS, {}),
    ],
    ids=["gradient", "state"],
)
def test_the_same_difference_is_shown(tmp_path, right, wrong, parts, options):
    verdict, folder = stored(tmp_path, solution(wrong, **parts), problem(right, **parts), **options)
    done = repro(folder)
    assert (done.returncode, worst(done.stdout)) == (1, worst(verdict.summary)), done.stderr


WEIGHT = {"init": "self.w = nn.Parameter(torch.randn(64))"}
SPOILS = """z = (y := x.exp()).clone()
def spoil(_):
    z.data.zero_()
y.register_hook(spoil)
return z"""


@pytest.mark.parametrize(
    ("right", "wrong", "backward", "said"),
    [
        ("return self.w.clone()", "return self.w[:]", False, "the memory of the weight `w`"),
        ("return x * 2, x * 2", "return (y := x * 2), y[:]", False, "the memory of `output[0]`"),
        ("return x.exp()", SPOILS, True, "overwrites the forward pass's `output`"),
    ],
    ids=["weight", "twin", "overwritten"],
)
def test_the_same_misuse_of_memory_is_shown(tmp_path, right, wrong, backward, said):
    source, against = solution(wrong, **WEIGHT), problem(right, **WEIGHT)
    verdict, folder = stored(tmp_path, source, against, backward=backward)
    done = repro(folder)
    assert said in verdict.summary
    assert (done.returncode, said in done.stdout) == (1, True), done.stdout + done.stderr


def test_only_a_failed_run_has_one(tmp_path):
    assert not (stored(tmp_path, solution(), problem())[1] / "repro.py").exists()


CRASHES = '''
from torch.utils.cpp_extension import load_inline
code = """
#include <torch/extension.h>
torch::Tensor run(torch::Tensor x) {
  auto y = torch::empty_like(x);
  float* out = y.data_ptr<float>();
  for (int64_t i = 0; i < y.numel(); ++i) {
    out[i << 36] = 1;
  }
  return y;
}
"""
extension = load_inline("crashes", code, functions=["run"], extra_cflags=["-O2"])
'''


def test_a_crash_in_cxx_has_its_own_line():
    verdict = judge(solution("return extension.run(x)", prelude=CRASHES))
    assert "SIGSEGV in its C++" in verdict.summary, verdict.log
    assert verdict.feedback[0].excerpt.strip() == "out[i << 36] = 1;"
    assert "Device" not in verdict.feedback[0].hint


KERNELS = """
import triton
import triton.language as tl

@triton.jit
def helper(x):
    return tl.arange(0, 3) + x

@triton.jit
def kernel(x):
    tl.store(x, helper(tl.load(x)))
"""


@pytest.mark.gpu
def test_a_triton_error_opens_with_its_cause():
    verdict = judge(solution("kernel[(1,)](x)", prelude=KERNELS), device="cuda")
    assert verdict.status == "compile_error"
    assert re.match(r"CompilationError: .{0,30}power of 2", verdict.summary)
    assert verdict.feedback[0].excerpt.strip() == "return tl.arange(0, 3) + x"


def test_an_error_like_tritons_is_told_by_its_innermost_cause(tmp_path):
    class Placed(Exception):
        def __init__(self, source, message):
            self.src, self.error_message = source, message
            self.node = ast.parse(source).body[0].body[0]

    helper, kernel = "def helper():\n    bad()\n", "def kernel():\n    helper()\n"
    source = f"{helper}{kernel}raise outer from inner\n"
    names = {"outer": Placed(kernel, None), "inner": Placed(helper, "no such function")}
    with pytest.raises(Placed) as raised:
        setup.execute(source, tmp_path / "kbench_solution.py", names)
    told = tracebacks.describe(raised.value, fatal=False)
    assert (told.message, told.lines) == ("no such function", [5, 4, 2])
