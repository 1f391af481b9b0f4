import pytest
from kbench.build import BuildSpec, build, toolchain, warm_up
from kbench.worker import extensions
from torch.utils import cpp_extension


@pytest.fixture(scope="session")
def warm():
    warm_up(None)


@pytest.fixture
def nvcc():
    if "nvcc" not in toolchain():
        pytest.skip("needs nvcc")


@pytest.fixture
def loaders(monkeypatch):
    """torch's module with kbench's loaders in it. Its `results` are those of their builds."""
    monkeypatch.setattr(cpp_extension, "load", cpp_extension.load)
    monkeypatch.setattr(cpp_extension, "load_inline", cpp_extension.load_inline)
    monkeypatch.setattr(cpp_extension, "results", [], raising=False)
    monkeypatch.setattr(cpp_extension, "arch", None, raising=False)

    def request(data):
        result = build(BuildSpec.from_json(data), arch=cpp_extension.arch)
        assert result.ok, result.log
        cpp_extension.results.append(result)
        return str(result.library)

    extensions.install(request)
    return cpp_extension
