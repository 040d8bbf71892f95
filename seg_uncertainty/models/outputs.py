"""Finding the segmentation in whatever a network returns."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from seg_uncertainty.core.errors import ModelError

_KEYS = ("out", "logits")
_MODES = {1: "linear", 2: "bilinear", 3: "trilinear"}


def main_output(output: Any) -> tuple[Tensor, Tensor | None]:
    """The segmentation and, from a data-noise head, the log variance of its logits.

    The segmentation is the tensor itself, the entry `out` or `logits`, the only entry, or the first item.
    """
    if isinstance(output, Tensor):
        return output, None
    if isinstance(output, Mapping):
        keys = [key for key in _KEYS if key in output] or list(output)
        if not keys or (len(keys) > 1 and keys[0] not in _KEYS):
            raise ModelError(f"the network returns the keys {keys}; name the segmentation 'out' or 'logits'")
        return main_output(output[keys[0]])[0], output.get("log_variance")
    for key in _KEYS:
        if hasattr(output, key):
            return main_output(getattr(output, key))
    if isinstance(output, tuple | list) and output:
        return main_output(output[0])
    raise ModelError(
        f"the network returns a {type(output).__name__}; it must return a tensor, a tuple, "
        "a dict with 'out', or an object with .logits"
    )


def check_log_variance(log_variance: Tensor, logits: Tensor) -> None:
    if log_variance.ndim != logits.ndim or log_variance.shape[1] != 1:
        raise ModelError(
            f"the network's 'log_variance' has the shape {tuple(log_variance.shape)}; "
            "it must be (B, 1, *spatial), one value for each pixel"
        )


def resize_to(tensor: Tensor, spatial: Sequence[int]) -> Tensor:
    """Interpolate `(B, K, *any)` linearly to `(B, K, *spatial)`."""
    if tuple(tensor.shape[2:]) == tuple(spatial):
        return tensor
    return F.interpolate(tensor, size=tuple(spatial), mode=_MODES[len(spatial)], align_corners=False)
