"""The bundled image of nuclei, as a small data set for the demo."""

from pathlib import Path

import cv2
import numpy as np
import tifffile
from PIL import Image

from seg_uncertainty.core.atomic import atomic_path, write_text

CLASSES = "id,name,color\n0,background,#000000\n1,nucleus,#2f8fd8\n2,boundary,#f2f2f2\n"
_BOUNDARY_WIDTH = 2


def write_data(folder: Path) -> None:
    """The four quarters of the image and their masks, as a user's data would be laid out."""
    package = Path(__file__).resolve().parents[1]
    # A wheel holds the data inside the package, and a checkout beside it.
    source = (package / "_data" if (package / "_data").is_dir() else package.parent / "data") / "nuclei"
    image, labels = tifffile.imread(source / "image.tif"), outlined(tifffile.imread(source / "instances.tif"))
    halves = (slice(0, len(image) // 2), slice(len(image) // 2, None))
    for rows, height in zip(halves, ("top", "bottom"), strict=True):
        for columns, side, split in zip(halves, ("left", "right"), ("test", "train"), strict=True):
            for kind, pixels in (("images", image), ("masks", labels)):
                with atomic_path(folder / split / kind / f"{height}_{side}.png") as partial:
                    Image.fromarray(pixels[rows, columns]).save(partial)
    write_text(folder / "classes.csv", CLASSES)


def outlined(instances: np.ndarray) -> np.ndarray:
    """Numbered nuclei to the three classes. A boundary pixel has another number within reach."""
    reach = np.ones((2 * _BOUNDARY_WIDTH + 1,) * 2, np.uint8)
    mixed = cv2.morphologyEx(instances, cv2.MORPH_GRADIENT, reach) > 0
    return ((instances > 0) * (1 + mixed)).astype(np.uint8)
