"""Recognising the operators that take a statistic of the whole image, which padding would move."""

from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Any

from torch import Tensor

_SPREADS = {"var", "std", "var_mean", "std_mean", "linalg_vector_norm"}
_REDUCTIONS = {"mean", "sum", "amax", "amin", "max", "min", "aminmax", "median", "logsumexp", *_SPREADS}
# A pooling of at most this many values is local, even where it covers all of a small probe's map.
_LOCAL = 27


class Statistic(IntEnum):
    """By how strongly the output follows it."""

    NONE = 0
    POOLING = 1
    NORMALISATION = 2


def statistic_of(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Tensor) -> Statistic:
    """What this call takes from its first argument, which is made from one image."""
    name = operator.overloadpacket.__name__
    if not (name in _REDUCTIONS or "norm" in name or "pool" in name):
        return Statistic.NONE
    names = (argument.name for argument in operator._schema.arguments)
    given = dict(zip(names, args, strict=False)) | dict(kwargs)
    # Instance norm arrives as batch norm in training mode. Layer norm of one axis is that of a pixel.
    by_batch = "batch_norm" in name and given.get("training")
    if by_batch or "group_norm" in name or len(given.get("normalized_shape", ())) > 1:
        return Statistic.NORMALISATION
    values = args[0]
    if "adaptive" in name and result.shape != values.shape:
        return Statistic.POOLING
    one_for_each_channel = sum(size > 1 for size in result.shape) <= 1 and result.numel() < values.numel()
    if name in _REDUCTIONS and one_for_each_channel:
        if values.ndim < 4 or given.get("dim") not in (1, [1], -values.ndim + 1, [-values.ndim + 1]):
            return Statistic.NORMALISATION if name in _SPREADS else Statistic.POOLING
    elif "pool" in name and one_for_each_channel and values.numel() > _LOCAL * result.numel():
        return Statistic.POOLING
    return Statistic.NONE
