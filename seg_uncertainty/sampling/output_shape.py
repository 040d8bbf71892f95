"""Refusing outputs that are not one map of classes over the input, at some stride."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

from seg_uncertainty.core.errors import ModelError
from seg_uncertainty.models.outputs import USUAL_NAMES, entries_of, main_output, shapes_in

_STRIDES = (1 / 8, 1 / 4, 1 / 3, 1 / 2, *range(1, 65))
# YOLO's masks are sums of 32 prototypes, and those of its kin of 16 or more.
_FEWEST_PROTOTYPES = 16

SidesAt = Callable[[Sequence[int]], Sequence[int]]


def check_shape(shape: Sequence[int], spatial: tuple[int, ...]) -> None:
    """`shape` is `(B, K, *any)` or `(B, *any)`, for an input of the size `spatial`."""
    shape, found = tuple(shape), tuple(shape[-len(spatial) :])
    if found == spatial:
        return
    has_classes = len(shape) > len(spatial) + 1
    pairs = list(zip(found, spatial, strict=True))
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
            raise ModelError(classes_last)


def refuse_cropping(found: Sequence[int], spatial: Sequence[int], sides_at: SidesAt) -> None:
    """Refuse an output of the sides `found` that leaves out the border of an input of the size `spatial`.

    One size cannot tell a crop from a stride. But a crop takes the same from an input of twice the size.
    """
    found, spatial = tuple(found), tuple(spatial)
    if found == spatial:
        return
    try:
        doubled = sides_at([2 * side for side in spatial])
        cropped = any(large - 2 * small > 1 for large, small in zip(doubled, found, strict=True))
    except Exception:  # a network of fixed size refuses another with errors of every kind
        cropped = not all(map(_is_strided, found, spatial))
    if cropped:
        raise ModelError(
            f"the network returns {found} pixels for {spatial}, and leaves out a border, so its maps "
            "would be shifted; if its convolutions crop, pad the input by that border in its forward, and if "
            "it cuts patches, give their side as --size-multiple"
        )


def _is_strided(side: int, size: int) -> bool:
    """A whole stride, up to one cell; or patches that were upsampled, such as 14 pixels to 4 cells."""
    whole = any(abs(size / stride - side) <= 1 for stride in range(1, size + 1))
    return side >= size or whole or (size > 2 * side and 8 * size % side == 0)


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


def refuse_instances(output: Any, spatial: tuple[int, ...]) -> None:
    """YOLO and its kin return P small prototypes, and a box, scores and P weights for each anchor."""
    if entries_of(output).keys() & set(USUAL_NAMES):
        return
    shapes = shapes_in(output)
    tables = [shape for shape in shapes if len(shape) == 2 and shape != spatial]
    for shape in shapes:
        if len(shape) != 3 or len(spatial) != 2:
            continue
        count, *sides = (
            (shape[-1], *shape[:-1]) if has_classes_last((1, *shape), spatial, usually=False) else shape
        )
        if count < _FEWEST_PROTOTYPES or count % 8 or tuple(sides) == spatial:
            continue
        if any(_lists_detections(table, count, spatial) for table in tables):
            raise ModelError(
                f"the network detects instances, like YOLO, and its {count} maps are prototypes, not "
                "classes; save its labels with its own program, and give them as --labels DIR"
            )


def _lists_detections(table: tuple[int, ...], prototypes: int, spatial: tuple[int, ...]) -> bool:
    """Whether one axis can hold a box, a score and the weights. A transformer's tokens are not that."""
    patches = {math.prod(side // patch for side in spatial) + extra for patch in (14, 16) for extra in (0, 1)}
    is_tokens = table[0] in patches and table[1] % 64 == 0
    return max(table) >= prototypes + 5 and not is_tokens


def refuse_several(output: Any, spatial: tuple[int, ...]) -> None:
    """The segmentation is taken for coming first only where no other part could be it."""
    entries = entries_of(output)
    named = [key for key in USUAL_NAMES if key in entries]
    if named or len(entries) == 1:
        refuse_several(entries[(named or list(entries))[0]], spatial)
        return
    parts = [shapes_in(part) for part in entries.values()]
    maps = [shape for part in parts for shape in part if could_be_map(shape, spatial)]
    rivals = [shape for part in parts[1:] for shape in part if could_be_map(shape, spatial)]
    if not rivals or is_pyramid(maps):
        return
    listed = ", ".join(f"{key}: {part[0]}" for key, part in zip(entries, parts, strict=True) if part)
    raise ModelError(
        f"the network returns several outputs ({listed:.200}); say which is the segmentation, such as "
        "--output-key 0 for the first (output_key= in Python)"
    )


def could_be_map(shape: Sequence[int], spatial: tuple[int, ...]) -> bool:
    """For a shape without the batch."""
    sides = shape[-len(spatial) :]
    return len(shape) - len(spatial) in (0, 1) and max(sides) > 1 and _in_proportion(sides, spatial)


def is_pyramid(shapes: Sequence[tuple[int, ...]]) -> bool:
    """Deep supervision, as in nnU-Net: the segmentation, and then its classes at ever smaller sizes."""
    steps = [(a[0] == b[0] and math.prod(a) > math.prod(b)) for a, b in pairwise(shapes)]
    return len(steps) > 1 and all(steps)
