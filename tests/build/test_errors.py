"""Faulty code fails on the fast path, at the solution's own line."""

import pytest
from kbench.build import build, diagnostics, predict

pytestmark = pytest.mark.usefixtures("warm", "nvcc")

SOLUTION = '''
from torch.utils.cpp_extension import load_inline
BLOCK = 64
cuda = f"""
#include <torch/extension.h>
__global__ void kernel(float* y, int n) {{
    int i = threadIdx.x;
    if (i < n) y[i] = 1;
}}
torch::Tensor run(torch::Tensor x) {{
    auto y = torch::empty_like(x);
    kernel<<<1, {BLOCK}>>>(y.data_ptr<float>(), 1);
    return y;
}}
"""
cpp = "torch::Tensor run(torch::Tensor x);"
load_inline("m", cpp, cuda,
            functions=["run"])
'''

FAULTS = {
    "undefined in a kernel": ("y[i] = 1", "y[idx] = 1", '"idx" is undefined'),
    "syntax in a kernel": ("int i = threadIdx.x", "int i = * / 2", "expected an expression"),
    "no such method": ("torch::empty_like(x)", "x.empty_alike()", "no member named 'empty_alike'"),
    "no such operator": ("torch::empty_like", "torch::empty_alike", "not a member of 'torch'"),
    "wrong launch argument": ("<float>(), 1)", "<double>(), 1)", "cannot convert 'double*'"),
    "missing include": (
        "auto y",
        "at::cuda::getCurrentCUDAStream(); auto y",
        "'getCurrentCUDAStream' is not a member|'at::cuda' has not been declared",
    ),
    "missing instance": ("return y", "x.data_ptr<half>(); return y", "no data_ptr<__half>"),
    "outdated dispatch": (
        "return y",
        'AT_DISPATCH_FLOATING_TYPES(x.type(), "f", [] {{}}); return y',
        "write tensor.scalar_type()",
    ),
    "unknown function": ('["run"]', '["ran"]', "names 'ran', which cpp_sources does not declare"),
    "other signature": ('Tensor x);"', 'Tensor x, int k);"', "run(at::Tensor, int) is declared"),
    "missing header": ("<torch/extension.h>", "<no_such_header.h>", "No such file"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_reported_at_its_line(fault):
    old, new, message = FAULTS[fault]
    source = SOLUTION.replace(old, new)
    (spec,) = predict(source)
    result = build(spec, arch="9.0", link=False)
    assert not result.ok
    assert result.reason == "main.cpp: light headers; cuda.cu: split, light headers"
    first = diagnostics(result, spec, source)[0]
    assert any(part in first.message for part in message.split("|")), result.log
    assert first.line == SOLUTION[: SOLUTION.index(old)].count("\n") + 1
    assert new in first.excerpt


def test_a_name_that_only_torchs_headers_declare_is_not_blamed_on_the_author():
    (spec,) = predict(SOLUTION.replace("y[i] = 1", "y[i] = sizeof(pid_t) + EINVAL"))
    result = build(spec, arch="9.0", link=False)
    assert result.ok, result.log
    assert 'unsplit, light headers, as a quicker route failed (identifier "EINVAL"' in result.reason
