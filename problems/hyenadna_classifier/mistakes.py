"""Wrong models that people write. When an output matches one, its docstring is the feedback."""

from torch import Tensor, nn


def mean_pooling(model: nn.Module, input_ids: Tensor) -> Tensor:
    """It would be right if the head took the mean over all positions.

    There is no mean pooling: score the one position before the first pad, or else the last.
    """
    return model.model.score(model.model.hyena["backbone"](input_ids).mean(dim=1))


def mean_before_the_norm(model: nn.Module, input_ids: Tensor) -> Tensor:
    """It would be right if the head took the mean over all positions, before the last LayerNorm.

    There is no mean pooling: score the one position before the first pad, or else the last.
    """
    norm = model.model.hyena["backbone"].ln_f
    norm.register_forward_pre_hook(lambda _, inputs: inputs[0].mean(dim=1, keepdim=True))
    return mean_pooling(model, input_ids)


def last_position(model: nn.Module, input_ids: Tensor) -> Tensor:
    """It would be right if the head always took the last position.

    In a row with pads, score the position before the first pad.
    """
    return model.model.score(model.model.hyena["backbone"](input_ids)[:, -1])
