"""Slices of whole numbers as a script, which `templates/grids.js` reads.

A page on a disk may neither fetch a file nor read a picture's pixels, but may run a script.
"""

import base64
import json
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
from isal import isal_zlib

from seg_uncertainty.core.atomic import write_text
from seg_uncertainty.core.classes import VOID, ClassTable

_BEFORE, _AFTER = "document.currentScript.grids = ", ";\n"
# The Hounsfield units of 12 bits. `templates/window.js` has the same.
_LEAST_UNITS, _MOST_UNITS = -1024, 3071


def write_class_grids(path: Path, layers: Mapping[str, np.ndarray], classes: ClassTable) -> None:
    """`(slices, height, width)` layers of channel indices."""
    dtype = "u1" if len(classes) < 256 else "<u2"
    _write(path, layers, lambda labels: (labels - VOID).astype(dtype))


def write_unit_grids(path: Path, units: np.ndarray) -> None:
    """`(slices, height, width)` Hounsfield units. They are stored from 1 up, and no data as 0."""

    def stored(values: np.ndarray) -> np.ndarray:
        steps = values.astype(np.float32).round().clip(_LEAST_UNITS, _MOST_UNITS) - _LEAST_UNITS + 1
        return np.nan_to_num(steps).astype("<u2")

    _write(path, {"units": units}, stored)


def _write(path: Path, layers: Mapping[str, np.ndarray], stored: Callable[[np.ndarray], np.ndarray]) -> None:
    def packed(values: np.ndarray) -> str:
        return base64.b64encode(isal_zlib.compress(stored(values).tobytes())).decode()

    height, width = next(iter(layers.values())).shape[1:]
    slices = {layer: [packed(each) for each in grids] for layer, grids in layers.items()}
    write_text(path, _BEFORE + json.dumps({"width": width, "height": height, "layers": slices}) + _AFTER)


def read_class_grids(path: Path) -> dict[str, np.ndarray]:
    """Each layer's channel indices, as `(slices, height, width)`."""
    content = json.loads(path.read_text("utf-8").removeprefix(_BEFORE).removesuffix(_AFTER))
    height, width = content["height"], content["width"]

    def unpacked(text: str) -> np.ndarray:
        stored = zlib.decompressobj().decompress(base64.b64decode(text), 2 * height * width)
        values = np.frombuffer(stored, "u1" if len(stored) == height * width else "<u2")
        return values.reshape(height, width).astype(np.int16) + VOID

    return {layer: np.stack(list(map(unpacked, slices))) for layer, slices in content["layers"].items()}
