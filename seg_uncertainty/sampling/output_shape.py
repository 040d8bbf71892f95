"""Any output is stretched over the input, which is right only for one that covers it at some stride."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from seg_uncertainty.core.errors import ModelError, warn
from seg_uncertainty.models.outputs import main_output, shapes_in

_STRIDES = (1 / 8, 1 / 4, 1 / 3, 1 / 2, *range(1, 65))


def check_shape(shape: Sequence[int], spatial: tuple[int, ...]) -> None:
    """`shape` is `(B, K, *any)` or `(B, *any)`, for an input of the size `spatial`."""
    shape, found = tuple(shape), tuple(shape[-len(spatial) :])
    if found == spatial:
        return
    has_classes, pairs = len(shape) > len(spatial) + 1, list(zip(found, spatial, strict=True))
    classes_last = (
        f"the network returns the shape {shape}, with the classes last; "
        "move them to axis 1, as in output.movedim(-1, 1)"
    )
    if has_classes and shape[1:-1] == spatial:
        raise ModelError(classes_last)
    if not _in_proportion(found, spatial):
        if not has_classes or (any(a > b for a, b in pairs) and any(a < b for a, b in pairs)):
            raise ModelError(
                f"the network returns the shape {shape} for an input of {spatial}, which is not a map of it; "
                "if the pixels are flattened, reshape them to (B, K, *spatial) in its forward, "
                "and if it has other outputs, choose one with --output-key"
            )
        if _in_proportion(shape[1:-1], spatial):
            warn(f"unless its stride differs between the axes, {classes_last}")
    if any(a < b and all(abs(b / stride - a) > 1 for stride in range(1, b + 1)) for a, b in pairs):
        warn(
            f"the network returns {found} pixels for {spatial}, and they are stretched to fit; "
            "if its convolutions crop the border, the maps are shifted: pad the input inside the network"
        )


def has_classes_last(shape: Sequence[int], spatial: tuple[int, ...], *, usually: bool) -> bool:
    """Whether an output is `(B, *any, K)`. Where both orders would fit the input, `usually` decides."""
    if len(shape) != len(spatial) + 2:
        return False
    first, last = ((tuple(s) == spatial, _in_proportion(s, spatial)) for s in (shape[2:], shape[1:-1]))
    return usually if first == last else last > first


def _in_proportion(found: Sequence[int], spatial: Sequence[int]) -> bool:
    """Whether one stride and one cropped border explain every axis."""
    losses = (
        [size / stride - side for side, size in zip(found, spatial, strict=True)] for stride in _STRIDES
    )
    return any(min(lost) >= -1 and max(lost) - min(lost) < 1 for lost in losses)


def refuse_queries(output: Any, spatial: tuple[int, ...]) -> None:
    """MaskFormer and its kin return class scores `(B, Q, K + 1)` and masks `(B, Q, *spatial)`."""
    shapes = shapes_in(output)
    masks = {shape[0] for shape in shapes if len(shape) == len(spatial) + 1 > 2}
    scores = [shape for shape in shapes if len(shape) == 2 and shape[0] in masks and shape != spatial]
    with suppress(ModelError):
        if not scores or main_output(output)[0].shape[1:] not in scores:
            return
    if scores:
        raise ModelError(
            f"the network returns class scores and masks for {scores[0][0]} queries; combine them in its "
            "forward, as in torch.einsum('bqk,bq...->bk...', scores.softmax(-1)[..., :-1], masks.sigmoid())"
            ".clamp_min(1e-30).log()"
        )
