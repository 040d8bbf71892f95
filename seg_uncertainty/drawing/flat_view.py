"""How an input becomes flat pictures: as it is, or for a volume as a grid or a stack of slices."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import cv2
import numpy as np

from seg_uncertainty.drawing.scales import MIN_WIDTH

Size = tuple[int, int]

PREVIEW_SIDE = 1024
THUMBNAIL_SIDE = 192
_SLICES = 6
_STRIP_HEIGHT = 4096


@dataclass(frozen=True)
class FlatView:
    """Lays an input out as one picture. Sizes are `(width, height)`.

    Attributes:
        grid: The shape of the fields that are drawn.
        slices: The indices along a volume's last axis that are shown. Each has the first axis running to
            the right and the second upwards, unless it is `flipped`.
        aspect: A voxel's height over its width, as drawn.
        axes: Where each axis of a scan runs to, such as `RAS`.
        window: For a CT, the level and the width of the Hounsfield units that its pictures show.
    """

    grid: Sequence[int]
    slices: Sequence[int] = ()
    aspect: float = 1.0
    axes: str | None = None
    window: tuple[float, float] | None = None

    @classmethod
    def of(
        cls,
        doubt: np.ndarray,
        aspect: float = 1.0,
        axes: str | None = None,
        window: tuple[float, float] | None = None,
    ) -> "FlatView":
        """A volume's slices come in falling order of their total doubt."""
        if doubt.ndim == 2:
            return cls(doubt.shape)
        totals = doubt.sum(axis=(0, 1), dtype=np.float64, where=~np.isnan(doubt))
        return cls(doubt.shape, np.argsort(-totals, kind="stable")[:_SLICES].tolist(), aspect, axes, window)

    def to_json(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value is not None}

    @property
    def limits(self) -> tuple[float, float] | None:
        """The values that a CT's window shows as black and as white."""
        if self.window is None:
            return None
        level, width = self.window
        return level - width / 2, level + width / 2

    @property
    def flipped(self) -> bool:
        """Anterior and superior are at the top, whichever way a scan is stored."""
        return self.axes is not None and self.axes[1] in "PI"

    def turned(self, values: np.ndarray) -> np.ndarray:
        """A view of a slice, or of a volume, with its first two axes as rows and columns."""
        return values.swapaxes(0, 1)[:: 1 if self.flipped else -1]

    @property
    def flat_size(self) -> Size:
        """The size of what `flatten` returns. Slices lie one cell apart."""
        if not self.slices:
            return self.grid[1], self.grid[0]
        rows = math.ceil(len(self.slices) / self._columns)
        return self._columns * (self.grid[0] + 1) - 1, rows * (self.grid[1] + 1) - 1

    @property
    def overlay_size(self) -> Size:
        """Small inputs are enlarged by a whole factor, until the colour bar or the slices' numbers fit."""
        width, height = self.flat_size
        height = max(1, round(height * self.aspect))
        factor = math.ceil(MIN_WIDTH * (3 if self.slices else 1) / max(width, height))
        return width * factor, height * factor

    @property
    def preview_size(self) -> Size:
        return fit(self.overlay_size, PREVIEW_SIDE)

    def flatten(self, values: np.ndarray, fill: Any) -> np.ndarray:
        """`(*grid, ...)` to `(height, width, ...)`."""
        if not self.slices:
            return values
        width, height = self.flat_size
        flat = np.full((height, width, *values.shape[3:]), fill, values.dtype)
        for place, index in enumerate(self.slices):
            left, top = self._corner(place)
            flat[top : top + self.grid[1], left : left + self.grid[0]] = self.turned(values[:, :, index])
        return flat

    def number(self, picture: np.ndarray) -> np.ndarray:
        """Write each slice's index into an RGB picture of the view, in place."""
        across, down = np.divide(picture.shape[1::-1], self.flat_size)
        for place, index in enumerate(self.slices):
            left, top = self._corner(place)
            x = round(left * across)
            y = round(top * down)
            text = f"slice {index}"
            (width, height), _ = cv2.getTextSize(text, cv2.FONT_HERSHEY_SIMPLEX, 0.45, 1)
            picture[y : y + height + 8, x : x + width + 8] = 0
            origin = (x + 4, y + height + 3)
            cv2.putText(picture, text, origin, cv2.FONT_HERSHEY_SIMPLEX, 0.45, (255,) * 3, 1, cv2.LINE_AA)
        return picture

    def box(self, start: Sequence[int], stop: Sequence[int], shape: Sequence[int]) -> list[float] | None:
        """A box in the input's pixels as `[left, top, width, height]` in shares of the view.

        In a volume it lies on the first slice shown that it crosses; None where there is none.
        """
        if not self.slices:
            box = [start[1], start[0], stop[1] - start[1], stop[0] - start[0]]
            size = [shape[1], shape[0]]
        else:
            crossed = [place for place, index in enumerate(self.slices) if start[2] <= index < stop[2]]
            if not crossed:
                return None
            left, top = self._corner(crossed[0])
            top += start[1] if self.flipped else shape[1] - stop[1]
            box = [left + start[0], top, stop[0] - start[0], stop[1] - start[1]]
            size = list(self.flat_size)
        return [round(value / whole, 4) for value, whole in zip(box, size * 2, strict=True)]

    @property
    def _columns(self) -> int:
        return math.ceil(math.sqrt(len(self.slices)))

    def _corner(self, place: int) -> tuple[int, int]:
        row, column = divmod(place, self._columns)
        return column * (self.grid[0] + 1), row * (self.grid[1] + 1)


def fit(size: Size, side: int) -> Size:
    """Shrink a size until neither side exceeds `side`."""
    factor = min(1.0, side / max(size))
    return max(1, round(size[0] * factor)), max(1, round(size[1] * factor))


def resize(pixels: np.ndarray, size: Size, *, average: bool = True) -> np.ndarray:
    """Enlarge in square pixels. Shrink by averaging, unless the values are labels."""
    if pixels.shape[1::-1] == size:
        return pixels
    shrinks = size[0] < pixels.shape[1] or size[1] < pixels.shape[0]
    return cv2.resize(
        pixels, size, interpolation=cv2.INTER_AREA if average and shrinks else cv2.INTER_NEAREST
    )


class SliceStack:
    """All of a volume's slices as a few tall pictures, of which the page shows one part at a time.

    The slices along the last axis lie one below the other, each turned as in the view.

    Attributes:
        per_strip: The slices in each picture but the last.
    """

    def __init__(self, view: FlatView) -> None:
        self._view, self._step = view, math.ceil(max(view.grid[:2]) / PREVIEW_SIDE)
        self.per_strip = _STRIP_HEIGHT // math.ceil(view.grid[1] / self._step)

    def slices(self, values: np.ndarray) -> np.ndarray:
        """`(*grid, ...)` as a view of `(slices, height, width, ...)`."""
        return np.moveaxis(self._view.turned(values)[:: self._step, :: self._step], 2, 0)

    def strips(self, slices: np.ndarray) -> list[np.ndarray]:
        """Views of those slices, one for each picture."""
        return [slices[first : first + self.per_strip] for first in range(0, len(slices), self.per_strip)]
