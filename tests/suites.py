"""Small problems in the formats of flashinfer-bench, SOL-ExecBench and GPU MODE."""

import json

REFERENCE = "def run(x, scale):\n    return x * scale, x.sum(1)\n"
INTO = "def run(x, scale, y, total):\n    y.copy_(x * scale)\n    total.copy_(x.sum(1))\n"
TASK_REFERENCE = """
import dataclasses
import torch
from utils import close

@dataclasses.dataclass
class Config:
    bias: torch.Tensor

def generate_input(size, seed):
    torch.manual_seed(0)
    generator = torch.Generator(device="cuda").manual_seed(seed)
    x = torch.randn(size, device="cuda", generator=generator)
    return x, Config(torch.rand(size).cuda()), torch.empty(size, device="cuda")

def ref_kernel(data):
    x, config, output = data
    output[...] = x + config.bias
    return output

def check_implementation(data, output):
    return close(output, ref_kernel(data)), "not close"
"""
TASK = """
files:
  - {"name": "submission.py", "source": "@SUBMISSION@"}
  - {"name": "utils.py", "source": "../utils.py"}
  - {"name": "reference.py", "source": "reference.py"}
lang: "py"
description: |
  Add a bias.
tests:
  - {"size": 7, "seed": 1}
benchmarks:
  - {"size": 300, "seed": 2}
  - {"size": 300, "seed": 3}
"""


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def operand(*shape, dtype="float32"):
    return {"shape": list(shape), "dtype": dtype}


def definition(**changes):
    return {
        "name": "scaled",
        "op_type": "scale",
        "axes": {"rows": {"type": "var"}, "width": {"type": "const", "value": 64}},
        "inputs": {"x": operand("rows", "width"), "scale": {"shape": None, "dtype": "float32"}},
        "outputs": {"y": operand("rows", "width"), "total": operand("rows")},
        "reference": REFERENCE,
    } | changes


def workload(rows, **changes):
    inputs = {"scale": {"type": "scalar", "value": 3.0}}
    return {"uuid": f"id-{rows}", "axes": {"rows": rows}, "inputs": inputs} | changes


def described(code, name="mine", author="me", path="main.py", **spec):
    spec = {"language": "python", "entry_point": f"{path}::run"} | spec
    sources = [{"path": path, "content": code}]
    return {
        "name": name,
        "definition": "scaled",
        "author": author,
        "spec": spec,
        "sources": sources,
    }


def lines(records):
    return "".join(f"{r if isinstance(r, str) else json.dumps(r)}\n" for r in records)


def sol(folder, workloads=None, **changes):
    files = {"definition.json": json.dumps(definition(**changes))}
    return write(folder, files | {"workload.jsonl": lines(workloads or [workload(8), workload(9)])})


def flashinfer(root, workloads=None, solutions=(), **changes):
    found = definition(**changes)
    records = [
        w if isinstance(w, str) else {"definition": found["name"], "workload": w, "solution": None}
        for w in workloads or [workload(8), workload(9)]
    ]
    files = {"definitions/scale/d.json": json.dumps(found), "tests/test_it.py": ""}
    files[f"workloads/scale/{found['name']}.jsonl"] = lines(records)
    return write(root, files | {f"solutions/{s['name']}.json": json.dumps(s) for s in solutions})


def gpumode(root):
    close = "def close(a, b):\n    return bool(((a - b).abs() < 0.05).all())\n"
    files = {"set/bias_py/task.yml": TASK, "set/bias_py/reference.py": TASK_REFERENCE}
    files["set.yaml"] = "problems:\n  - {directory: set/bias_py, name: bias}\n"
    return write(root, files | {"set/utils.py": close}) / "set" / "bias_py"
