"""Writing PNG and JPEG files."""

import io
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from seg_uncertainty.core.atomic import write_bytes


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
