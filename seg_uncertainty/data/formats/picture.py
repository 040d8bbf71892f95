"""PNG, JPEG, BMP, GIF and WebP files, and the TIFFs whose colours need converting."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np
from PIL import ExifTags, GifImagePlugin, Image, ImageFile, PngImagePlugin, UnidentifiedImageError

from seg_uncertainty.core.atomic import write_bytes
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.limits import MAX_PNG_TEXT_BYTES
from seg_uncertainty.data.formats.georeference import OnTheMap, RasterGeometry, open_dataset, position_file
from seg_uncertainty.data.formats.no_data import find_valid
from seg_uncertainty.data.formats.png import encode_png
from seg_uncertainty.data.formats.source import ImageSource, Pixels, format_shape, is_inverting

_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "WEBP")
_DEEP_GREY = {"I;16": "uint16", "I;16B": "uint16", "I;16L": "uint16", "I": "int32", "F": "float32"}
# No PNG, JPEG or GIF packs more pixels into a byte. Below `_SMALL` pixels a false header costs little.
_MOST_PIXELS_PER_BYTE = 2**14
_SMALL = 2**24


class PictureSource(ImageSource):
    """A picture, as grey or RGB, upright. As a mask, a palette stays indices and one bit becomes bool."""

    extensions = (".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".webp")
    _turns_upright = True

    @classmethod
    def open(cls, path: Path, mask: bool) -> ImageSource:
        return (PlacedPicture if position_file(path) else cls)(path, mask=mask)

    def __init__(self, path: Path, *, mask: bool = False) -> None:
        super().__init__(path, mask=mask)
        with _open(path) as image:
            layout = str(image.tile[0].args) if image.format == "PNG" else ""
            # Pillow would cut these to 8 bits.
            self._deep_color = layout in ("RGB;16B", "RGBA;16B", "LA;16B")
            self._format = str(image.format)
            self._orientation = _orientation(image) if self._turns_upright else 1
            self.shape = image.size if self._orientation > 4 else image.size[::-1]
            self.lossy = image.format in ("JPEG", "MPO")
            self.dtype = np.dtype("uint16" if self._deep_color else _DEEP_GREY.get(image.mode, "uint8"))
            self.channels = 1 if image.mode in ("1", "L", "LA", *_DEEP_GREY) or layout == "LA;16B" else 3
            self.check_size()
            # A camera's MPO is a JPEG with previews behind it.
            if image.format not in ("MPO", "TIFF") and getattr(image, "is_animated", False):
                raise InputError(f"{path} is an animation; save each of its frames as a file")
            if mask and image.mode == "1":
                self.dtype = np.dtype(bool)
            if mask and image.mode == "P":
                self.channels, self.palette = 1, np.zeros((256, 3), np.uint8)
                self._whole = self._convert(image)
                colors = image.getpalette() or []
                self.palette.flat[: len(colors)] = colors
                if len(colors) == self.palette.size and is_inverting(self.palette):
                    self.palette = None

    def _decode(self) -> Pixels:
        with _open(self.path) as image:
            return self._convert(image)

    def _convert(self, image: Image.Image) -> Pixels:
        size = self.path.stat().st_size
        bounded = image.format in ("PNG", "JPEG", "GIF")
        if bounded and math.prod(self.shape) > max(_SMALL, size * _MOST_PIXELS_PER_BYTE):
            raise ValueError(f"{size:,} bytes cannot hold {format_shape(self.shape)} pixels")
        if self._deep_color:
            array = _read_deep_color(self.path, self.channels)
        elif (self._mask and image.mode == "P") or self.dtype != np.uint8:
            array = np.asarray(image).astype(self.dtype, copy=False)
            # Pillow's true is the byte 255, which NumPy does not expect of a bool.
            array = array.view(np.uint8) != 0 if self.dtype == bool else array
        else:
            # The one transparent colour of a mask is still a label.
            transparent = "A" in image.mode if self._mask else image.has_transparency_data
            mode = "L" if self.channels == 1 else "RGB"
            if transparent:
                mode += "A"
            array = np.asarray(image if image.mode == mode else image.convert(mode))
        array = upright(np.atleast_3d(array), self._orientation)
        return split_alpha(array, self.channels, mask=self._mask)


class PlacedPicture(OnTheMap, PictureSource):
    """A picture that a file beside it puts on the map."""

    # The position is that of the pixels as they are stored.
    _turns_upright = False

    def __init__(self, path: Path, *, mask: bool = False) -> None:
        super().__init__(path, mask=mask)
        driver = "JPEG" if self._format == "MPO" else self._format
        with open_dataset(path, driver) as dataset, dataset:
            self.geometry = RasterGeometry.of(dataset)


def upright(array: np.ndarray, orientation: int) -> np.ndarray:
    """Turn `(H, W, C)` as EXIF orientation 1 to 8 says."""
    if orientation > 4:
        array = array.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        array = array[:, ::-1]
    if orientation in (3, 4, 7, 8):
        array = array[::-1]
    return np.ascontiguousarray(array)


def split_alpha(array: np.ndarray, channels: int, *, mask: bool, nodata: float | None = None) -> Pixels:
    """What is wholly transparent is no data in an image, and the unpainted background in a mask."""
    if array.shape[-1] == channels:
        return array, find_valid(array, nodata)
    pixels, alpha = np.ascontiguousarray(array[..., :channels]), array[..., -1]
    if not mask:
        return pixels, find_valid(pixels, nodata, alpha)
    if alpha.min() == 0 and (not pixels.any() or (pixels == alpha.max()).all()):
        # All black or all white, on nothing: the shape is in the alpha alone.
        return np.repeat(alpha[..., None], channels, axis=-1), None
    return pixels * (alpha != 0)[..., None], None


class _StillGif(GifImagePlugin.GifImageFile):
    """On opening, Pillow would fill a frame of the claimed size, to clear the first one away with."""

    disposal_method = property(lambda self: 0, lambda self, method: None)


@contextmanager
def _open(path: Path) -> Iterator[ImageFile.ImageFile]:
    # Our own limit is checked instead, before any pixel is decoded.
    Image.MAX_IMAGE_PIXELS = None
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY = MAX_PNG_TEXT_BYTES
    # Given a name, Pillow maps the file into memory, and scrambles a TIFF that needs turning.
    with path.open("rb") as file:
        start = file.read(4)
        file.seek(0)
        try:
            with _StillGif(file) if start == b"GIF8" else Image.open(file, formats=_FORMATS) as image:
                yield image
        except UnidentifiedImageError as error:
            raise InputError(f"{path} {_what_it_is(path)}") from error
        except ValueError as error:
            if "MAX_TEXT" not in str(error):
                raise
            raise InputError(
                f"{path} holds text or a colour profile above the limit of {MAX_PNG_TEXT_BYTES >> 20} MiB; "
                "save it without its metadata"
            ) from error


def _what_it_is(path: Path) -> str:
    if path.suffix.lower() in (".shp", ".kml"):
        return "holds shapes, and no pixels; save them as GeoJSON or a GeoPackage, and give that as --masks"
    if path.suffix.lower() in (".json", ".geojson", ".xml", ".gpkg"):
        return "holds shapes or notes, and no pixels; annotations go in --masks"
    return "is not a PNG, JPEG, TIFF, BMP, GIF or WebP picture, or is damaged; convert or remove it"


def _orientation(image: Image.Image) -> int:
    # Pillow turns a TIFF itself. Its PNG reader would decode the whole picture in search of a late tag.
    found = 1 if image.format == "TIFF" else Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    return int(found) if found and found in range(1, 9) else 1


def _read_deep_color(path: Path, channels: int) -> np.ndarray:
    array = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
    if array is None:
        raise ValueError("its pixels cannot be decoded")
    return array[..., [0, 3] if channels == 1 else [2, 1, 0, 3][: array.shape[-1]]]


def write_paletted(path: Path, indices: np.ndarray, palette: np.ndarray) -> None:
    """`palette` is `(N, 3)` RGB or `(N, 4)` RGBA, with N at most 256."""
    write_bytes(path, encode_png(indices, palette))


def write_image(path: Path, pixels: np.ndarray, quality: int = 90) -> None:
    """Grey, RGB or RGBA, as the PNG that the path names, or as a JPEG of that `quality`.

    OpenCV only encodes: its own writing reports a full disk by returning False.
    """
    if path.suffix == ".png":
        write_bytes(path, encode_png(pixels))
        return
    if pixels.ndim == 3:
        pixels = cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR)
    encoded, content = cv2.imencode(path.suffix, pixels, [cv2.IMWRITE_JPEG_QUALITY, quality])
    if not encoded:
        raise OSError(f"{path} could not be encoded at {pixels.shape[1]}×{pixels.shape[0]}")
    write_bytes(path, content.tobytes())
