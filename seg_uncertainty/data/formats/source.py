"""What every file format provides: reading its pixels, and writing results in its geometry."""

import errno
import math
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Self

import cv2
import numpy as np

from seg_uncertainty.core.atomic import atomic_path
from seg_uncertainty.core.errors import InputError, SegUncertaintyWarning
from seg_uncertainty.core.label_code import LabelCode
from seg_uncertainty.core.limits import MAX_PIXELS, MAX_VALUES
from seg_uncertainty.core.windows import Window, grid
from seg_uncertainty.data.npy_writer import npy_writer
from seg_uncertainty.data.picture_files import write_image, write_paletted

Pixels = tuple[np.ndarray, np.ndarray | None]
Maps = Mapping[str, np.ndarray]
WriteWindow = Callable[[Window, np.ndarray, Maps], None]
WriteBands = Callable[[Window, np.ndarray], None]

_BLOCK_VALUES = 2**21


class ResultFiles(NamedTuple):
    """Where an input's labels and maps go, and how the labels are written. Maps may share a file."""

    labels: Path
    maps: dict[str, Path]
    code: LabelCode
    compact: bool = False  # the maps come as float16, and should take as little room as they can


class ImageSource:
    """An open file. Opening reads the header, and pixels are decoded when first asked for.

    A format sets `extensions`, gives `shape`, `channels` and `dtype`, and writes `_decode`. Its results are
    a picture's, unless it also has a `kind` and suffixes of its own, `write_results` and `read_maps`.

    Attributes:
        windowed: Whether it is read, and its results are written, a window at a time.
        marker_suffix: Of the empty file that shows an input's kind. At most four characters.
        copy_suffixes: Of the further files in which it writes the labels, in place of `label_suffix`.
        aspect: A pixel's extent along the second axis over that along the first.
        shape: The spatial axes, as a viewer shows them.
        geometry: A `RasterGeometry`, a `VolumeGeometry`, or None for a picture.
        nodata: The value that the file declares to mean no data.
        fill: A value that the user says means no data too.
        palette: `(N, 3)` uint8, for a mask whose pixels are palette indices.
        bands: Those that the user chose to be shown, from 1.
        spacing: The distance between voxels along each axis, in mm where `unit` is mL.
        lossy: Whether compression has changed the values.
        full_shape: For a slide, its shape at full resolution.
        mpp: For a slide that states it, the µm of a pixel of `shape`.
    """

    extensions: tuple[str, ...] = ()
    kind, label_suffix, map_suffix, marker_suffix = "picture", ".png", ".npz", ".pic"
    probability_suffix = ".npy"
    copy_suffixes: tuple[str, ...] = ()
    windowed = False
    aspect = 1.0
    shape: tuple[int, ...]
    channels: int
    dtype: np.dtype
    geometry: Any = None
    nodata: float | None = None
    fill: float | None = None
    palette: np.ndarray | None = None
    lossy = False
    bands: tuple[int, ...] = ()
    spacing: tuple[float, ...] = (1.0, 1.0, 1.0)
    full_shape: tuple[int, ...] | None = None
    mpp: float | None = None

    def __init__(self, path: Path, *, mask: bool = False) -> None:
        self.path = path
        self._mask = mask
        self._lock = threading.Lock()
        self._whole: Pixels | None = None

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

    def read(self, window: Window | None = None) -> Pixels:
        """Pixels `(*spatial, C)` as stored, maybe read-only, and `valid (*spatial)` or None if all are."""
        with self._lock, held_whole(self.path), reading(self.path):
            if self._whole is None:
                self._whole = self._decode()
            pixels, valid = self._whole
        if window is not None:
            pixels, valid = pixels[window], None if valid is None else valid[window]
        return without_fill(pixels, valid, self.fill)

    def glass(self, window: Window) -> np.ndarray | None:
        """Where a slide is empty, or None if nowhere. A network may see it, but it is void in all results."""
        return None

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
        centres = [
            (2 * np.arange(new) + 1) * old // (2 * new) for old, new in zip(self.shape, shape, strict=True)
        ]
        return pixels[np.ix_(*centres)], None if valid is None else valid[np.ix_(*centres)]

    def blocks(self) -> Iterator[Window]:
        """Windows of bounded size that cover the image, in an order that is quick to read."""
        return grid(self.shape, self._block_shape(max(1, _BLOCK_VALUES // self.channels)))

    def write_results(self, files: ResultFiles, labels: np.ndarray, maps: Maps) -> None:
        """Write the whole of the labels, which are channel indices or VOID, and of the maps."""
        ids, colors = files.code.encode(labels), files.code.colors
        # With exactly 256 classes only the void label needs 16 bits, and most pictures have none.
        if max(colors) <= 255 and ids.max() <= 255:
            palette = np.zeros((256, 3), np.uint8)
            palette[list(colors)] = list(colors.values())
            write_paletted(files.labels, ids.astype(np.uint8), palette)
        else:
            write_image(files.labels, ids)
        if not maps:
            return
        # Deflate takes some thirty times as long, and saves about an eighth on float32 maps.
        with atomic_path(*{*files.maps.values()}) as partial, partial.open("wb") as file:
            (np.savez_compressed if files.compact else np.savez)(file, **dict[str, Any](maps))

    def write_windows(self, files: ResultFiles, stack: ExitStack) -> WriteWindow:
        """For a `windowed` format, in place of `write_results`. The files appear as `stack` closes."""
        raise NotImplementedError

    def write_probabilities(self, path: Path, classes: int, dtype: np.dtype, stack: ExitStack) -> WriteBands:
        """Takes `(K, *window)` blocks. The file appears as `stack` closes."""
        return npy_writer(path, (classes, *self.shape), dtype, stack)

    @classmethod
    def read_maps(cls, paths: Mapping[str, Path]) -> Iterator[tuple[Window, dict[str, np.ndarray]]]:
        """Windows that cover the saved maps of these names. An empty window is the whole."""
        with next(iter(paths.values())).open("rb") as file, np.load(file) as archive:
            yield (), {map: archive[map] for map in paths}

    def close(self) -> None:
        self._whole = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _decode(self) -> Pixels:
        raise NotImplementedError

    def _block_shape(self, pixels: int) -> tuple[int, ...]:
        return (max(1, pixels // math.prod(self.shape[1:])), *self.shape[1:])

    def _check_size(
        self, remedy: str = "cut it up, or convert it to a GeoTIFF, which is read in parts"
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
        cause = " ".join(str(error.__cause__ or error).split())[:200] or type(error).__name__
        cause = f"{cause} is missing" if type(error) is KeyError else cause
        raise InputError(f"{path} is damaged or cut short ({cause}); replace or remove it") from error


@contextmanager
def held_whole(path: Path, *, unless: bool = False) -> Iterator[None]:
    """Around work on all of a picture or volume, where smaller tiles or batches would free nothing."""
    try:
        yield
    except Exception as error:
        if unless or not _lacks_memory(error):
            raise
        raise InputError(
            f"{path} does not fit in memory: pictures and volumes are held whole, with their maps; allow "
            "more memory, cut it up, or convert a picture to a GeoTIFF, which is read in parts"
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


def find_valid(
    pixels: np.ndarray, nodata: float | None = None, alpha: np.ndarray | None = None
) -> np.ndarray | None:
    """Where `(*spatial, C)` pixels hold data, or None if everywhere."""
    tests = [] if alpha is None else [alpha > 0]
    if pixels.dtype.kind == "f":
        tests.append(np.isfinite(pixels).all(axis=-1))
    if nodata is not None and math.isfinite(nodata):
        with np.errstate(over="ignore"):
            differs = pixels != nodata
        if pixels.dtype.kind == "f" and 3.4e38 <= abs(nodata) <= 3.403e38:
            # The end of float32's range is shown, and so typed, with any number of digits.
            differs &= np.sign(nodata) * pixels < 3.399e38
        # Pure red has a 0 and a 255 in it, so black and white count only where all bands agree.
        ordinary = nodata == 0 or (nodata == 255 and pixels.dtype == np.uint8)
        tests.append(differs.any(axis=-1) if ordinary else differs.all(axis=-1))
    valid = np.logical_and.reduce(tests)
    return None if valid.all() else valid


def without_fill(pixels: np.ndarray, valid: np.ndarray | None, fill: float | None) -> Pixels:
    return pixels, valid if fill is None else find_valid(pixels, fill, valid)


def is_transparency(band: np.ndarray) -> bool:
    """Whether a band tagged as alpha is that. TIFF writers tag any fourth band so, near infrared included."""
    full = 1 if band.dtype.kind in "bf" else np.iinfo(band.dtype).max
    # A change of type often leaves the band's values as they were.
    with np.errstate(over="ignore"):
        opaque = max(np.count_nonzero(band == value) for value in {full, 255, 65535})
    return bool(2 * opaque >= np.count_nonzero(band > 0))


def is_inverting(palette: np.ndarray) -> bool:
    """Whether a mask's palette is ImageJ's inverting table, which only changes how the labels are shown."""
    return palette.shape == (256, 3) and bool((np.arange(255, -1, -1) == palette.T).all())


def reduced_shape(shape: tuple[int, ...], max_side: int) -> tuple[int, ...]:
    scale = min(1.0, max_side / max(shape))
    return tuple(max(1, round(size * scale)) for size in shape)


def format_shape(shape: tuple[int, ...]) -> str:
    """Width by height for a picture, as viewers give it; a volume's axes in their own order."""
    return "×".join(map(str, shape[::-1] if len(shape) == 2 else shape))
