"""A small problem, solutions with known verdicts, and a real `kbench serve` on a free port."""

import contextlib
import os
import subprocess
import sys
from datetime import UTC, datetime

import httpx
import judging
from kbench import Verdict

KBENCH = [sys.executable, "-m", "kbench"]
RIGHT = judging.solution("return x.clamp(min=0)")
WRONG = judging.solution("return x.abs()")
HANGS = judging.solution("while True: pass")
_CPP = """
from torch.utils.cpp_extension import load_inline
SOURCE = '''
torch::Tensor relu(torch::Tensor x) {
    auto y = torch::empty_like(x);
    const float* in = x.data_ptr<float>();
    float* out = y.data_ptr<float>();
    for (int64_t i = 0, n = x.numel(); i < n; ++i) out[i] = in[i] > 0 ? in[i] : FLOOR;
    return y;
}
'''
kernels = load_inline("relu", SOURCE, functions=["relu"])
"""
BROKEN = judging.solution("return kernels.relu(x.contiguous())", prelude=_CPP)
OWN_KERNEL = BROKEN.replace("FLOOR", "0")


def workplace(folder):
    """Register the problem `relu` for commands that run in `folder`."""
    (folder / "problems").mkdir()
    (folder / "problems/relu.py").write_text(judging.problem().source)
    return folder


def environment(**added):
    return {k: v for k, v in os.environ.items() if k not in ("KBENCH_RUNS", "KBENCH_TOKEN")} | added


def kbench(folder, *words, **variables):
    command, env = [*KBENCH, *map(str, words)], environment(**variables)
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=300)


@contextlib.contextmanager
def server(folder, *words, port=0, **variables):
    command = [*KBENCH, "serve", "--device", "cpu", "--port", str(port), *words]
    env = environment(**variables)
    with subprocess.Popen(command, cwd=folder, env=env, stdout=subprocess.PIPE, text=True) as child:
        try:
            url = child.stdout.readline().split()[2]
            with httpx.Client(base_url=url, timeout=300) as http:
                http.url, http.process = url, child
                yield http
        finally:
            child.kill()


def verdict(status="passed", **fields):
    made = {
        "summary": "s",
        "stage": "done",
        "id": "v",
        "created": datetime.now(UTC),
        "problem": {"name": "relu", "sha256": "0"},
        "solution": {"name": "s", "sha256": "0"},
        "machine": {"device": "cpu", "card": "c"},
    }
    return Verdict(status=status, **made | fields)
