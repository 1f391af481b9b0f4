"""One solution in each language for kernels. Each computes 2x + 1, CUTLASS of a matrix product."""

import importlib.util
import shutil
from pathlib import Path

import pytest
from judging import judge, problem, solution
from kbench.build.machine import Machine, machine
from kbench.errors import MissingBackEnd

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


NO_TILEIRAS = "'tileiras' compiler not found, make sure it is available as a python package"


def test_a_language_without_its_compiler_is_no_fault_of_the_solution():
    try:
        machine().require_programs(NO_TILEIRAS)
    except MissingBackEnd:
        with pytest.raises(MissingBackEnd, match=r"pip install 'cuda-tile\[tileiras\]'"):
            judge(solution(f"raise FileNotFoundError({NO_TILEIRAS!r})"), mode="check")
    else:
        pytest.skip("tileiras is installed")


@pytest.mark.parametrize("folder", ["on_path", "toolkit/bin", "packages/nvidia/cu13/bin"])
@pytest.mark.parametrize("name", ["nvcc", "tileiras"])
def test_a_compiler_counts_as_missing_only_if_it_is_nowhere(name, folder, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path / "on_path"))
    monkeypatch.setattr("kbench.build.machine.package_folders", lambda: [tmp_path / "packages"])
    here, complaint = Machine(None, tmp_path / "toolkit", tmp_path), f"No such file: '{name}'"
    here.require_programs(f"{name} fatal: the kernel is wrong")
    with pytest.raises(MissingBackEnd, match=f"needs {name}, which is not installed"):
        here.require_programs(complaint)
    (tmp_path / folder).mkdir(parents=True)
    (tmp_path / folder / name).touch()
    here.require_programs(complaint)
