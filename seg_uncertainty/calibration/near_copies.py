"""Finding near copies: calibration images whose pictures and masks both almost coincide.

Frames of a camera that stands still, or one photo saved twice, say no more about the network's errors than
one of them does. Counted separately, they would make every interval too narrow.
"""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from seg_uncertainty.core.classes import VOID
from seg_uncertainty.core.windows import Window

# An axis is cut into at most so many bins. A thumbnail's are so many pixels wide or more, to even out noise.
_BINS, _LEAST_WIDTH = 16, 8
_MOST_CHANNELS = 4
# Two images are near copies if their thumbnails correlate this well, and their masks overlap this much.
_CORRELATION, _OVERLAP = 0.95, 0.9


class Sketch:
    """A thumbnail of one image, and where each class of its mask lies along each axis. Built from blocks."""

    def __init__(self, shape: Sequence[int], classes: int) -> None:
        self._shape = shape
        self._cells = [min(_BINS, max(1, size // _LEAST_WIDTH)) for size in shape]
        self._sums = torch.zeros((), device="cpu")  # of the pixels with data, and then of each channel
        self._profiles = torch.zeros(classes, len(shape), _BINS, device="cpu")

    def update(self, window: Window, pixels: Tensor, labels: Tensor) -> None:
        """Add a block: its pixels `(C, *window)`, NaN where there is no data, and its mask's labels."""
        pixels, labels = pixels[:_MOST_CHANNELS].float().cpu(), labels.cpu()
        known = ~pixels.isnan().any(dim=0, keepdim=True)
        sums = torch.cat([known.float(), pixels.where(known, 0)])
        for axis, (span, size, cells) in enumerate(zip(window, self._shape, self._cells, strict=True)):
            positions = torch.arange(span.start, span.stop, device="cpu")
            pooled = sums.new_zeros(*sums.shape[: axis + 1], cells, *sums.shape[axis + 2 :])
            sums = pooled.index_add_(axis + 1, positions * cells // size, sums)
            bins = (positions * _BINS // size).view(-1, *[1] * (labels.ndim - axis - 1))
            places = (labels * _BINS + bins)[labels != VOID]
            self._profiles[:, axis] += places.bincount(minlength=len(self._profiles) * _BINS).view(-1, _BINS)
        self._sums = self._sums + sums

    def thumbnail(self) -> Tensor:
        """`(C, *cells)`, of unit length and with each channel's mean at 0: lighting does not count."""
        means = self._sums[1:] / self._sums[0]
        centred = means - means.flatten(1).nanmean(dim=1).view(-1, *[1] * len(self._shape))
        return F.normalize(centred.nan_to_num(0.0).flatten(), dim=0, eps=1e-4).view(means.shape)

    def overlap(self, other: "Sketch") -> float:
        """A mean IoU of the masks' profiles. It leaves out the largest class, which may be background."""
        ours, theirs = (each._profiles.flatten(1) / each._profiles.sum() for each in (self, other))  # noqa: SLF001
        shared = ours.minimum(theirs).sum(dim=1)
        either = ours.maximum(theirs).sum(dim=1)
        counted = either > 0
        if counted.sum() > 1:
            counted[either.argmax()] = False
        return float((shared / either)[counted].mean())


def group_near_copies(sketches: Sequence[Sketch | None]) -> list[list[int]]:
    """The images' numbers, in groups of an image and its later near copies. None is like no other.

    Each is held against the first of a group only. So a clip in which the camera moves on starts a new group
    every few frames, and is not chained into one.
    """
    groups: dict[int, list[int]] = {}
    by_shape: dict[torch.Size, list[tuple[int, Sketch]]] = defaultdict(list)
    for index, sketch in enumerate(sketches):
        if sketch is None:
            groups[index] = [index]
        else:
            by_shape[sketch.thumbnail().shape].append((index, sketch))
    for images in by_shape.values():
        thumbnails = torch.stack([sketch.thumbnail().flatten() for _, sketch in images])
        lengths = thumbnails.square().sum(dim=1)  # 1, or 0 for a blank picture
        free = torch.ones(len(images), dtype=torch.bool)
        for row, (first, sketch) in enumerate(images):
            if not free[row]:
                continue
            free[row] = False
            groups[first] = [first]
            # Half of the squared distance: one less the correlation, and 0 between two blank pictures.
            unlike = (lengths + lengths[row]) / 2 - thumbnails @ thumbnails[row]
            for other in (free & (unlike <= 1 - _CORRELATION)).nonzero()[:, 0].tolist():
                index, candidate = images[other]
                if sketch.overlap(candidate) >= _OVERLAP:
                    free[other] = False
                    groups[first].append(index)
    return [groups[first] for first in sorted(groups)]
