"""Other ways to write a few of torch's functions, where ONNX Runtime is slow or differs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

_OVER_CHANNELS = {"dim": 1, "keepdim": True}


class RuntimeForms(TorchFunctionMode):
    """Restates them while it is active. The values stay the same."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.interpolate and kwargs["mode"] == "nearest" and _doubles(args[0], kwargs["size"]):
            # With a fixed factor, the runtime stays in the layout of its fast convolutions.
            kwargs = kwargs | {"size": None, "scale_factor": 2.0}
        elif func in (F.avg_pool2d, F.avg_pool3d) and len(args) == 2 and kwargs == {"ceil_mode": True}:
            # It would count what a last window lacks as padding.
            kwargs = kwargs | {"count_include_pad": False}
        elif func in (Tensor.softmax, Tensor.log_softmax) and kwargs == {"dim": 1} and _is_map(args[0]):
            # Its own take ten times as long on any axis but the last.
            shifted = args[0] - args[0].amax(dim=1, keepdim=True)
            total = channel_sum(powers := shifted.exp())[:, None]
            return powers / total if func is Tensor.softmax else shifted - total.log()
        elif func in (Tensor.sum, Tensor.mean) and kwargs == _OVER_CHANNELS and _is_map(args[0]):
            total = channel_sum(args[0])[:, None]
            return total if func is Tensor.sum else total / args[0].shape[1]
        return func(*args, **kwargs)


def channel_sum(values: Tensor) -> Tensor:
    """`(B, C, *spatial)` to `(B, *spatial)`, as a product, which takes a tenth of the time of a sum."""
    return (torch.ones(1, values.shape[1]) @ values.flatten(2)).view_as(values[:, 0])


def _is_map(values: Tensor) -> bool:
    return values.ndim > 3 and values.dtype == torch.float32 and isinstance(values.shape[1], int)


def _doubles(values: Tensor, size: object) -> bool:
    pairs = zip(size, values.shape[2:], strict=True) if isinstance(size, Sequence) else None
    return pairs is not None and all(statically_known_true(after == 2 * before) for after, before in pairs)
