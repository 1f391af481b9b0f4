import pytest
from batch import support
from kbench.formats import datasets


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(datasets.VARIABLE, "")
    monkeypatch.setenv("KBENCH_RUNS", str(tmp_path / "runs"))


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """The data set in use: four problems of level 1 and one of level 2, all a ReLU."""
    for name in ("1/1_One", "1/2_Two", "1/3_Three", "1/19_ReLU", "2/1_Fused"):
        support.write(tmp_path / f"checkout/KernelBench/level{name}.py", support.problem())
    monkeypatch.setenv(datasets.VARIABLE, str(tmp_path / "checkout"))
    return tmp_path / "checkout"
