"""The results of a slide: pyramidal OME-TIFFs, written from windows that come in any order."""

import itertools
import math
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import imagecodecs
import numpy as np
import tifffile

from seg_uncertainty.core.atomic import atomic_path
from seg_uncertainty.core.windows import Window
from seg_uncertainty.data.formats.slide import SlideSource
from seg_uncertainty.data.formats.slide_levels import tile_pieces
from seg_uncertainty.data.formats.source import ImageSource
from seg_uncertainty.data.result_formats.base import MapBlocks, Maps, ResultFiles, ResultFormat, WriteWindow

_TILE = 256


class SlideResults(ResultFormat):
    """A file for the labels, and one for each map."""

    reader = SlideSource
    windowed = True
    label_suffix, map_suffix, marker_suffix = ".tif", ".{map}.tif", ".wsi"

    def write_windows(self, source: ImageSource, files: ResultFiles, stack: ExitStack) -> WriteWindow:
        shape, sides = source.shape, source.sides
        code, palette = files.code, None
        if code.dtype == np.uint8:
            palette = np.full((3, 256), 65535, np.uint16)
            palette[:, list(code.colors)] = 257 * np.transpose(list(code.colors.values()))
        ids = stack.enter_context(_pyramid(files.labels, shape, sides, code.dtype.type(code.void), palette))
        fields = {
            name: stack.enter_context(_pyramid(path, shape, sides, np.float32("nan")))
            for name, path in files.maps.items()
        }

        def write(window: Window, labels: np.ndarray, maps: Maps) -> None:
            ids.write(window, code.encode(labels))
            for name, field in fields.items():
                field.write(window, maps[name])

        return write

    def read_maps(self, paths: Mapping[str, Path]) -> MapBlocks:
        with ExitStack() as files:
            saved = {name: files.enter_context(SlideSource(path)) for name, path in paths.items()}
            for window in next(iter(saved.values())).blocks():
                yield window, {name: file.read(window)[0][..., 0] for name, file in saved.items()}


class _Tiles:
    """Keeps a level in a temporary file until it is whole. A tile that is all `blank` takes no room."""

    def __init__(self, file: IO[bytes], shape: tuple[int, ...], blank: np.generic) -> None:
        self.shape, self._file, self._blank = shape, file, np.full((_TILE, _TILE), blank)
        self._offsets = np.full([math.ceil(size / _TILE) for size in shape], -1)

    def write(self, window: Window, values: np.ndarray) -> None:
        spans = (range(*part.indices(size)) for part, size in zip(window, self.shape, strict=True))
        for pieces in itertools.product(*(tile_pieces(span, _TILE) for span in spans)):
            place, inside, at = zip(*pieces, strict=True)
            if np.array_equal(values[at], self._blank[inside], equal_nan=True):
                continue
            tile = self._tile(place)
            tile[inside] = values[at]
            if self._offsets[place] < 0:
                self._offsets[place] = self._file.seek(0, 2)
            self._file.seek(self._offsets[place])
            self._file.write(tile.data)

    def encoded(self, halved: "_Tiles") -> Iterator[bytes]:
        """Each tile in turn. Every second pixel goes on to the next level, so that no label is mixed."""
        blank = imagecodecs.deflate_encode(self._blank.tobytes())
        for place in np.ndindex(self._offsets.shape):
            if self._offsets[place] < 0:
                yield bytes(blank)
                continue
            tile, half = self._tile(place), _TILE // 2
            halved.write(tuple(slice(at * half, (at + 1) * half) for at in place), tile[::2, ::2])
            yield bytes(imagecodecs.deflate_encode(tile.tobytes(), level=1))

    def _tile(self, place: tuple[int, ...]) -> np.ndarray:
        if self._offsets[place] < 0:
            return self._blank.copy()
        self._file.seek(self._offsets[place])
        stored = np.frombuffer(self._file.read(self._blank.nbytes), self._blank.dtype)
        return stored.reshape(_TILE, _TILE).copy()


@contextmanager
def _pyramid(
    path: Path,
    shape: tuple[int, ...],
    sides: tuple[float, ...] | None,
    blank: np.generic,
    palette: np.ndarray | None = None,
) -> Iterator[_Tiles]:
    count = max(0, math.ceil(math.log2(max(shape) / _TILE)))
    # tifffile's own UUID would hold this computer's address.
    metadata: dict[str, Any] = {"axes": "YX", "UUID": str(uuid.uuid4())}
    metadata |= dict(zip(("PhysicalSizeY", "PhysicalSizeX"), sides or (), strict=False))
    with atomic_path(path) as partial, ExitStack() as files:
        # Beside the results: the temporary folder is often small, or held in memory.
        levels = [
            _Tiles(
                files.enter_context(tempfile.TemporaryFile(dir=partial.parent)),
                tuple(math.ceil(size / 2**number) for size in shape),
                blank,
            )
            for number in range(count + 2)
        ]
        yield levels[0]
        # tifffile would pass over an error in closing a file that it has opened itself.
        with partial.open("wb") as handle, tifffile.TiffWriter(handle, bigtiff=True, ome=True) as file:
            for number, (level, halved) in enumerate(itertools.pairwise(levels)):
                dots = [1e4 / side / 2**number for side in reversed(sides or ())]
                file.write(
                    level.encoded(halved),
                    shape=level.shape,
                    dtype=blank.dtype,
                    tile=(_TILE, _TILE),
                    compression="zlib",
                    photometric="minisblack" if palette is None else "palette",
                    colormap=palette,
                    resolution=(dots[0], dots[1]) if dots else None,
                    resolutionunit="centimeter" if dots else None,
                    subifds=None if number else count,
                    subfiletype=int(number > 0),
                    metadata=None if number else metadata,
                )
