"""What every file format provides: its pixels, and where they lie."""

import errno
import math
import os
import struct
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Self

import cv2
import numpy as np

from seg_uncertainty.core.errors import InputError, SegUncertaintyWarning
from seg_uncertainty.core.limits import MAX_PIXELS, MAX_VALUES
from seg_uncertainty.core.windows import Window, grid, nearest_grid
from seg_uncertainty.data.formats.hounsfield import CtWindow
from seg_uncertainty.data.formats.no_data import find_valid, without_usual_fills

Pixels = tuple[np.ndarray, np.ndarray | None]

_BLOCK_VALUES = 2**21
# Their messages speak of a decoder's code, and not of the file.
_PYTHONS_OWN = (struct.error, ArithmeticError, AssertionError, AttributeError, IndexError, TypeError)


class Scaling(NamedTuple):
    """For each band, what a file declares its numbers to mean: `stored * scale + offset`."""

    scale: np.ndarray
    offset: np.ndarray

    @classmethod
    def of(cls, scales: Sequence[float], offsets: Sequence[float]) -> "Scaling | None":
        """None where it changes nothing. Some programs write a scale of 0 when they have none."""
        scale, offset = np.array(scales, float), np.array(offsets, float)
        scale[(scale == 0) | ~np.isfinite(scale)] = 1
        offset[~np.isfinite(offset)] = 0
        return cls(scale, offset) if (scale != 1).any() or offset.any() else None


class ImageSource:
    """An open file. Opening reads the header, and pixels are decoded when first asked for.

    A format sets `extensions`, gives `shape`, `channels` and `dtype`, and writes `_decode`.

    Attributes:
        kind: The key in `RESULT_FORMATS` of the format that its results are written in.
        windowed: Whether it is read a window at a time, and never held whole.
        aspect: A pixel's extent along the second axis over that along the first.
        shape: The spatial axes, as a viewer shows them.
        geometry: A `RasterGeometry`, a `VolumeGeometry`, or None for a picture.
        nodata: The value that the file declares to mean no data.
        scaling: The scale and offset that a TIFF declares. A scan's is always applied, and is not here.
        scaled_limit: Once that is applied, the largest value that 8 or 16 bits can stand for.
        palette: `(N, 3)` uint8, for a mask whose pixels are palette indices.
        bands: Those that the user chose to be shown, from 1.
        spacing: The distance between voxels along each axis, in mm where `unit` is mL.
        lossy: Whether compression has changed the values.
        full_shape: For a slide, its shape at full resolution.
        mpp: For a slide that states it, the µm of a pixel of `shape`.
        sides: The same for a pixel's height and its width.
        keeps_glass: Whether the user wants all of a slide mapped.
    """

    extensions: tuple[str, ...] = ()
    kind = "picture"
    windowed = False
    aspect = 1.0
    shape: tuple[int, ...]
    channels: int
    dtype: np.dtype
    geometry: Any = None
    nodata: float | None = None
    scaling: Scaling | None = None
    scaled_limit: float | None = None
    palette: np.ndarray | None = None
    lossy = False
    bands: tuple[int, ...] = ()
    spacing: tuple[float, ...] = (1.0, 1.0, 1.0)
    full_shape: tuple[int, ...] | None = None
    mpp: float | None = None
    sides: tuple[float, ...] | None = None
    keeps_glass = False

    def __init__(self, path: Path, *, mask: bool = False) -> None:
        self.path = path
        self._mask = mask
        self._lock = threading.Lock()
        self._whole: Pixels | None = None
        self._given_fill: float | None = None
        self._finds_fills = False

    @classmethod
    def open(cls, path: Path, mask: bool) -> "ImageSource | None":
        """None for a file of another format."""
        return cls(path, mask=mask) if path.name.lower().endswith(cls.extensions) else None

    @classmethod
    def files(cls, path: Path) -> list[Path]:
        """Those that hold an input of this format, if it is more than the file at its path."""
        return []

    @property
    def axis_codes(self) -> str | None:
        """For a scan, the direction in which each stored axis grows, such as `RAS`."""
        return None

    @property
    def unit(self) -> str:
        """Of `pixel_size`."""
        return "pixels" if len(self.shape) == 2 else "voxels"

    def pixel_size(self, window: Window) -> float | np.ndarray:
        """The area or volume of a pixel: one number, or one for each pixel of the window."""
        return 1.0

    def coordinates(self, points: np.ndarray) -> dict[str, np.ndarray]:
        """Where the pixels at these `(N, axes)` indices lie in the world, as columns of a table."""
        return {}

    def ct_window(self) -> CtWindow | None:
        """For a CT, the window that its file gives, or else that of soft tissue."""
        return None

    def read_as_image(
        self, no_data: float | None = None, *, finds_fills: bool = True, scaled: bool = True
    ) -> None:
        """From now on, give measurements. Masks and saved outputs are read without this.

        The value `no_data` becomes no data, and with `finds_fills` so do the usual fill values.
        With `scaled`, the file's `scaling` is applied.
        """
        self._given_fill = no_data
        self._finds_fills = finds_fills
        if scaled and self.scaling is not None:
            largest = 2**8 if self.dtype.itemsize == 1 else 2**16
            self.scaled_limit = float((largest * abs(self.scaling.scale) + abs(self.scaling.offset)).max())
            self.dtype = np.dtype(np.float32)

    def read(self, window: Window | None = None) -> Pixels:
        """Pixels `(*spatial, C)`, maybe read-only, and `valid (*spatial)` or None if all are."""
        with self._lock, held_whole(self.path), reading(self.path):
            if self._whole is None:
                self._whole = self._decode()
            pixels, valid = self._whole
        if window is not None:
            pixels = pixels[window]
            valid = None if valid is None else valid[window]
        return self._measurements(pixels, valid)

    def glass(self, window: Window) -> np.ndarray | None:
        """Where a slide is empty, or None if nowhere. A network may see it, but it is void in all results."""
        return None

    def is_all_glass(self) -> bool:
        return False

    def reduced(self, max_side: int) -> Pixels:
        """A copy of a 2D image to look at: no side above `max_side`, and only the shown bands."""
        pixels, valid = self.read()
        pixels = pixels[..., shown_bands(self)]
        height, width = shape = reduced_shape(self.shape, max_side)
        if shape == self.shape:
            return pixels, valid
        if valid is None and self.dtype.name in ("uint8", "uint16", "float32"):
            small = cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA)
            return small.reshape(*shape, -1), None
        nearest = nearest_grid(self.shape, shape)
        return pixels[nearest], None if valid is None else valid[nearest]

    def blocks(self) -> Iterator[Window]:
        """Windows of bounded size that cover the image, in an order that is quick to read."""
        return grid(self.shape, self._block_shape(max(1, _BLOCK_VALUES // self.channels)))

    def check_size(
        self, remedy: str = "cut it up, or convert it to a GeoTIFF, which is read in windows"
    ) -> None:
        size, pixels = format_shape(self.shape), math.prod(self.shape)
        if not pixels * self.channels:
            raise InputError(f"{self.path} has no pixels")
        if pixels > MAX_PIXELS:
            raise InputError(f"{self.path} is {size}, above the limit of {MAX_PIXELS:,} pixels; {remedy}")
        if pixels * self.channels > MAX_VALUES:
            raise InputError(
                f"{self.path} is {size} with {self.channels} channels, above the limit of "
                f"{MAX_VALUES:,} values; {remedy}"
            )
        self._check_dtype()

    def close(self) -> None:
        self._whole = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _decode(self) -> Pixels:
        raise NotImplementedError

    def _measurements(
        self, pixels: np.ndarray, valid: np.ndarray | None, bands: list[int] | slice = slice(None)
    ) -> Pixels:
        """What `read_as_image` asked for, of the stored numbers of these bands."""
        if self._given_fill is not None:
            valid = find_valid(pixels, self._given_fill, valid)
        if self._finds_fills:
            valid = without_usual_fills(pixels, valid)
        if self.scaling is not None and self.scaled_limit is not None:
            with np.errstate(over="ignore"):  # of a value that stands for no data
                pixels = (pixels * self.scaling.scale[bands] + self.scaling.offset[bands]).astype(np.float32)
        return pixels, valid

    def _block_shape(self, pixels: int) -> tuple[int, ...]:
        return (max(1, pixels // math.prod(self.shape[1:])), *self.shape[1:])

    def _check_dtype(self) -> None:
        if self.dtype.kind not in "buif":
            raise InputError(f"{self.path} holds {self.dtype} values; save real ones, such as the magnitude")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Name the file in whatever a decoder raises. On damaged bytes they raise nearly any type."""
    try:
        yield
    except (InputError, SegUncertaintyWarning):
        raise
    except Exception as error:
        if _lacks_memory(error):
            raise MemoryError from error
        check_link(path)
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"cannot read {path}: {error.strerror}") from error
        raise InputError(f"{path} is damaged or cut short{_detail(error)}; replace or remove it") from error


def _detail(error: Exception) -> str:
    """What a decoder said, in brackets, where that can mean something to the user."""
    cause = error.__cause__ or error
    words = " ".join(str(cause).split())[:200]
    if not words or isinstance(cause, _PYTHONS_OWN):
        return ""
    return f" ({words} is missing)" if type(error) is KeyError else f" ({words})"


@contextmanager
def held_whole(path: Path, *, unless: bool = False) -> Iterator[None]:
    """Around work on all of a picture or volume, where smaller tiles or batches would free nothing."""
    try:
        yield
    except Exception as error:
        if unless or not _lacks_memory(error):
            raise
        raise InputError(
            f"{path} does not fit in memory: pictures and scans are held whole, with their maps; allow "
            "more memory, cut it up, or convert a picture to a GeoTIFF, which is read in windows"
        ) from error


def _lacks_memory(error: Exception) -> bool:
    if isinstance(error, cv2.error):
        return error.code == cv2.Error.StsNoMem
    return isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM)


def shown_bands(source: ImageSource) -> list[int]:
    """The indices of the one or three that stand for an image. A volume's channels are not colours."""
    usual = range(3 if source.channels >= 3 and len(source.shape) == 2 else 1)
    return [band - 1 for band in source.bands] or list(usual)


def check_link(path: Path) -> None:
    if os.path.islink(path) and not os.path.exists(path):
        raise InputError(
            f"{path} is a link to {os.readlink(path)}, which cannot be reached; mount its drive, or mend it"
        )


def is_inverting(palette: np.ndarray) -> bool:
    """Whether a mask's palette is ImageJ's inverting table, which only changes how the labels are shown."""
    return palette.shape == (256, 3) and bool((np.arange(255, -1, -1) == palette.T).all())


def reduced_shape(shape: tuple[int, ...], max_side: int) -> tuple[int, ...]:
    scale = min(1.0, max_side / max(shape))
    return tuple(max(1, round(size * scale)) for size in shape)


def format_shape(shape: tuple[int, ...]) -> str:
    """Width by height for a picture, as viewers give it; a volume's axes in their own order."""
    return "×".join(map(str, shape[::-1] if len(shape) == 2 else shape))
