"""Opening a file of probabilities or logits, whatever its format. Nothing is ever unpickled.

The order of an array's axes is a word. k is the classes, y and x are a picture's rows and columns, and x, y
and z are a volume's axes as its NIfTI stores them. Axes of length 1, such as a batch, do not count.
"""

import math
import re
import warnings
import zipfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import IO

import numpy as np
import tifffile

from seg_uncertainty.core.archives import read_array
from seg_uncertainty.core.errors import InputError, import_extra
from seg_uncertainty.core.limits import MAX_TEXT_BYTES, MAX_VALUES
from seg_uncertainty.core.windows import Window, part_of
from seg_uncertainty.data.formats import open_image
from seg_uncertainty.data.formats.placing import (
    MaskPosition,
    PlacedMask,
    is_reordered,
    needs_placing,
    on_grid_of,
)
from seg_uncertainty.data.formats.raster import RasterSource
from seg_uncertainty.data.formats.scan import LPS_TO_RAS
from seg_uncertainty.data.formats.source import ImageSource, held_whole, reading
from seg_uncertainty.data.formats.tiff import is_placed
from seg_uncertainty.data.formats.tiff_checks import check_whole, declared_scaling, raising_logged_errors

ARRAY_EXTENSIONS = (".npy", ".npz")
_NNUNET_KEYS = ("probabilities", "softmax")
_KEYS = (*_NNUNET_KEYS, "probs", "logits")
_TIFF_NODATA = 42113
ORDERS = {2: ("kyx", "yxk"), 3: ("kzyx", "zyxk", "kxyz", "xyzk")}
_AXES = {2: "yx", 3: "xyz"}
# How nnU-Net's files show that its reader turned the scans: by the reader's name, or by what it noted.
_REORIENTED = re.compile(rb"IOWithReorient|reoriented_affine|original_orientation")


def for_dims(order: str, dims: int) -> str:
    """The order of a picture that matches a volume's, or the reverse."""
    if dims == 2:
        return order.replace("z", "")
    return order if "z" in order else order.replace("yx", "zyx").replace("xy", "xyz")


def channels_in(stored: Sequence[int], shape: Sequence[int], order: str) -> int | None:
    """The channels of an array in that order, for an image of that `shape`. None if it does not fit."""
    sides = dict(zip(_AXES[len(shape)], shape, strict=True))
    wanted = [sides[axis] for axis in order if sides.get(axis, 1) > 1]
    found = [size for size in stored if size != 1]
    if found == wanted:
        return 1
    channels = found.pop(0 if order[0] == "k" else -1) if found else 0
    return channels if channels and found == wanted else None


def distinct_orders(orders: Sequence[str], stored: Sequence[int], shape: Sequence[int]) -> list[str]:
    """The first of each group of fitting orders that read the array alike."""
    groups: dict[str, str] = {}
    for order in orders:
        if channels := channels_in(stored, shape, order):
            sizes = dict(zip(f"k{_AXES[len(shape)]}", (channels, *shape), strict=True))
            groups.setdefault("".join(axis for axis in order if sizes[axis] > 1), order)
    return list(groups.values())


def _aligned(array: np.ndarray, shape: Sequence[int], order: str) -> np.ndarray:
    """A view of it as `(K, *shape)`."""
    sizes = dict(zip(f"k{_AXES[len(shape)]}", (-1, *shape), strict=True))
    return array.reshape([sizes[axis] for axis in order]).transpose([order.index(axis) for axis in sizes])


class SavedArray:
    """An open file of values for each pixel and class. Opening reads only its header, where that is enough.

    Attributes:
        shape: As stored.
        orders: The orders that its format allows, the usual first. Empty where it allows any.
        like_nnunet: Whether it is an archive with nnU-Net's key.
        source: The same file as an image, if it is one.
    """

    def __init__(
        self,
        path: Path,
        shape: Sequence[int],
        dtype: np.dtype,
        load: Callable[[], np.ndarray],
        *,
        orders: tuple[str, ...] = (),
        like_nnunet: bool = False,
        source: ImageSource | None = None,
    ) -> None:
        if dtype.kind not in "buif":
            held = "a pickle, which is never loaded" if dtype.hasobject else f"{dtype} values"
            raise InputError(f"{path} holds {held}; save one array of numbers")
        self.path = path
        self.shape = tuple(map(int, shape))
        self.dtype = dtype
        self._load = load
        self.orders, self.like_nnunet, self.source = orders, like_nnunet, source

    def read(self, window: Window, shape: Sequence[int], order: str) -> np.ndarray:
        """A float32 copy `(K, *window)`, for an image of that `shape`. No data is NaN."""
        with held_whole(self.path), reading(self.path):
            return np.array(part_of(_aligned(self._load(), shape, order), window), np.float32, order="C")

    def close(self) -> None:
        self._load = partial(np.empty, 0)
        if self.source is not None:
            self.source.close()


class _Bands(RasterSource):
    def __init__(self, path: Path) -> None:
        # Its image has the position. The filter stays, since threads cannot each have their own.
        warnings.filterwarnings("ignore", "Dataset has no geotransform")
        super().__init__(path)
        self.read_as_image(math.nan)  # applies a declared scale, and takes no other number for a fill

    def _probe_alpha(self) -> bool:
        return False  # TIFF writers tag the last of four classes so


class _SavedRaster(SavedArray):
    """Read through GDAL, window by window."""

    def __init__(self, bands: ImageSource) -> None:
        self._bands, path = bands, bands.path
        shape = (*bands.shape, bands.channels)
        super().__init__(path, shape, bands.dtype, lambda: bands.read()[0], orders=("yxk",), source=bands)

    def read(self, window: Window, shape: Sequence[int], order: str) -> np.ndarray:
        bands, valid = self._bands.read(window)
        values = np.array(np.moveaxis(bands, -1, 0), np.float32, order="C")
        if valid is not None:
            # The logarithm of a probability of 0 is data.
            values[:, ~valid & ~np.isinf(values).any(axis=0)] = np.nan
        return values


def open_saved(path: Path, image: ImageSource, *, mask_position: MaskPosition | None = None) -> SavedArray:
    """A volume is turned as its scan is. Only one that is a mask, with a `mask_position`, is resampled."""
    with held_whole(path), reading(path):
        suffix = path.suffix.lower()
        if suffix == ".npy":
            return _mapped(path, image.windowed)
        if suffix == ".npz":
            return _archive(path, image)
        if suffix in (".tif", ".tiff") and (array := _tiff(path, image, mask_position)):
            return array
        source = open_image(path)
        if mask_position:
            source = on_grid_of(source, image, mask_position)
        elif needs_placing(source, image):
            source = _reordered(source, image)
        return _picture_or_volume(source)


def _reordered(volume: ImageSource, scan: ImageSource) -> ImageSource:
    if is_reordered(volume, scan):
        return PlacedMask(volume, scan)
    # An array that ITK saved without a place has its default header.
    if volume.shape == scan.shape and not np.array_equal(volume.geometry.affine, LPS_TO_RAS):
        volume.close()
        raise InputError(
            f"the header of {volume.path} places it elsewhere than {scan.path}; resample it to the scan, or "
            "if its voxels line up as they are stored, save it with the scan's header or as .npy"
        )
    return volume


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], np.dtype]:
    format = np.lib.format
    read = format.read_array_header_1_0 if format.read_magic(file)[0] == 1 else format.read_array_header_2_0
    shape, _, dtype = read(file)
    return shape, dtype


def _mapped(path: Path, windowed: bool) -> SavedArray:
    # Mapped anew for each window of a raster, so that the pages already read are let go.
    load = partial(np.load, path, mmap_mode="r", allow_pickle=False)
    with path.open("rb") as file:
        return SavedArray(path, *_header(file), load if windowed else cache(load))


def _archive(path: Path, image: ImageSource) -> SavedArray:
    with zipfile.ZipFile(path) as archive:
        names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
        key = next((key for key in _KEYS if key in names), names[0] if len(names) == 1 else None)
        if key is None:
            raise InputError(
                f"{path} holds the arrays {names!s:.200}; name one of them probabilities or logits"
            )
        with archive.open(f"{key}.npy") as file:
            shape, dtype = _header(file)
            if (
                not dtype.hasobject
                and math.prod(shape) * dtype.itemsize > archive.getinfo(file.name).file_size
            ):
                raise ValueError("its header claims more values than it holds")

    load = partial(read_array, path, key)
    _check_size(path, shape)
    like_nnunet = key in _NNUNET_KEYS
    if like_nnunet and len(shape) == 4 and len(image.shape) == 3 and _was_reoriented(path):
        return _turned_back(path, shape, dtype, load, image)
    return SavedArray(path, shape, dtype, cache(load), like_nnunet=like_nnunet)


def _was_reoriented(path: Path) -> bool:
    """Whether nnU-Net turned the scan to RAS, as the files beside its archive say. They are only searched."""
    for record in (path.with_suffix(".pkl"), path.with_name("plans.json")):
        with suppress(OSError), record.open("rb") as file:
            if _REORIENTED.search(file.read(MAX_TEXT_BYTES)):
                return True
    return False


def _turned_back(
    path: Path, shape: Sequence[int], dtype: np.dtype, load: Callable[[], np.ndarray], image: ImageSource
) -> SavedArray:
    """nnU-Net turns its labels back as the scan is stored, and leaves its `(K, z, y, x)` array in RAS."""
    orientations = import_extra("nibabel", "medical").orientations
    stored = orientations.io_orientation(image.geometry.affine)
    turn = orientations.ornt_transform(orientations.axcodes2ornt("RAS"), stored)
    sides = [shape[3 - axis] for axis in turn[:, 0].argsort()]

    def load_turned() -> np.ndarray:
        return orientations.apply_orientation(load().T, turn)

    return SavedArray(path, (*sides, shape[0]), dtype, cache(load_turned), orders=("xyzk",))


def _tiff(path: Path, image: ImageSource, mask_position: MaskPosition | None) -> SavedArray | None:
    """None for one that is a picture, with colours or an orientation to convert."""
    with tifffile.TiffFile(path) as file:
        series = file.series[0]
        check_whole(file, series)
        page = series.keyframe
        shape = series.shape
        dtype = np.dtype(series.dtype)
        if page.photometric not in (tifffile.PHOTOMETRIC.MINISBLACK, tifffile.PHOTOMETRIC.RGB):
            return None
        fits = image.full_shape or (page.imagelength, page.imagewidth) == image.shape
        bands = series.size == page.size and fits
        declared = _TIFF_NODATA in page.tags or declared_scaling(page, page.samplesperpixel)
        if bands and (image.windowed or is_placed(path, page) or declared):
            return _SavedRaster(on_grid_of(_Bands(path), image, mask_position or "auto"))
        if page.tags.valueof("Orientation", 1) != 1:
            return None

    def load() -> np.ndarray:
        with raising_logged_errors():
            return tifffile.imread(path, maxworkers=1)

    _check_size(path, shape)
    return SavedArray(path, shape, dtype, cache(load))


def _picture_or_volume(source: ImageSource) -> SavedArray:
    channels = source.channels
    orders = ("xyzk", "kxyz") if len(source.shape) == 3 else ("yxk",)
    if len(source.shape) == 2 and channels == 3 and not np.ptp(source.read()[0], axis=-1).any():
        channels = 1  # grey, saved as colour

    def load() -> np.ndarray:
        pixels, valid = source.read()
        if valid is not None and len(source.shape) == 2:  # a volume's no data is NaN already
            pixels = np.where(valid[..., None], pixels, np.float32("nan"))
        return pixels[..., :channels]

    return SavedArray(
        source.path, (*source.shape, channels), source.dtype, cache(load), orders=orders, source=source
    )


def _check_size(path: Path, shape: Sequence[int]) -> None:
    if math.prod(shape) > MAX_VALUES:
        raise InputError(
            f"{path} has the shape {tuple(shape)}, above the limit of {MAX_VALUES:,} values; save it as .npy "
            "or as a GeoTIFF, which are read in parts"
        )
