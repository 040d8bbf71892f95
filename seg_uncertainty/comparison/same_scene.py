"""Whether two images of the same name, in two result folders, show the same scene."""

import numpy as np
from PIL import Image

from seg_uncertainty.comparison.scores import Scores

# Thumbnails of one scene correlate this well, also after fog, noise or compression.
_SIDE, _CORRELATION = 16, 0.9


def is_same_scene(a: Scores, b: Scores, name: str, *, measured: bool) -> bool:
    """True unless the files, the masks and the previews all differ."""
    first, second = a.images[name], b.images[name]
    if first.inputs and second.inputs and first.inputs.same_images_as(second.inputs):
        return True
    if measured and np.array_equal(first.counts[2], second.counts[2]):
        return True
    try:
        one, other = _thumbnail(a, name), _thumbnail(b, name)
    except OSError:  # a folder may be shared without its previews
        return True
    return bool(one @ other >= _CORRELATION * np.linalg.norm(one) * np.linalg.norm(other))


def _thumbnail(side: Scores, name: str) -> np.ndarray:
    with Image.open(side.results.folder.preview(name, "image")) as preview:
        grey = np.asarray(preview.convert("F").resize((_SIDE, _SIDE), Image.Resampling.BOX), float)
    return grey.ravel() - grey.mean()
