"""How long a sweep of 12 variants of a small CUDA kernel takes, and how often `kbench compare`
finds a planted gain of 3%, or a false one between equal kernels. It needs a card.

    python benchmarks/sweep.py [--tries 20] [--jobs 4]
"""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

REFERENCE = "def swish(x):\n    return x * x.sigmoid()\n"
PROBLEM = "ref.py::swish(float32[4096, 4096])"
# The blocks beyond the last element start over, and write the same values again.
SOLUTION = '''
from torch.utils.cpp_extension import load_inline

CUDA = r"""
constexpr int THREADS = 256;
constexpr int EACH = 1;
constexpr int PERCENT = %d;

__global__ void swish_kernel(const float4* x, float4* y, int count) {
    for (int n = 0; n < EACH; ++n) {
        int at = (blockIdx.x * EACH + n) * THREADS + threadIdx.x;
        at -= at < count ? 0 : count;
        float4 v = x[at];
        auto f = [](float a) { return a / (1 + expf(-a)); };
        y[at] = {f(v.x), f(v.y), f(v.z), f(v.w)};
    }
}

torch::Tensor swish(torch::Tensor x) {
    auto y = torch::empty_like(x);
    const int count = x.numel() / 4, blocks = count / (THREADS * EACH) * PERCENT / 100;
    swish_kernel<<<blocks, THREADS>>>((float4*)x.data_ptr(), (float4*)y.data_ptr(), count);
    return y;
}
"""
extension = load_inline("swish", "torch::Tensor swish(torch::Tensor x);", CUDA, functions="swish")


def swish(x):
    return extension.swish(x)
'''


def kbench(*arguments: str) -> str:
    command = [sys.executable, "-m", "kbench", *arguments, "-p", PROBLEM]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def one_try(_: int) -> list[dict]:
    return json.loads(kbench("compare", *(f"{name}.py::swish" for name in "abc"), "--json"))


def main(tries: int, jobs: int) -> None:
    Path("ref.py").write_text(REFERENCE)
    for name, percent in {"a": 103, "b": 100, "c": 103}.items():
        Path(f"{name}.py").write_text(f"{SOLUTION % percent}# {name} {time.time()}\n")
    kbench("submit", "a.py::swish")
    began = time.monotonic()
    parameters = ["--param", "THREADS=64,128,256,512", "--param", "EACH=1,2,4"]
    print(kbench("submit", "b.py::swish", *parameters))
    print(f"The sweep took {time.monotonic() - began:.1f} s.", flush=True)
    planted, equal = Counter[str](), Counter[str]()
    with ThreadPoolExecutor(jobs) as pool:
        for gain, none in pool.map(one_try, range(tries)):
            planted[gain["faster"]] += 1
            equal[none["faster"]] += 1
            found = f"Found {planted['b']} of {planted.total()} planted gains"
            false = f"{equal.total() - equal['neither']} false ones"
            print(f"{found} ({gain['ratio']:.3f}), and {false} ({none['ratio']:.3f}).", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tries", type=int, default=20)
    parser.add_argument("--jobs", type=int, default=4, help="tries at once")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path(folder).chmod(0o755)
        main(options.tries, options.jobs)
