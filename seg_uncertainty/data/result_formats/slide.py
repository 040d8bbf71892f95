"""The results of a slide: pyramidal OME-TIFFs, written from windows that come in any order."""

import itertools
import math
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import tifffile

from seg_uncertainty.core.atomic import atomic_path
from seg_uncertainty.core.windows import Window
from seg_uncertainty.data.disk_array import TILE, DiskArray
from seg_uncertainty.data.formats.slide import SlideSource
from seg_uncertainty.data.formats.source import ImageSource
from seg_uncertainty.data.result_formats.base import MapBlocks, Maps, ResultFiles, ResultFormat, WriteWindow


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
            ids[window] = code.encode(labels)
            for name, field in fields.items():
                field[window] = maps[name]

        return write

    def read_maps(self, paths: Mapping[str, Path]) -> MapBlocks:
        with ExitStack() as files:
            saved = {name: files.enter_context(SlideSource(path)) for name, path in paths.items()}
            for window in next(iter(saved.values())).blocks():
                yield window, {name: file.read(window)[0][..., 0] for name, file in saved.items()}


def _encoded(level: DiskArray, halved: DiskArray) -> Iterator[bytes]:
    """Each tile in turn. Every second pixel goes on to the next level, so that no label is mixed."""
    blank, half = imagecodecs.deflate_encode(level.blank_tile.tobytes()), TILE // 2
    for place, tile in level.tiles():
        if tile is None:
            yield bytes(blank)
            continue
        halved[tuple(slice(at * half, (at + 1) * half) for at in place)] = tile[::2, ::2]
        yield bytes(imagecodecs.deflate_encode(tile.tobytes(), level=1))


@contextmanager
def _pyramid(
    path: Path,
    shape: tuple[int, ...],
    sides: tuple[float, ...] | None,
    blank: np.generic,
    palette: np.ndarray | None = None,
) -> Iterator[DiskArray]:
    count = max(0, math.ceil(math.log2(max(shape) / TILE)))
    # tifffile's own UUID would hold this computer's address.
    metadata: dict[str, Any] = {"axes": "YX", "UUID": str(uuid.uuid4())}
    metadata |= dict(zip(("PhysicalSizeY", "PhysicalSizeX"), sides or (), strict=False))
    with atomic_path(path) as partial, ExitStack() as files:
        shapes = [tuple(math.ceil(size / 2**number) for size in shape) for number in range(count + 2)]
        levels = [files.enter_context(closing(DiskArray(partial.parent, each, blank))) for each in shapes]
        yield levels[0]
        # tifffile would pass over an error in closing a file that it has opened itself.
        with partial.open("wb") as handle, tifffile.TiffWriter(handle, bigtiff=True, ome=True) as file:
            for number, (level, halved) in enumerate(itertools.pairwise(levels)):
                dots = [1e4 / side / 2**number for side in reversed(sides or ())]
                file.write(
                    _encoded(level, halved),
                    shape=level.shape,
                    dtype=blank.dtype,
                    tile=(TILE, TILE),
                    compression="zlib",
                    photometric="minisblack" if palette is None else "palette",
                    colormap=palette,
                    resolution=(dots[0], dots[1]) if dots else None,
                    resolutionunit="centimeter" if dots else None,
                    subifds=None if number else count,
                    subfiletype=int(number > 0),
                    metadata=None if number else metadata,
                )
