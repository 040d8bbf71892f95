"""Bringing a scan to the orientation and the voxel spacing of a network's training scans."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np
from torch import Tensor

from seg_uncertainty.core.errors import InputError, warn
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
    def of(cls, source: ImageSource, orientation: Sequence[str] | None) -> "Turn":
        """To the first `orientation`, unless the scan has one of them or does not state its own."""
        codes = source.axis_codes if orientation else None
        if not orientation or codes is None or codes in orientation:
            return cls(tuple(source.shape))
        wanted = orientation[0]
        order = tuple(codes.index(code if code in codes else _OPPOSITE[code]) for code in wanted)
        flipped = tuple(axis for axis, code in enumerate(codes) if code not in wanted)
        return cls(tuple(source.shape), order, flipped)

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


def spacing_of(source: ImageSource, turn: Turn) -> tuple[float, ...] | None:
    """The mm between voxels along each turned axis, where the file states them."""
    return turn.reordered(source.spacing) if source.unit == "mL" else None


def resampled_shape(source: ImageSource, turn: Turn, trained: Spacing | None) -> tuple[int, ...] | None:
    """The turned shape with the nearest spacing that training had; None if its own is near enough."""
    if not trained or (spacing := spacing_of(source, turn)) is None:
        return None
    sides = []
    for size, own, (least, most) in zip(turn.shape, spacing, trained, strict=True):
        zoom = own / min(max(own, least), most)
        if size == 1 or 1 / _TOLERATED <= zoom <= _TOLERATED:
            zoom = 1
        if not 1 / _MOST_ZOOM <= zoom <= _MOST_ZOOM:
            raise InputError(
                f"{source.path} has voxels of {own:g} mm along an axis where training had {least:g} to "
                f"{most:g}; mend its header, or give --resize 0 to take the voxels as they are"
            )
        sides.append(max(1, round(size * zoom)))
    return None if tuple(sides) == turn.shape else tuple(sides)


class Orientations:
    """Warns once of each orientation that is not among the `usual` ones, or else that of the first scan."""

    def __init__(self, usual: Sequence[str] = ()) -> None:
        self._usual, self._first = tuple(usual), dict[str, Path]()

    @property
    def seen(self) -> tuple[str, ...]:
        return tuple(self._first)

    def check(self, source: ImageSource) -> None:
        if (codes := source.axis_codes) is None or codes in self._first:
            return
        self._first[codes], self._usual = source.path, self._usual or (codes,)
        if codes not in self._usual:
            warn(
                f"{source.path} is stored in the orientation {codes}, unlike the training scans in "
                f"{' or '.join(self._usual)}, so the network sees it and any like it mirrored or turned, and "
                f"may swap left and right; reorient them to {self._usual[0]}"
            )
