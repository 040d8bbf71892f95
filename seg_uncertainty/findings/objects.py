"""An input's objects: the connected pieces of each class, as predicted, as missed and as in the mask."""

from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

import numpy as np

from seg_uncertainty.core.classes import VOID
from seg_uncertainty.core.windows import Window
from seg_uncertainty.findings.pieces import find_pieces
from seg_uncertainty.results.full_fields import FullFields, Layer

if TYPE_CHECKING:  # it loads torch
    from seg_uncertainty.core.prediction import Prediction

# Of its pixels, an object shares at most so much with the mask if it is false, or with the labels if missed.
_SHARE = 0.1

PixelSize = Callable[[Window], float | np.ndarray]


def object_layers(prediction: "Prediction") -> dict[str, np.ndarray]:
    """What `predicted_and_missed` needs beside the labels, for a batch of one.

    `seen` is the class that a second opinion favours. Its probability for that is `seen_support`, and for the
    label `support`.
    """
    layers = {"confidence": prediction.confidence}
    if (opinion := prediction.opinion_probs) is not None:
        labels = prediction.labels
        layers["support"] = opinion.gather(1, labels.clamp_min(0)[:, None])[:, 0]
        layers["seen_support"], seen = opinion.max(dim=1)
        layers["seen"] = seen.masked_fill(labels == VOID, VOID)
    return {name: values[0].cpu().numpy() for name, values in layers.items()}


def predicted_and_missed(
    fields: FullFields, left_out: Collection[int], pixel_size: PixelSize = lambda _: 1.0
) -> np.ndarray:
    """A table as `find_pieces` gives it, of all classes but those `left_out`. The key is the channel plus 1.

    Its further fields are each piece's `area`, and its sums of `support` and `confidence`. Of its pixels, so
    many are `labelled` in a mask, so many are `true` by it, and so many are `predicted` as its class.
    """
    maps = fields.maps

    def pieces(classes: Layer, support: Layer) -> np.ndarray:
        def read(window: Window) -> tuple[np.ndarray, dict[str, np.ndarray]]:
            own = classes[window]
            target = np.full_like(own, VOID) if fields.target is None else fields.target[window]
            return _keys(own, left_out), {
                "support": support[window],
                "confidence": maps["confidence"][window],
                "area": np.broadcast_to(pixel_size(window), own.shape),
                "labelled": target != VOID,
                "true": target == own,
                "predicted": fields.labels[window] == own,
            }

        return np.concatenate([*find_pieces(fields.shape, read)])

    predicted = pieces(fields.labels, maps.get("support", maps["confidence"]))
    if "seen" not in maps:
        return predicted
    seen = pieces(maps["seen"], maps["seen_support"])
    return np.concatenate([predicted, seen[is_missed(seen)]])


def is_missed(pieces: np.ndarray) -> np.ndarray:
    return pieces["predicted"] <= _SHARE * pieces["pixels"]


def is_false(pieces: np.ndarray) -> np.ndarray:
    """1 or 0, and NaN for a piece that no mask labels."""
    return np.where(pieces["labelled"] > 0, pieces["true"] <= _SHARE * pieces["labelled"], np.nan)


def objects_in_mask(fields: FullFields, left_out: Collection[int], classes: int) -> np.ndarray:
    """`(2, K)`: the number of the mask's pieces of each class, and of those that the network found."""

    def read(window: Window) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        assert fields.target is not None
        target = fields.target[window]
        return _keys(target, left_out), {"predicted": fields.labels[window] == target}

    counts = np.zeros((2, classes), int)
    for pieces in find_pieces(fields.shape, read):
        for row, counted in zip(counts, (pieces, pieces[~is_missed(pieces)]), strict=True):
            row += np.bincount(counted["key"] - 1, minlength=classes)
    return counts


def _keys(classes: np.ndarray, left_out: Collection[int]) -> np.ndarray:
    keys = classes - VOID
    for channel in left_out:
        keys *= classes != channel
    return keys
