"""A 2D array that is too large for memory."""

import itertools
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from seg_uncertainty.core.windows import Window
from seg_uncertainty.data.formats.slide_levels import tile_pieces

TILE = 256

Place = tuple[int, ...]


class DiskArray:
    """Is written and read by windows. It lies in a temporary file, where a tile of `blank` takes no room.

    Give a `folder` beside the results: the system's temporary folder is often small, or held in memory.
    """

    def __init__(self, folder: Path, shape: tuple[int, ...], blank: np.generic) -> None:
        self.shape, self.blank_tile = shape, np.full((TILE, TILE), blank)
        folder.mkdir(parents=True, exist_ok=True)
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._offsets = np.full([math.ceil(size / TILE) for size in shape], -1)

    def __setitem__(self, window: Window, values: np.ndarray) -> None:
        for place, inside, at in self._parts(window):
            tile = self._tile(place)
            tile[inside] = values[at]
            if self._offsets[place] < 0:
                if tile.tobytes() == self.blank_tile.tobytes():
                    continue
                self._offsets[place] = self._file.seek(0, 2)
            self._file.seek(self._offsets[place])
            self._file.write(tile.data)

    def __getitem__(self, window: Window) -> np.ndarray:
        values = np.empty([len(span) for span in self._spans(window)], self.blank_tile.dtype)
        for place, inside, at in self._parts(window):
            values[at] = self._tile(place)[inside]
        return values

    def tiles(self) -> Iterator[tuple[Place, np.ndarray | None]]:
        """Each tile in row-major order, with None for those that were left blank."""
        for place in np.ndindex(self._offsets.shape):
            yield place, None if self._offsets[place] < 0 else self._tile(place)

    def close(self) -> None:
        self._file.close()

    def _spans(self, window: Window) -> list[range]:
        return [range(*part.indices(size)) for part, size in zip(window, self.shape, strict=True)]

    def _parts(self, window: Window) -> Iterator[tuple[Place, Window, Window]]:
        """Each tile that a window touches, and the pixels that they share: in the tile, and in the window."""
        for pieces in itertools.product(*(tile_pieces(span, TILE) for span in self._spans(window))):
            place, inside, at = zip(*pieces, strict=True)
            yield place, inside, at

    def _tile(self, place: Place) -> np.ndarray:
        if self._offsets[place] < 0:
            return self.blank_tile.copy()
        tile = np.empty_like(self.blank_tile)
        self._file.seek(self._offsets[place])
        self._file.readinto(tile.data)
        return tile
