"""Knowing an image by its content, whatever its file is called."""

import hashlib
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from seg_uncertainty.core.console import progress_bar
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.job import Fingerprint
from seg_uncertainty.data.formats import files_of, open_image
from seg_uncertainty.data.items import Item

# Enough to tell a million images apart, and little enough to list them all in a checkpoint.
_DIGITS = 16
_MOST_VALUES = 2**26


def content_ids(items: Sequence[Item]) -> list[str | None]:
    """A short hash for each item's image. None if it cannot be read, which its next reader will report."""
    ids: list[str | None] = []
    for item in progress_bar(items, desc="hashing", unit="image", delay=2):
        try:
            ids.append(_hash(item.image)[:_DIGITS])
        except (InputError, OSError, MemoryError):
            ids.append(None)
    return ids


def _hash(path: Path) -> str:
    """Of the pixels, so that it survives another lossless format. Of a very large input, of its files."""
    with open_image(path) as source:
        if source.full_shape or math.prod(source.shape) * source.channels > _MOST_VALUES:
            return str(Fingerprint.of(*files_of(path)).sha256)
        pixels, _ = source.read()
        digest = hashlib.sha256(str(pixels.shape).encode())
        digest.update(np.ascontiguousarray(pixels, np.float32).data)
        return digest.hexdigest()
