"""Cutting a picture into the pieces that the encoder sees, one at a time."""

import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from seg_uncertainty.core.windows import Window, widened

# In patches: the most that a piece answers for along an axis, and what it sees beyond that.
_SIDE, _MARGIN = 40, 4
# A typical picture is enlarged, by at most 4, or reduced, until it has so many patches.
_LEAST, _MOST, _ENLARGEMENT = 800, 3000, 4


class Piece(NamedTuple):
    """The encoder sees the window `seen` as so many `patches`, and answers for the `core` within it."""

    core: Window
    seen: Window
    patches: tuple[int, int]


@dataclass(frozen=True)
class Scale:
    """How large a patch is: `side` pixels of the input or, where there is an `area`, of one of that area."""

    side: float
    area: float | None = None

    @classmethod
    def suited_to(cls, planes: Sequence[Sequence[int]], patch: int, *, resized: bool, maps: bool) -> "Scale":
        """`resized` pictures are whole scenes at any resolution. Large `maps` show more ground, not less."""
        area = statistics.median(map(math.prod, planes))
        side = max(min(patch, math.sqrt(area / _LEAST)), patch / _ENLARGEMENT)
        return cls(
            side if maps and not resized else max(side, math.sqrt(area / _MOST)), area if resized else None
        )

    def pieces(self, plane: Sequence[int], within: Window | None = None) -> list[Piece]:
        """Those that touch a window, or all. Their cores cover the plane once, whatever its tiles."""
        side = self.side * math.sqrt(math.prod(plane) / self.area) if self.area else self.side
        axes = []
        for axis, size in enumerate(plane):
            count = min(size, max(1, math.ceil((size / side - 2 * _MARGIN) / _SIDE)))
            start, stop = (within[axis].start, within[axis].stop) if within else (0, size)
            first, last = (((at + 1) * count - 1) // size for at in (start, stop - 1))
            axes.append([slice(n * size // count, (n + 1) * size // count) for n in range(first, last + 1)])
        pieces = []
        for core in itertools.product(*axes):
            seen = widened(core, math.ceil(_MARGIN * side), plane)
            rows, columns = (max(1, round((part.stop - part.start) / side)) for part in seen)
            pieces.append(Piece(core, seen, (rows, columns)))
        return pieces
