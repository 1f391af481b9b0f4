"""A definition of flashinfer-bench or SOL-ExecBench. `formats/flashinfer.py` wrote its plans."""

import inspect
import json
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from kbench.worker.adapters import draws, indexer, sampling, seeds
from kbench.worker.entry import Destination


def adapt(reference: ModuleType, plans_file: str) -> dict[str, Any]:
    """The names of a problem's module."""
    task = _Definition(reference, json.loads(Path(plans_file).read_text("utf-8")))

    class Model(nn.Module):
        def forward(self, *inputs: Any) -> Any:
            return task.name_outputs(reference.run(*inputs))

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [inspect.Parameter(name, kind) for name in ("kbench_model", *task.inputs)]
    vars(Model.forward)["__signature__"] = inspect.Signature(parameters)  # For messages.
    return {
        "Model": Model,
        "get_init_inputs": list,
        "get_inputs": task.get_inputs,
        "get_destinations": task.get_destinations,
        "name_outputs": task.name_outputs,
        "check_outputs": task.check_outputs if task.samples or task.indexes else None,
    }


class _Definition:
    def __init__(self, reference: ModuleType, settings: dict[str, Any]) -> None:
        self._reference, self._settings, self._plans = reference, settings, settings["plans"]
        self.inputs, self._outputs = settings["inputs"], settings["outputs"]
        self._types = [
            draws.dtype_of(y["dtype"]) for y in next(iter(self._plans.values()))["outputs"]
        ]
        self.samples = settings["op_type"] == "sampling" and "probs" in self.inputs
        self.indexes = settings["name"].startswith("dsa_topk_indexer")

    def get_inputs(self, /, uuid: str, kbench_constants: bool = False, **more: Any) -> list[Any]:
        plan = self._plans[uuid]
        custom = self._custom(plan)
        inputs = {
            name: custom[name] if wanted["type"] == "custom" else _made(wanted, kbench_constants)
            for name, wanted in plan["inputs"].items()
        }
        if self.samples:
            rows = more.get("rows")
            inputs = sampling.many_rows(inputs, rows) if rows else sampling.shuffled(inputs)
        if self.indexes and plan["inputs"][indexer.CACHE]["type"] == "random":
            inputs[indexer.CACHE] = indexer.random_cache(inputs[indexer.CACHE])
        return list(inputs.values())

    def get_destinations(self, /, uuid: str, **more: Any) -> list[Destination]:
        rows = more.get("rows") if self.samples else None
        shapes = [output["shape"] or [] for output in self._plans[uuid]["outputs"]]
        return [
            Destination(
                [rows, *shape[1:]] if rows else shape, dtype, self._settings["zeroed_outputs"]
            )
            for shape, dtype in zip(shapes, self._types, strict=True)
        ]

    def name_outputs(self, result: Any) -> Any:
        """What has not the definition's form stays as it is, for the judge to describe."""
        if isinstance(result, Mapping) and all(name in result for name in self._outputs):
            result = [result[name] for name in self._outputs]
        values = result if isinstance(result, tuple | list) else [result]
        if len(values) != len(self._outputs):
            return result
        values = list(map(_comparable, values, self._types))
        return values[0] if len(values) == 1 else dict(zip(self._outputs, values, strict=True))

    def check_outputs(self, inputs: list[Any], expected: Any, actual: Any) -> str | None:
        named = dict(zip(self.inputs, inputs, strict=True))
        return (sampling.check if self.samples else indexer.check)(named, expected, actual)

    def _custom(self, plan: dict[str, Any]) -> Mapping[str, Any]:
        wanted = [name for name, x in plan["inputs"].items() if x["type"] == "custom"]
        if not wanted:
            return {}
        scalars = {name: x["value"] for name, x in plan["inputs"].items() if x["type"] == "scalar"}
        entry = self._settings["custom_inputs_entrypoint"]
        with seeds.ignored():
            made = getattr(self._reference, entry)(plan["axes"] | scalars, torch.empty(0).device)
        if missing := [name for name in wanted if name not in made]:
            raise KeyError(f"{entry} gives no input {missing[0]}")
        return made


def _made(wanted: dict[str, Any], constants: bool) -> Any:
    if wanted["type"] == "scalar":
        return wanted["value"]
    if wanted["type"] == "safetensors":
        from safetensors import safe_open

        Path(wanted["path"]).open("rb").close()  # To safetensors, every fault is a missing file.
        with torch.device("cpu"), safe_open(wanted["path"], "pt") as file:
            stored = file.get_tensor(wanted["tensor_key"])
        x = stored.to(torch.empty(0).device, copy=True)
    else:
        dtype = draws.dtype_of(wanted["dtype"])
        x = draws.draw(wanted["kind"], wanted["shape"] or (), dtype, constants=constants)
    return x.item() if wanted["shape"] is None else x


def _comparable(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, bool | int | float):
        return torch.tensor(
            value, dtype=dtype, device="cuda" if torch.cuda.is_initialized() else "cpu"
        )
    if dtype == torch.float4_e2m1fn_x2 and isinstance(value, Tensor) and value.dtype == dtype:
        return value.view(torch.uint8)  # Torch cannot compute with pairs of codes.
    return value
