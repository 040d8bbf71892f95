"""Knowing a training image by its content, whatever its file is called.

An image has up to two ids. One is a hash of its pixels, which survives any lossless format. The other finds a
lossy copy: it is a hash of the mask, a dash, and 64 bits of the picture's coarse look.
"""

import hashlib
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress

import cv2
import numpy as np

from seg_uncertainty.core.console import progress_bar
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.job import Fingerprint
from seg_uncertainty.data.formats import files_of, open_image
from seg_uncertainty.data.items import Item

# Enough to tell a million images apart, and little enough to list them all in a checkpoint.
_DIGITS = 16
_MOST_VALUES = 2**26
# The bits in which the looks of a picture and its copy may differ. Unrelated pictures differ in about 32.
_MOST_BITS = 8


def content_ids(items: Sequence[Item]) -> frozenset[str]:
    return frozenset().union(*_ids_of_each(items))


def are_among(items: Sequence[Item], ids: Collection[str]) -> list[bool]:
    """For each item, whether it is a copy of an image that has one of these `content_ids`."""
    looks = defaultdict(list)
    for digest, look in map(_parts, ids):
        looks[digest].append(look)

    def is_known(digest: str, look: int) -> bool:
        return any((look ^ known).bit_count() <= _MOST_BITS for known in looks.get(digest, ()))

    return [any(is_known(*_parts(id)) for id in own) for own in _ids_of_each(items)]


def _parts(id: str) -> tuple[str, int]:
    digest, _, look = id.partition("-")
    return digest, int(look or "0", 16)


def _ids_of_each(items: Sequence[Item]) -> Iterator[list[str]]:
    """A file that cannot be read gives none, and its next reader will report it."""
    for item in progress_bar(items, desc="hashing", unit="image", delay=2):
        ids: list[str] = []
        with suppress(InputError, OSError, MemoryError):
            ids.extend(_ids(item))
        yield ids


def _ids(item: Item) -> Iterator[str]:
    with open_image(item.image) as source:
        if source.full_shape or math.prod(source.shape) * source.channels > _MOST_VALUES:
            yield str(Fingerprint.of(*files_of(item.image)).sha256)[:_DIGITS]
            return
        pixels, _ = source.read()
    yield _hash(pixels)
    if item.mask is None or item.annotation or pixels.ndim != 3 or pixels.dtype != np.uint8:
        return
    with open_image(item.mask, mask=True) as mask:
        labels = mask.read()[0] if mask.shape == source.shape else None
    # A camera that stands still takes many like pictures with empty masks, and they are no copies.
    if labels is not None and (labels != labels[0, 0]).any():
        yield f"{_hash(labels)}-{_look(pixels)}"


def _hash(pixels: np.ndarray) -> str:
    digest = hashlib.sha256(str(pixels.shape).encode())
    digest.update(np.ascontiguousarray(pixels, np.float32).data)
    return digest.hexdigest()[:_DIGITS]


def _look(pixels: np.ndarray) -> str:
    """A difference hash: whether each cell of a small thumbnail is brighter than the one to its left."""
    grey = cv2.resize(pixels.mean(axis=-1, dtype=np.float32), (9, 8), interpolation=cv2.INTER_AREA)
    return np.packbits(grey[:, 1:] > grey[:, :-1]).tobytes().hex()
