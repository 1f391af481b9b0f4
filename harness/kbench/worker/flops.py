"""Count the operations of a call's matrix products, for the floor on its time."""

from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

# For each product, the position of an operand whose last axis is summed over.
_SUMMED = {"matmul": 0, "mm": 0, "bmm": 0, "linear": 0, "_scaled_mm": 0, "addmm": 1, "baddbmm": 1}


class Flops(TorchFunctionMode):
    """It may count too few. Torch's own counter would import dynamo, which takes seconds."""

    def __init__(self) -> None:
        super().__init__()
        self.count = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        name = "matmul" if name == "__matmul__" else name
        if not isinstance(result, Tensor) or len(args) < 2 or not result.numel():
            return result
        if name in _SUMMED:
            self.count += 2 * result.numel() * args[_SUMMED[name]].shape[-1]
        elif name in ("conv1d", "conv2d", "conv3d"):
            self.count += 2 * result.numel() * args[1][0].numel()
        elif name == "scaled_dot_product_attention":  # Half of it may be masked.
            self.count += (args[0].numel() + result.numel()) * args[1].shape[-2]
        return result
