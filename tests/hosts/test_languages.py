"""One solution in each language for kernels. Each computes 2x + 1, CUTLASS of a matrix product."""

import importlib.util
import shutil
from pathlib import Path

import pytest
from judging import judge, problem
from kbench.build.machine import machine

PACKAGES = {
    "cute_dsl": "cutlass",
    "tile_lang": "tilelang",
    "helion_tiles": "helion",
    "gluon_layout": "triton",
    "cu_tile": "cuda.tile",
    "cutlass_gemm": "cutlass_library",  # The wheel nvidia-cutlass, which has the headers.
}
AFFINE = problem("return 2 * x + 1", "torch.randn(1 << 20)")
PRODUCT = problem(
    "return 2 * (x @ weight) + 1",
    "torch.randn(512, 256), torch.randn(256, 384)",
    arguments="x, weight",
)


def judged(name, **options):
    if not importlib.util.find_spec(PACKAGES[name]):
        pytest.skip(f"needs {PACKAGES[name]}")
    source = (Path(__file__).parent / f"languages/{name}.py").read_text()
    return judge(source, PRODUCT if name == "cutlass_gemm" else AFFINE, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("name", PACKAGES)
def test_it_passes_is_ranked_and_is_sanitized(name):
    verdict = judged(name, device="cuda", mode="full", sanitize=True)
    assert (verdict.status, verdict.ranked) == ("passed", True), verdict.summary
    results = {run.tool: run.result for run in verdict.tools}
    assert results["memcheck"] == results["initcheck"] == "passed", verdict.tools


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_cutlass_compiles_without_a_card():
    verdict = judged("cutlass_gemm", device="auto", mode="compile")
    assert verdict.status == "compiled", verdict.feedback
    assert [kernel.name for kernel in verdict.compiled] == ["Kernel"]  # cutlass::Kernel<Gemm>


def test_cutlass_is_found_in_a_folder_of_packages_other_than_torchs(tmp_path, monkeypatch):
    (headers := tmp_path / "cutlass_library/source/include").mkdir(parents=True)
    (tmp_path / "nvidia_cutlass-4.2.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    assert headers in machine().include_folders(cuda=True)
