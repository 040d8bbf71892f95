"""Finding the segmentation in whatever a network returns."""

from collections.abc import Mapping, Sequence
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from seg_uncertainty.core.errors import ModelError
from seg_uncertainty.core.input_spec import OutputKey

USUAL_NAMES = ("out", "logits")
_MODES = {1: "linear", 2: "bilinear", 3: "trilinear"}


def entries_of(output: Any) -> dict[Any, Any]:
    """The parts of an output by name, or by index where they have no names."""
    if isinstance(output, Mapping):
        return dict(output)
    if isinstance(output, tuple | list):
        return dict(zip(getattr(output, "_fields", range(len(output))), output, strict=True))
    return dict(vars(output)) if is_dataclass(output) or isinstance(output, SimpleNamespace) else {}


def chosen_output(output: Any, key: OutputKey) -> Any:
    """`output` with only the part that `key` names, and its noise.

    A lone tensor stays, because many networks add their other outputs only in training.
    """
    if key is None or isinstance(output, Tensor):
        return output
    entries = entries_of(output)
    if key in entries or str(key) in entries:
        part = entries[key if key in entries else str(key)]
    elif isinstance(key, int) and -len(entries) <= key < len(entries):
        part = list(entries.values())[key]
    elif not isinstance(part := getattr(output, str(key), None), Tensor):
        raise ModelError(f"--output-key {key} is none of the network's outputs, which are {list(entries)}")
    return {"out": part, "log_variance": entries["log_variance"]} if "log_variance" in entries else part


def shapes_in(output: Any) -> list[tuple[int, ...]]:
    """Those of its float tensors, without the batch."""
    if isinstance(output, Tensor):
        return [tuple(output.shape[1:])] if output.is_floating_point() else []
    return [shape for part in entries_of(output).values() for shape in shapes_in(part)]


def main_output(output: Any) -> tuple[Tensor, Tensor | None]:
    """The segmentation and, from a data-noise head, the log variance of its logits.

    The segmentation is the tensor itself, the entry `out` or `logits`, the only entry, or the first item.
    """
    if isinstance(output, Tensor):
        return output, None
    if isinstance(output, Mapping):
        keys = [key for key in USUAL_NAMES if key in output] or list(output)
        if not keys or (len(keys) > 1 and keys[0] not in USUAL_NAMES):
            raise ModelError(
                f"the network returns the keys {keys}; name the segmentation 'out' or 'logits', "
                "or choose it with --output-key (output_key= in Python)"
            )
        return main_output(output[keys[0]])[0], output.get("log_variance")
    for key in USUAL_NAMES:
        if hasattr(output, key):
            return main_output(getattr(output, key))
    if isinstance(output, tuple | list) and output:
        return main_output(output[0])
    raise ModelError(
        f"the network returns a {type(output).__name__}; it must return a tensor, a tuple, "
        "a dict with 'out', or an object with .logits; --output-key takes another name"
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
