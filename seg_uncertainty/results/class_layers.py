"""The page's layers of classes: as pictures, and as numbers for outlines and for naming a pixel's class."""

import base64
import json
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from seg_uncertainty.core.atomic import write_text
from seg_uncertainty.core.classes import VOID, ClassTable
from seg_uncertainty.data.picture_files import write_image, write_paletted

_WRONG = np.array([[0, 0, 0, 0], [255, 32, 32, 255]], np.uint8)


def write_class_pictures(
    layers: Mapping[str, np.ndarray], classes: ClassTable, path_of: Callable[[str], Path]
) -> None:
    """Each `(height, width)` layer, and with the truth among them the errors."""
    # The first entry is for VOID, and is transparent.
    palette = np.array([(0, 0, 0, 0), *((*color, 255) for color in classes.palette)], np.uint8)
    for layer, labels in layers.items():
        if len(palette) <= 256:
            write_paletted(path_of(layer), (labels - VOID).astype(np.uint8), palette)
        else:
            write_image(path_of(layer), palette[labels - VOID])
    if "truth" in layers:
        labels, truth = layers["labels"], layers["truth"]
        wrong = (labels != truth) & (labels != VOID) & (truth != VOID)
        write_paletted(path_of("errors"), wrong.view(np.uint8), _WRONG)


def write_class_grids(path: Path, layers: Mapping[str, np.ndarray], classes: ClassTable) -> None:
    """`(slices, height, width)` layers as a script, which `templates/grids.js` reads.

    A page on a disk may neither fetch a file nor read a picture's pixels, but may run a script.
    """
    dtype = "u1" if len(classes) < 256 else "<u2"
    packed = {
        layer: [
            base64.b64encode(zlib.compress((each - VOID).astype(dtype).tobytes(), 1)).decode()
            for each in slices
        ]
        for layer, slices in layers.items()
    }
    height, width = layers["labels"].shape[1:]
    content = json.dumps({"width": width, "height": height, "layers": packed})
    write_text(path, f"document.currentScript.grids = {content};\n")
