"""The bundled image of nuclei, as a small data set for the demo."""

from itertools import product
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

from seg_uncertainty.core.atomic import atomic_path, write_text

CLASSES = "id,name,color\n0,background,#000000\n1,dim,#2f8fd8\n2,bright,#5fd068\n"
_GAIN = 2
ROWS = ("top", "upper", "middle", "lower", "bottom")
COLUMNS = ("left", "midleft", "centre", "midright", "right")


def write_data(folder: Path) -> None:
    """Tiles of the image and their masks, as a user's data would be laid out.

    The right column is for training. The others go to calibration and to the test like a chessboard's
    squares, so that the two sets are alike and share no pixel.
    """
    package = Path(__file__).resolve().parents[1]
    # A wheel holds the data inside the package, and a checkout beside it.
    source = (package / "_data" if (package / "_data").is_dir() else package.parent / "data") / "nuclei"
    image = tifffile.imread(source / "image.tif")
    labels = by_brightness(image, tifffile.imread(source / "instances.tif"))
    # A page stretches each 16-bit tile by itself, which would hide which nuclei are the bright ones.
    image = (image * _GAIN).clip(0, 255).astype(np.uint8)
    side = len(image) // len(ROWS)
    for (y, row), (x, column) in product(enumerate(ROWS), enumerate(COLUMNS)):
        split = "train" if column == "right" else "val" if (x + y) % 2 else "test"
        for kind, pixels in (("images", image), ("masks", labels)):
            with atomic_path(folder / split / kind / f"{row}_{column}.png") as partial:
                Image.fromarray(pixels[y * side : (y + 1) * side, x * side : (x + 1) * side]).save(partial)
    write_text(folder / "classes.csv", CLASSES)


def by_brightness(image: np.ndarray, instances: np.ndarray) -> np.ndarray:
    """Numbered nuclei to the three classes. A nucleus is bright if its mean is above the median of all."""
    numbers, places = np.unique(instances, return_inverse=True)
    means = np.bincount(places.ravel(), image.ravel()) / np.bincount(places.ravel())
    classes = (numbers > 0) * (1 + (means > np.median(means[numbers > 0])))
    return classes[places].astype(np.uint8)
