"""The definitions and workloads of flashinfer-bench and SOL-ExecBench, and what they ask for."""

import ast
import operator
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt

from kbench.schema.rules import SolTolerance

Name = Annotated[str, Field(min_length=1, max_length=200)]
Identifier = Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$", max_length=200)]
Dtype = Literal[
    "float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float4_e2m1",
    "float4_e2m1fn_x2", "int64", "int32", "int16", "int8", "uint8", "bool",
]  # fmt: skip
MAX_AXIS = 1 << 48
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: lambda base, power: base**power if abs(power) <= 64 else MAX_AXIS + 1,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
# How SOL-ExecBench draws an input of real numbers with such a name. The first match counts.
_BY_NAME = {
    "ones": r".*norm\d*_weight",
    "zeros": r".*norm\d*_bias",
    "causal": r"attention_mask|causal_mask",
    "binary": r"(x|text|aspect_ratio|drop|attention)_mask",
    "cos": r"cos|cos_cached|rope_cos",
    "sin": r"sin|sin_cached|rope_sin",
    "positive": r"(.*_)?(rstd|std|var)\d*|variance\d*|.*_variance",
    "decay": r"A",
    "log_decay": r"A_log",
    "summed_decay": r"A_cumsum",
    "gate": r"g",
    "softmax": r"(attn|attention|routing)_weights",
    "weight": r"(weight|.*_(weights?|projs?|weight_matrix))\d*",
}
_BINARY = ("binary", "{0, 1}", "0 or 1", "1.0 for valid", "0.0 for masked")


class Lenient(BaseModel):
    """Unknown keys are ignored."""

    model_config = ConfigDict(frozen=True, defer_build=True)


class Const(Lenient):
    type: Literal["const"]
    value: NonNegativeInt


class Var(Lenient):
    type: Literal["var"]


class Expr(Lenient):
    type: Literal["expr"]
    expression: str = Field(max_length=1000)


class Operand(Lenient):
    shape: list[str | NonNegativeInt] | None
    dtype: Dtype
    description: str | None = None


class Definition(Lenient):
    name: Name
    op_type: str | None = None
    description: str | None = None
    axes: dict[str, Annotated[Const | Var | Expr, Field(discriminator="type")]]
    inputs: dict[Identifier, Operand]
    outputs: dict[str, Operand] = Field(min_length=1)
    reference: str
    constraints: list[str] | None = None
    custom_inputs_entrypoint: str | None = None


class Drawn(Lenient):
    type: Literal["random", "custom"]


class Scalar(Lenient):
    type: Literal["scalar"]
    value: bool | int | float


class Stored(Lenient):
    type: Literal["safetensors"]
    path: str = Field(min_length=1, max_length=4096)
    tensor_key: str


class Workload(Lenient):
    uuid: Name
    axes: dict[str, Annotated[int, Field(ge=0, le=MAX_AXIS)]]
    inputs: dict[str, Annotated[Drawn | Scalar | Stored, Field(discriminator="type")]] = {}
    tolerance: SolTolerance | None = None


def check(definition: Definition) -> None:
    """Raises ValueError, which names the field."""
    for side, operands in (("inputs", definition.inputs), ("outputs", definition.outputs)):
        for name, operand in operands.items():
            for axis in map(str, operand.shape or ()):
                if axis not in definition.axes and not axis.isdecimal():
                    raise ValueError(f"{side}.{name}.shape: there is no axis {axis[:100]!r}")


def plan(definition: Definition, workload: Workload, *, by_name: bool) -> dict[str, Any]:
    """All that a worker needs to make the workload's inputs and outputs. Raises ValueError."""
    axes = _axes(definition, workload)

    def form(operand: Operand) -> dict[str, Any]:
        sizes = [
            axes[size] if size in axes else int(size) for size in map(str, operand.shape or ())
        ]
        return {"shape": None if operand.shape is None else sizes, "dtype": operand.dtype}

    if unknown := [name for name in workload.inputs if name not in definition.inputs]:
        raise ValueError(f"inputs.{unknown[0][:100]}: the definition has no such input")
    inputs = {}
    for name, operand in definition.inputs.items():
        inputs[name] = form(operand) | workload.inputs.get(name, Drawn(type="random")).model_dump()
        if inputs[name]["type"] == "custom" and not definition.custom_inputs_entrypoint:
            raise ValueError(f"inputs.{name}: the definition has no custom_inputs_entrypoint")
        if inputs[name]["type"] == "random":
            kind = distribution(name, operand, inputs[name]["shape"]) if by_name else "plain"
            probabilities = (definition.op_type, name) == ("sampling", "probs")
            inputs[name]["kind"] = "softmax" if probabilities else kind
    return {"axes": axes, "inputs": inputs, "outputs": [*map(form, definition.outputs.values())]}


def distribution(name: str, operand: Operand, shape: list[int] | None) -> str:
    if shape is None or operand.dtype not in ("float64", "float32", "float16", "bfloat16"):
        return "plain"
    said = (operand.description or "").lower()
    described = {
        "causal": "attention mask" in said and "causal" in said,
        "binary": name.endswith("_mask") and any(word in said for word in _BINARY),
        "softmax": "softmax" in said and "output" in said,
    }
    fits = {"causal": len(shape) > 1 and shape[-1] == shape[-2], "weight": len(shape) > 1}
    for kind, pattern in _BY_NAME.items():
        if fits.get(kind, True) and (re.fullmatch(pattern, name) or described.get(kind)):
            return kind
    return "plain"


def _axes(definition: Definition, workload: Workload) -> dict[str, int]:
    values = {}
    for name, axis in definition.axes.items():
        if isinstance(axis, Const):
            values[name] = axis.value
        elif isinstance(axis, Var):
            if name not in workload.axes:
                raise ValueError(f"axes.{name}: it has no value")
            values[name] = workload.axes[name]
    for name, axis in definition.axes.items():
        if isinstance(axis, Expr):
            try:
                values[name] = size_of(axis.expression, values)
            except ValueError as error:
                raise ValueError(f"axes.{name}: {axis.expression[:100]!r} {error}") from None
    return values


def size_of(expression: str, axes: Mapping[str, int]) -> int:
    """Raises ValueError."""

    def value(node: ast.expr) -> float:
        match node:
            case ast.Constant(int() | float() as number):
                result = number
            case ast.Name(name):
                if name not in axes:
                    raise ValueError(f"uses {name}, which has no value yet")
                result = axes[name]
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                result = _OPERATORS[type(op)](value(left), value(right))
            case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
                result = _OPERATORS[type(sign)](value(operand))
            case _:
                raise ValueError("is more than arithmetic")
        if isinstance(result, complex) or not abs(result) <= MAX_AXIS:
            raise ValueError("is out of range")
        return result

    try:
        size = value(ast.parse(expression.strip(), mode="eval").body)
    except (SyntaxError, ArithmeticError, RecursionError, MemoryError) as error:
        raise ValueError(f"cannot be worked out ({getattr(error, 'msg', error)})") from None
    if size < 0 or size != int(size):
        raise ValueError(f"gives {size:g}, which is not a size")
    return int(size)
