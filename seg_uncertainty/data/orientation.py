"""Bringing a scan to the orientation and the voxel spacing of a network's training scans."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from torch import Tensor

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.input_spec import Spacing
from seg_uncertainty.core.windows import Window
from seg_uncertainty.data.formats import ImageSource

T = TypeVar("T")

_OPPOSITE = dict(zip("LRAPSI", "RLPAIS", strict=True))
# A network copes with voxels up to this many times the size of those in training, as with a zoom.
_TOLERATED = 1.25
# Past this, a header is likelier to be wrong.
_MOST_ZOOM = 16


@dataclass(frozen=True)
class Turn:
    """From a scan's axes as they are stored to those that a network takes. Without an `order` it is none.

    Attributes:
        stored_shape: The scan's own.
        order: For each turned axis, the stored one that it is.
        flipped: The stored axes that are reversed.
    """

    stored_shape: tuple[int, ...]
    order: tuple[int, ...] = ()
    flipped: tuple[int, ...] = ()

    @classmethod
    def of(cls, shape: Sequence[int], codes: str | None, orientation: Sequence[str] | None) -> "Turn":
        """To the first `orientation`, unless the scan's axis `codes` are one of them or are not known."""
        if not orientation or codes is None or codes in orientation:
            return cls(tuple(shape))
        wanted = orientation[0]
        order = tuple(codes.index(code if code in codes else _OPPOSITE[code]) for code in wanted)
        flipped = tuple(axis for axis, code in enumerate(codes) if code not in wanted)
        return cls(tuple(shape), order, flipped)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.reordered(self.stored_shape)

    def reordered(self, values: Sequence[T]) -> tuple[T, ...]:
        """Something that each stored axis has, in the order of the turned ones."""
        return tuple(values[axis] for axis in self.order) if self.order else tuple(values)

    def turned_window(self, stored: Window) -> Window:
        return self.reordered(self._mirrored(stored))

    def stored_window(self, turned: Window) -> Window:
        return self._mirrored([turned[axis] for axis in np.argsort(self.order)]) if self.order else turned

    def apply(self, values: np.ndarray) -> np.ndarray:
        """For an array whose first axes are the stored ones."""
        if not self.order:
            return values
        turned = np.flip(values, self.flipped).transpose(*self.order, *range(3, values.ndim))
        return turned.copy()

    def undo(self, values: Tensor) -> Tensor:
        """For a tensor whose last axes are the turned ones."""
        if not self.order:
            return values
        stored = values.movedim((-3, -2, -1), tuple(axis - 3 for axis in self.order))
        return stored.flip([axis - 3 for axis in self.flipped]).contiguous()

    def _mirrored(self, window: Sequence[slice]) -> Window:
        return tuple(
            slice(size - part.stop, size - part.start) if axis in self.flipped else part
            for axis, (part, size) in enumerate(zip(window, self.stored_shape, strict=True))
        )


def spacing_of(source: ImageSource) -> tuple[float, ...] | None:
    """The mm between voxels along each stored axis, where the file states them."""
    return source.spacing if len(source.shape) == 3 and source.unit == "mL" else None


def resampled_shape(source: ImageSource, turn: Turn, trained: Spacing | None) -> tuple[int, ...] | None:
    """The turned shape with the nearest spacing that training had; None if its own is near enough."""
    spacing = spacing_of(source) if trained else None
    if not trained or spacing is None:
        return None
    sides = list(turn.shape)
    for axis, (least, most) in enumerate(trained):
        size, own = sides[axis], turn.reordered(spacing)[axis]
        zoom = own / min(max(own, least), most)
        if size == 1 or 1 / _TOLERATED <= zoom <= _TOLERATED:
            zoom = 1
        if not 1 / _MOST_ZOOM <= zoom <= _MOST_ZOOM:
            raise InputError(
                f"{source.path} has voxels of {own:g} mm along an axis where training had {least:g} to "
                f"{most:g}; mend its header, or give --resize 0 to take the voxels as they are"
            )
        sides[axis] = max(1, round(size * zoom))
    return None if tuple(sides) == turn.shape else tuple(sides)
