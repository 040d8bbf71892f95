"""Other ways to write a few of torch's functions, where ONNX Runtime is slow or differs."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode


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
        elif func in (Tensor.softmax, Tensor.log_softmax) and kwargs == {"dim": 1}:
            # Its own take ten times as long on any axis but the last.
            shifted = args[0] - args[0].amax(dim=1, keepdim=True)
            total = (powers := shifted.exp()).sum(dim=1, keepdim=True)
            return powers / total if func is Tensor.softmax else shifted - total.log()
        return func(*args, **kwargs)


def _doubles(values: Tensor, size: object) -> bool:
    pairs = zip(size, values.shape[2:], strict=True) if isinstance(size, Sequence) else None
    return pairs is not None and all(statically_known_true(after == 2 * before) for after, before in pairs)
