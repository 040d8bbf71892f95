"""Results of ordinary pictures, and the PNG and JPEG files that show any result."""

import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image

from seg_uncertainty.core.atomic import atomic_path, write_bytes
from seg_uncertainty.core.label_code import LabelCode
from seg_uncertainty.data.images import Window
from seg_uncertainty.results.fields import Fields
from seg_uncertainty.results.folder import ResultFolder


def write_picture(folder: ResultFolder, name: str, fields: Fields, code: LabelCode) -> None:
    ids = code.encode(fields.labels)
    # With exactly 256 classes only the void label needs 16 bits, and most pictures have none.
    if max(code.colors) <= 255 and ids.max() <= 255:
        palette = np.zeros((256, 3), np.uint8)
        palette[list(code.colors)] = list(code.colors.values())
        write_paletted(folder.labels(name, "picture"), ids.astype(np.uint8), palette)
    else:
        write_image(folder.labels(name, "picture"), ids)
    # Deflate takes some thirty times as long, and saves about an eighth on these maps.
    arrays: dict[str, Any] = fields.maps
    with atomic_path(folder.maps(name, "picture")) as partial, partial.open("wb") as file:
        np.savez(file, **arrays)


def read_picture_maps(
    folder: ResultFolder, name: str, maps: Sequence[str]
) -> Iterator[tuple[Window, dict[str, np.ndarray]]]:
    with folder.maps(name, "picture").open("rb") as file, np.load(file) as archive:
        yield (slice(None), slice(None)), {map: archive[map] for map in maps}


def write_paletted(path: Path, indices: np.ndarray, palette: np.ndarray) -> None:
    """`palette` is `(N, 3)` RGB or `(N, 4)` RGBA, with N at most 256."""
    picture = Image.fromarray(indices)
    picture.putpalette(palette.tobytes(), "RGBA"[: palette.shape[1]])
    content = io.BytesIO()
    picture.save(content, "PNG", compress_level=1)
    write_bytes(path, content.getvalue())


def write_image(path: Path, pixels: np.ndarray) -> None:
    """Grey, RGB or RGBA, as the PNG or JPEG that the path names.

    OpenCV only encodes: its own writing reports a full disk by returning False.
    """
    if pixels.ndim == 3:
        pixels = cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR if pixels.shape[2] == 3 else cv2.COLOR_RGBA2BGRA)
    options = [cv2.IMWRITE_JPEG_QUALITY, 90] if path.suffix == ".jpg" else []
    encoded, content = cv2.imencode(path.suffix, pixels, options)
    if not encoded:
        raise OSError(f"{path} could not be encoded at {pixels.shape[1]}×{pixels.shape[0]}")
    write_bytes(path, content.tobytes())
