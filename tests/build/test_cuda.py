"""CUDA solutions as they are really written. Each habit's `run` computes 2x + 1."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from kbench.build import build, predict
from kbench.build.machine import machine
from kbench.build.spec import inline_spec
from kbench.errors import MachineError

HERE = Path(__file__).parent
HABITS = sorted(path.stem for path in HERE.glob("habits/*.cu"))
SPLIT = "main.cpp: light headers; cuda.cu: split, light headers"


def arguments(habit):
    text = (HERE / f"habits/{habit}.cu").read_text()
    return {
        "name": "habit",
        "cpp_sources": "torch::Tensor run(torch::Tensor x);",
        "cuda_sources": text,
        "functions": ["run"],
        "extra_cflags": [""],
        "extra_cuda_cflags": re.findall(r"// flags: (.*)", text),
        "extra_ldflags": re.findall(r"// libraries: (.*)", text),
    }


@pytest.mark.parametrize("habit", HABITS)
def test_a_habit_is_split(habit, warm, nvcc):
    try:
        result = build(inline_spec(**arguments(habit)), arch="9.0", link=False)
    except MachineError as error:
        assert habit == "cublas" and "pip install nvidia-cu" in str(error)
        pytest.skip("needs cuBLAS")
    else:
        assert (result.ok, result.reason, result.library) == (True, SPLIT, None), result.log


@pytest.mark.gpu
@pytest.mark.parametrize("habit", HABITS)
def test_a_habit_runs_on_the_card(habit, loaders):
    loaders.arch = "{}.{}".format(*torch.cuda.get_device_capability())
    if habit == "hopper" and loaders.arch != "9.0":
        pytest.skip("needs a Hopper card")
    module = loaders.load_inline(**arguments(habit))
    run = torch.ops.kbench_habit.run if habit == "library" else module.run
    for dtype in [torch.float32] + [torch.float16, torch.float64] * (habit == "dispatch"):
        x = torch.arange(-500, 500, device="cuda").to(dtype)
        assert torch.equal(run(x), 2 * x + 1)
    assert loaders.results[0].reason == SPLIT


LAUNCHES = """
namespace ns { __constant__ float* table[3]; static __global__ void a(int p, int q) {} }
extern "C" __global__ void b(int p, int q = 9) { ns::table[p][q] = 1; }
template <class T, int N> __global__ void c(T p, int q) {}
template <class T, int N> __global__ void c(T p, int q, float r) {}
void go() {
  ns::a<<<dim3(2, 3), 32>>>(1, 2);
  if (false) b<<<1, 1>>>(0); else b<<<4, 64, 128, (cudaStream_t)7>>>(3);
  void (*pointer)(int, int) = c<int, (8 > 4)>;
  cudaFuncSetAttribute(pointer, cudaFuncAttributeMaxDynamicSharedMemorySize, NUMBER);
  pointer<<<1, 2>>>(5, 6);
  c<int, 2><<<1, 2>>>(7, 8, 0.f);
  cudaMemcpyToSymbol(ns::table, "12345678", 8);
}
"""
RUN = """
import ctypes, importlib.util, sys, torch
ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)
specs = [importlib.util.spec_from_file_location("m", path) for path in sys.argv[2:]]
for module in [importlib.util.module_from_spec(spec) for spec in specs]:
    module.go()
"""


@pytest.mark.skipif(torch.version.cuda is not None, reason="torch has loaded the real runtime")
@pytest.mark.parametrize("level", ["-O0", "-O3"])
def test_launches_reach_the_runtime_from_two_extensions_of_one_name(level, warm, nvcc, tmp_path):
    fake, include = tmp_path / "fake.so", f"-I{machine().cuda}/include"
    subprocess.run(["c++", "-shared", "-fPIC", include, HERE / "fake_runtime.cpp", "-o", fake])
    libraries = []
    for number in (10, 11):
        flags = [f"-DNUMBER={number}", level]
        spec = inline_spec("m", "void go();", LAUNCHES, functions="go", extra_cuda_cflags=flags)
        result = build(spec, arch="9.0")
        assert (result.ok, result.reason) == (True, SPLIT), result.log
        libraries.append(result.library)
    output = subprocess.check_output([sys.executable, "-c", RUN, fake, *libraries], text=True)
    calls = [
        "launch _ZN2ns1aEii 2,3 32 0 0: 1 2",
        "launch b 4,1 64 128 7: 3 9",
        "attribute _Z1cIiLi1EEvT_i {}",
        "launch _Z1cIiLi1EEvT_i 1,1 2 0 0: 5 6",
        "launch _Z1cIiLi2EEvT_if 1,1 2 0 0: 7 8",
        "copy _ZN2ns5tableE 8",
    ]
    loading = ["image 466243b1 ba55ed50", "variable _ZN2ns5tableE 24 1"]
    assert output.splitlines() == 2 * loading + [c.format(n) for n in (10, 11) for c in calls]


HOPPER_ONLY = """
import os
os.environ["TORCH_CUDA_ARCH_LIST"] = "{}"
load_inline("m", "", '__global__ void k() {{ asm volatile("wgmma.fence.sync.aligned;"); }}',
            functions=[])
"""


def test_the_solutions_arch_list_decides_what_is_built(warm, nvcc):
    (plain,), (special,) = (predict(HOPPER_ONLY.format(value)) for value in ("", "9.0a"))
    refused = build(plain, arch="9.0", link=False)
    assert not refused.ok and "wgmma" in refused.log and not refused.kernels
    accepted = build(special, arch="9.0", link=False)
    assert (accepted.ok, accepted.reason) == (True, SPLIT), accepted.log
    assert build(plain.with_arch_list("9.0"), arch="9.0", link=False).cached


RESOURCES = """
template <int N> __global__ void tile(float* p) {
#if __CUDA_ARCH__ == 900
  __shared__ float s[N];
#else
  __shared__ float s[1];
#endif
  s[threadIdx.x] = p[0];
  __syncthreads();
  p[1] = s[(int)p[2]];
}
extern "C" __global__ void __launch_bounds__(1024, 2) spills(volatile float* p) {
  float v[64];
#pragma unroll
  for (int i = 0; i < 64; i++) v[i] = p[i];
#pragma unroll
  for (int i = 0; i < 64; i++) p[i] = v[63 - i];
}
void go() { tile<256><<<1, 1>>>(nullptr); }
"""
TENSOR = "#include <torch/types.h>\n"


@pytest.mark.parametrize(
    ("route", "prefix"),
    [
        ("the stock build was asked for", ""),
        ("cuda.cu: needs no header of torch", ""),
        ("cuda.cu: split, light headers", TENSOR),
        ("cuda.cu: unsplit, light headers", f"{TENSOR}__managed__ int m;"),
    ],
    ids=["stock", "plain", "split", "unsplit"],
)
def test_each_route_reports_the_resources_of_the_cards_kernels(route, prefix, warm, nvcc):
    text = prefix + RESOURCES
    spec = inline_spec("m", "", text, is_python_module=False, no_implicit_headers=True)
    spec = spec.with_arch_list("8.0;9.0;10.0" if route.endswith("torch") else "")
    first, again = (build(spec, arch="9.0", link=False, stock="stock" in route) for _ in range(2))
    assert route in first.reason and "ptxas" not in first.log
    assert again.cached and again.kernels == first.kernels
    tile, spills = first.kernels
    assert (tile.name, tile.shared_bytes, tile.stack_bytes) == ("_Z4tileILi256EEvPf", 1024, 0)
    assert (spills.name, spills.registers, spills.shared_bytes) == ("spills", 32, 0)
    assert min(spills.stack_bytes, spills.spill_store_bytes, spills.spill_load_bytes) >= 128


def test_a_solution_that_asks_for_the_report_finds_it_in_the_log(nvcc):
    options = {"is_python_module": False, "no_implicit_headers": True}
    spec = inline_spec("m", "", RESOURCES, extra_cuda_cflags=["-Xptxas", "-v"], **options)
    result = build(spec, arch="9.0", link=False)
    assert "Used 32 registers" in result.log and len(result.kernels) == 2
