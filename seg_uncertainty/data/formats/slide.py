"""Whole slides, SVS and pyramidal TIFF, read window by window at a chosen resolution."""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import tifffile

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.limits import MAX_PIXELS, MAX_RASTER_PIXELS, MAX_VALUES
from seg_uncertainty.core.resolution import TOLERANCE, alike
from seg_uncertainty.core.windows import Window, whole, widened
from seg_uncertainty.data.formats.glass import CELL, context, find_glass
from seg_uncertainty.data.formats.slide_header import check_layout, levels_of, plane_of, stated_mpp
from seg_uncertainty.data.formats.slide_level import Level
from seg_uncertainty.data.formats.slide_writer import slide_writer
from seg_uncertainty.data.formats.source import (
    ImageSource,
    Pixels,
    ResultFiles,
    WriteWindow,
    find_valid,
    format_shape,
    is_inverting,
    is_transparency,
    reading,
    reduced_shape,
    shown_bands,
    without_fill,
)
from seg_uncertainty.data.formats.tiff_checks import is_tiff
from seg_uncertainty.data.resampling import resampled

# For finding the glass of a slide that states no resolution: that of a 20× scan.
_USUAL_MPP = 0.5
_ALPHA_PROBE = 256


class SlideSource(ImageSource):
    """A slide at `mpp` µm per pixel, or else at full resolution. Labels are only read from the full level.

    Attributes:
        sides: The height and width in µm of a pixel of `shape`, if the file states them.
    """

    extensions = (".svs",)
    kind, label_suffix, map_suffix, marker_suffix = "slide", ".tif", ".{map}.tif", ".wsi"
    windowed = True
    full_shape: tuple[int, ...]

    def __init__(self, path: Path, *, mask: bool = False, mpp: float | None = None) -> None:
        super().__init__(path, mask=mask)
        if mpp and (path.is_dir() or not is_tiff(path)):
            raise _unstated(path)
        self._files = ExitStack()
        with self._files:
            self._file = file = self._files.enter_context(tifffile.TiffFile(path))
            main, *_ = series = levels_of(path, file)
            self._series, self._levels = {plane_of(each): each for each in series}, dict[object, Level]()
            self.full_shape, self._stated = plane_of(main), stated_mpp(file, main)
            self._describe(main)
            if mpp and not self._stated:
                raise _unstated(path)
            if mpp and self._stated and max(self._stated) > mpp * (1 + TOLERANCE):
                raise InputError(
                    f"{path} was scanned at {max(self._stated):.4g} µm per pixel, and has no finer detail "
                    f"for {mpp:g}; give --mpp {max(self._stated):.4g} or more"
                )
            self.shape = self._shape_at(mpp) if mpp else self.full_shape
            self.sides = self._stated and self._sides_of(self.shape)
            self.mpp = float(f"{math.sqrt(math.prod(self.sides)):.4g}") if self.sides else None
            self._files = self._files.pop_all()

    @property
    def unit(self) -> str:
        return "mm²" if self.sides else "pixels"

    def pixel_size(self, window: Window) -> float:
        return math.prod(self.sides) / 1e6 if self.sides else 1.0

    def read(self, window: Window | None = None) -> Pixels:
        return self._read(self.shape, window or whole(self.shape))

    def reduced(self, max_side: int) -> Pixels:
        pixels, valid = self._read(shape := reduced_shape(self.shape, max_side), whole(shape))
        return pixels[..., shown_bands(self)], valid

    def glass(self, window: Window) -> np.ndarray | None:
        if self.channels != 3 or self.dtype != np.uint8 or not self._is_color:
            return None
        side = max(CELL, *self._sides_of(self.shape))
        cells = self._shape_at(side)
        axes = zip(window, self.shape, cells, strict=True)
        rows, columns = ((2 * np.arange(*part.indices(a)) + 1) * b // (2 * a) for part, a, b in axes)
        near = widened(
            tuple(slice(int(at[0]), int(at[-1]) + 1) for at in (rows, columns)), context(side), cells
        )
        found = find_glass(*self._read(cells, near), side)
        return found.take(columns - near[1].start, 1)[rows - near[0].start] if found.any() else None

    def write_windows(self, files: ResultFiles, stack: ExitStack) -> WriteWindow:
        return slide_writer(self.shape, self.sides, files, stack)

    @classmethod
    def read_maps(cls, paths: Mapping[str, Path]) -> Iterator[tuple[Window, dict[str, np.ndarray]]]:
        with ExitStack() as files:
            saved = {map: files.enter_context(cls(path)) for map, path in paths.items()}
            for window in next(iter(saved.values())).blocks():
                yield window, {map: each.read(window)[0][..., 0] for map, each in saved.items()}

    def close(self) -> None:
        with self._lock:
            self._files.close()

    def _describe(self, series: tifffile.TiffPageSeries) -> None:
        page, level = series.keyframe, self._level(self.full_shape)
        check_layout(self.path, self._file, series, mask=self._mask)
        limit = MAX_RASTER_PIXELS if page.is_tiled else MAX_PIXELS
        if math.prod(level.shape) > limit or math.prod(level.tile) * level.channels > MAX_VALUES:
            raise InputError(
                f"{self.path} is {format_shape(level.shape)} in parts of {format_shape(level.tile)}; the "
                f"limit for a slide is {MAX_RASTER_PIXELS:,} pixels, in small tiles: export it so"
            )
        self.dtype, self.channels = level.dtype, level.channels
        self._check_dtype()
        self.lossy = page.compression == tifffile.COMPRESSION.JPEG
        self.nodata = float(page.tags.valueof("GDAL_NODATA")) if "GDAL_NODATA" in page.tags else None
        self._is_color = page.photometric != tifffile.PHOTOMETRIC.MINISBLACK
        if self.channels in (2, 4) and any(page.extrasamples[-1:]):
            middle = tuple(slice(size // 2, size // 2 + _ALPHA_PROBE) for size in level.shape)
            self.channels -= int(self._mask or is_transparency(level.read(middle)[0][..., -1]))
        if page.photometric == tifffile.PHOTOMETRIC.PALETTE:
            colors = (np.asarray(page.colormap).T >> 8).astype(np.uint8)
            self.palette = None if is_inverting(colors) else colors

    def _read(self, shape: tuple[int, ...], window: Window) -> Pixels:
        """From the coarsest level that is fine enough for a grid of this shape."""
        finer = min(plane for plane in self._series if np.greater_equal(plane, shape).all())

        def read(part: Window) -> Pixels:
            with self._lock, reading(self.path):
                pixels, valid = self._level(finer).read(part)
            if pixels.shape[-1] > self.channels:
                valid = pixels[..., -1] > 0  # a missing tile is transparent too
                pixels = pixels[..., :-1] * valid[..., None]
            # What a mask leaves out is unpainted.
            valid = find_valid(pixels, self.nodata, None if self._mask else valid)
            return without_fill(pixels, valid, self.fill)

        return resampled(read, finer, shape, window, average=True)

    def _level(self, plane: tuple[int, ...]) -> Level:
        if plane not in self._levels:
            self._levels[plane] = Level(self._file, self._series[plane[0], plane[1]])
            self._files.callback(self._levels[plane].close)
        return self._levels[plane]

    def _sides_of(self, shape: tuple[int, ...]) -> tuple[float, ...]:
        axes = zip(self._stated or (_USUAL_MPP,) * 2, self.full_shape, shape, strict=True)
        return tuple(side * full / size for side, full, size in axes)

    def _shape_at(self, mpp: float) -> tuple[int, ...]:
        """A level that is near enough is taken as it is."""
        for plane in self._series:
            if all(alike(side, mpp) for side in self._sides_of(plane)):
                return plane
        axes = zip(self.full_shape, self._sides_of(self.full_shape), strict=True)
        return tuple(min(size, max(1, round(size * side / mpp))) for size, side in axes)

    def _block_shape(self, pixels: int) -> tuple[int, ...]:
        height, width = self._level(self.full_shape).tile
        return (min(height, max(1, pixels // width)), width * max(1, pixels // (height * width)))


def _unstated(path: Path) -> InputError:
    return InputError(
        f"{path} does not state the size of its pixels, so it cannot be read at the --mpp that was given or "
        "that the network was trained at; --mpp 0 takes its pixels as they are"
    )
