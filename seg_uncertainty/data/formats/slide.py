"""Whole slides, read window by window at a chosen resolution, and their empty glass."""

import math
from contextlib import ExitStack
from pathlib import Path

import cv2
import numpy as np
import tifffile

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.limits import MAX_PIXELS, MAX_RASTER_PIXELS, MAX_VALUES
from seg_uncertainty.core.resolution import TOLERANCE, alike
from seg_uncertainty.core.windows import Window, crop, grid, nearest_pixels, whole, widened
from seg_uncertainty.data.formats.no_data import find_valid, is_transparency
from seg_uncertainty.data.formats.resampling import resampled
from seg_uncertainty.data.formats.slide_levels import Level, check_layout, levels_of, plane_of, stated_mpp
from seg_uncertainty.data.formats.source import (
    ImageSource,
    Pixels,
    format_shape,
    is_inverting,
    reading,
    reduced_shape,
    shown_bands,
)
from seg_uncertainty.data.formats.tiff_checks import declared_nodata, declared_scaling, is_tiff

# For finding the glass of a slide that states no resolution: that of a 20× scan.
_USUAL_MPP = 0.5
_ALPHA_PROBE = 256
# In µm. Glass is judged on cells. Spaces of up to twice the reach belong to the tissue, and so does a margin.
_CELL, _REACH, _MARGIN = 8.0, 64.0, 16.0
_CELLS_AT_ONCE = 256
# In levels of 8 bits: the darkest glass, and how much its channels and its neighbourhood may differ.
_DARKEST, _TINT, _TEXTURE = 190, 20, 12


class SlideSource(ImageSource):
    """A slide at `mpp` µm per pixel, or else at full resolution. Labels are only read from the full level."""

    extensions = (".svs",)
    kind = "slide"
    windowed = True
    full_shape: tuple[int, ...]

    def __init__(self, path: Path, *, mask: bool = False, mpp: float | None = None) -> None:
        super().__init__(path, mask=mask)
        if mpp and (path.is_dir() or not is_tiff(path)):
            raise _unstated(path)
        self._files = ExitStack()
        with self._files:
            self._file = self._files.enter_context(tifffile.TiffFile(path))
            series = levels_of(path, self._file)
            self._series = {plane_of(each): each for each in series}
            self._levels: dict[tuple[int, ...], Level] = {}
            self.full_shape = plane_of(series[0])
            self._stated = stated_mpp(self._file, series[0])
            self._describe(series[0])
            if mpp:
                self._check_resolution(mpp)
            self.shape = self._shape_at(mpp) if mpp else self.full_shape
            if self._stated:
                self.sides = self._sides_of(self.shape)
                self.mpp = float(f"{math.sqrt(math.prod(self.sides)):.4g}")
            self._files = self._files.pop_all()

    @property
    def unit(self) -> str:
        return "mm²" if self.sides else "pixels"

    def pixel_size(self, window: Window) -> float:
        return math.prod(self.sides) / 1e6 if self.sides else 1.0

    def coordinates(self, points: np.ndarray) -> dict[str, np.ndarray]:
        """In pixels of the full resolution, as QuPath counts them."""
        rows, columns = ((points + 0.5) * np.divide(self.full_shape, self.shape)).astype(int).T
        return {"slide_x": columns, "slide_y": rows}

    def read(self, window: Window | None = None) -> Pixels:
        return self._read(self.shape, window or whole(self.shape))

    def reduced(self, max_side: int) -> Pixels:
        shape = reduced_shape(self.shape, max_side)
        pixels, valid = self._read(shape, whole(shape))
        return pixels[..., shown_bands(self)], valid

    def glass(self, window: Window) -> np.ndarray | None:
        if not self._has_glass:
            return None
        rows, columns = map(nearest_pixels, self._cells, self.shape, window)
        found = self._glass_in(tuple(slice(int(at[0]), int(at[-1]) + 1) for at in (rows, columns)))
        if not found.any():
            return None
        return found.take(columns - columns[0], axis=1)[rows - rows[0]]

    def is_all_glass(self) -> bool:
        if not self._has_glass:
            return False
        return all(self._glass_in(cells).all() for cells in grid(self._cells, (_CELLS_AT_ONCE,) * 2))

    def close(self) -> None:
        with self._lock:
            self._files.close()

    @property
    def _has_glass(self) -> bool:
        return not self.keeps_glass and self.channels == 3 and self.dtype == np.uint8 and self._is_color

    @property
    def _cell_side(self) -> float:
        return max(_CELL, *self._sides_of(self.shape))

    @property
    def _cells(self) -> tuple[int, ...]:
        """The shape of the coarse grid that glass is judged on."""
        return self._shape_at(self._cell_side)

    def _glass_in(self, cells: Window) -> np.ndarray:
        near = widened(cells, sum(_radii(self._cell_side)), self._cells)
        return crop(_find_glass(*self._read(self._cells, near), self._cell_side), near, cells)

    def _check_resolution(self, mpp: float) -> None:
        if not self._stated:
            raise _unstated(self.path)
        scanned = max(self._stated)
        if scanned > mpp * (1 + TOLERANCE):
            raise InputError(
                f"{self.path} was scanned at {scanned:.4g} µm per pixel, and has no finer detail "
                f"for {mpp:g}; give --mpp {scanned:.4g} or more"
            )

    def _describe(self, series: tifffile.TiffPageSeries) -> None:
        page, level = series.keyframe, self._level(self.full_shape)
        check_layout(self.path, self._file, series, mask=self._mask)
        limit = MAX_RASTER_PIXELS if page.is_tiled else MAX_PIXELS
        if math.prod(level.shape) > limit or math.prod(level.tile) * level.channels > MAX_VALUES:
            raise InputError(
                f"{self.path} is {format_shape(level.shape)} in pieces of {format_shape(level.tile)}; the "
                f"limit for a slide is {MAX_RASTER_PIXELS:,} pixels, in small tiles: export it so"
            )
        self.dtype, self.channels = level.dtype, level.channels
        self._check_dtype()
        self.lossy = page.compression == tifffile.COMPRESSION.JPEG
        self.nodata = declared_nodata(page)
        self._is_color = page.photometric != tifffile.PHOTOMETRIC.MINISBLACK
        if self.channels in (2, 4) and any(page.extrasamples[-1:]):
            middle = tuple(slice(size // 2, size // 2 + _ALPHA_PROBE) for size in level.shape)
            self.channels -= int(self._mask or is_transparency(level.read(middle)[0][..., -1]))
        if page.photometric == tifffile.PHOTOMETRIC.PALETTE:
            colors = (np.asarray(page.colormap).T >> 8).astype(np.uint8)
            self.palette = None if is_inverting(colors) else colors
        self.scaling = declared_scaling(page, self.channels)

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
            return self._measurements(pixels, valid)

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


def _find_glass(pixels: np.ndarray, valid: np.ndarray | None, side: float) -> np.ndarray:
    """Where RGB cells lie in a disc that is bright, colourless and even. No data counts as such.

    Evenness needs no guess at how white this scanner's glass is, and keeps pale tissue, fat and its spaces.
    """
    disc, inner = (cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * n + 1,) * 2) for n in _radii(side))
    known = True if valid is None else valid[..., None]
    low = cv2.erode(np.where(known, pixels, np.uint8(255)), disc).astype(np.int16)
    even = (cv2.dilate(np.where(known, pixels, np.uint8(0)), disc) - low <= _TEXTURE).all(axis=-1)
    centres = even & (low.min(axis=-1) >= _DARKEST) & (np.ptp(low, axis=-1) <= _TINT)
    return cv2.dilate(centres.view(np.uint8), inner).view(bool)


def _radii(side: float) -> tuple[int, int]:
    return math.ceil(_REACH / side), int((_REACH - _MARGIN) / side)
