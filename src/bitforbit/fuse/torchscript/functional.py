"""Calls of `torch.nn.functional`, which a scripted graph shows by name alone."""

from typing import Any

# The count of operands tells these from a user's own function of the same name. The last is `inplace`.
_WITH_INPLACE = {
    **dict.fromkeys(["relu", "relu6", "selu", "silu", "mish", "hardswish", "hardsigmoid"], 2),
    **dict.fromkeys(["leaky_relu", "elu", "celu"], 3),
    **dict.fromkeys(["hardtanh", "_threshold", "dropout"], 4),
}
_COUNTS = {**_WITH_INPLACE, "softmax": 4, "log_softmax": 4, "layer_norm": 5}


def is_known(name: str, count: int) -> bool:
    return _COUNTS.get(name) == count


def to_aten(name: str, operands: list[Any]) -> tuple[str, list[Any]]:
    """Return the aten operation that the function stands for, and its operands."""
    if name in _WITH_INPLACE:
        in_place = isinstance(operands[-1], int) and bool(operands[-1])
        return f"aten::{name.lstrip('_')}{'_' * in_place}", operands[:-1]
    return f"aten::{name}", operands if name == "layer_norm" else [*operands[:2], operands[3]]
