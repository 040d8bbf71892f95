"""Slices of whole numbers as a script, which `templates/grids.js` reads.

A page on a disk may neither fetch a file nor read a picture's pixels, but may run a script.
"""

import base64
import json
import zlib
from pathlib import Path

import numpy as np

from seg_uncertainty.core.classes import VOID

_BEFORE, _AFTER = "document.currentScript.grids = ", ";\n"


def read_class_grids(path: Path) -> dict[str, np.ndarray]:
    """Each layer's channel indices, as `(slices, height, width)`."""
    content = json.loads(path.read_text("utf-8").removeprefix(_BEFORE).removesuffix(_AFTER))
    height, width = content["height"], content["width"]

    def unpacked(text: str) -> np.ndarray:
        stored = zlib.decompressobj().decompress(base64.b64decode(text), 2 * height * width)
        values = np.frombuffer(stored, "u1" if len(stored) == height * width else "<u2")
        return values.reshape(height, width).astype(np.int16) + VOID

    return {layer: np.stack(list(map(unpacked, slices))) for layer, slices in content["layers"].items()}
