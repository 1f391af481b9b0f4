"""The time to a verdict with SOL-ExecBench's own harness, beside kbench's on the same files.

    python benchmarks/other_harness.py SETS/shapes NAME ...

Each NAME is part of `problem/solution` in that set. `sol_execbench` must be importable. Both
harnesses start with nothing compiled, and kbench with its daemon running. A definition has no
weights, so each side constructs its model from one seed. The other harness traces every launch of
the reference 50 times, which takes minutes for a Python loop.
"""

import argparse
import functools
import inspect
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from agent_sets import read_rows, run_model
from kbench.formats.native import read_problem

FUNCTIONS = """

_ARGUMENTS, _MODELS = {arguments!r}, {{}}


def run({names}):
    inputs = [{names}]
    key = tuple(tuple(x.shape) for x in inputs)
    if key not in _MODELS:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            _MODELS[key] = {model}(*_ARGUMENTS[key]).to(inputs[0].device)
    return _MODELS[key](*inputs)


def draw(axes, device):
    globals().update({{name: axes[name] for name in {sizes!r}}})
    with torch.device(device):
        return dict(zip({keys!r}, get_inputs()))
"""
THEIRS = [sys.executable, "-c", "from sol_execbench.cli import cli; cli()"]
OURS = [sys.executable, "-m", "kbench", "submit"]


def described(tensors: dict[str, torch.Tensor]) -> tuple[dict, dict[str, int]]:
    """As a definition has them, where each dimension is an axis; and the sizes of those."""
    axes = {name: [f"{name}_{n}" for n in range(x.dim())] for name, x in tensors.items()}
    forms = {
        name: {"shape": axes[name], "dtype": str(x.dtype).removeprefix("torch.")}
        for name, x in tensors.items()
    }
    return forms, {a: n for k, x in tensors.items() for a, n in zip(axes[k], x.shape, strict=True)}


@torch.no_grad()
def convert(problem: Path, solution: str, folder: Path) -> None:
    module, shapes = run_model(problem), read_problem(problem).timed
    keys = list(inspect.signature(module["Model"].forward).parameters)[1:]
    arguments, lines = {}, []
    for shape in shapes:
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            given, init = (
                module["get_inputs"](**shape.args),
                module["get_init_inputs"](**shape.init),
            )
            result = module["Model"](*init)(*given)
        arguments[tuple(tuple(x.shape) for x in given)] = init
        inputs, axes = described(dict(zip(keys, given, strict=True)))
        results = result if isinstance(result, tuple) else [result]
        outputs, more = described({f"output{n}": y for n, y in enumerate(results)})
        custom = dict.fromkeys(keys, {"type": "custom"})  # noqa: RUF024
        lines.append({"uuid": shape.name, "axes": shape.args | axes | more, "inputs": custom})
    parts = {"arguments": arguments, "names": ", ".join(keys), "keys": keys}
    functions = functools.partial(FUNCTIONS.format, sizes=list(shapes[0].args), **parts)
    definition = {"name": "problem", "custom_inputs_entrypoint": "draw"}
    definition |= {"axes": {axis: {"type": "var"} for axis in lines[0]["axes"]}}
    definition |= {"inputs": inputs, "outputs": outputs}
    definition |= {"reference": (problem / "reference.py").read_text() + functions(model="Model")}
    spec = {"languages": ["triton"], "target_hardware": ["LOCAL"], "entry_point": "kernel.py::run"}
    submitted = {"name": "solution", "definition": "problem", "author": "an agent"}
    submitted |= {"spec": spec | {"destination_passing_style": False}}
    content = solution + functions(model="ModelNew")
    submitted |= {"sources": [{"path": "kernel.py", "content": content}]}
    (folder / "definition.json").write_text(json.dumps(definition))
    (folder / "workload.jsonl").write_text("\n".join(map(json.dumps, lines)))
    (folder / "solution.json").write_text(json.dumps(submitted))


def seconds(command: list, **variables: str) -> str:
    variables["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"  # It runs `python`.
    began = time.monotonic()
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    fault = f" (failed: {(done.stdout + done.stderr)[-300:]!r})" if done.returncode else ""
    return f"{time.monotonic() - began:.1f} s{fault}"


def main(folder: Path, names: list[str]) -> None:
    rows = read_rows(folder)
    for name in names:
        (row,) = (row for row in rows if name in f"{row['problem']}/{row['name']}")
        with tempfile.TemporaryDirectory() as scratch:
            (files := Path(scratch, "problem")).mkdir()
            source = f"{row['solution']}\n# {time.time()}\n"  # So that no cache knows it.
            convert(folder / "problems" / row["problem"], source, files)
            ours = seconds([*OURS, files / "solution.json", "--runs", f"{scratch}/runs"])
            print(f"{name}: kbench {ours}", flush=True)
            theirs = seconds([*THEIRS, files], TRITON_CACHE_DIR=f"{scratch}/triton")
            print(f"{name}: SOL-ExecBench {theirs}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="+")
    main(**vars(parser.parse_args()))
