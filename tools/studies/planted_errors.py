"""Spoiling a fifth of a set's masks, with five kinds of error in turn.

An object is a connected patch of one class that covers 1% to 10% of the mask's foreground: all that is
neither void nor background. A mask with none, such as an organ's, gives a quarter of a structure.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

KINDS = ("swapped", "missing", "added", "shifted", "other")


@dataclass(frozen=True)
class Planter:
    """Makes each kind of error. `sizes` are shares of the foreground, and `shift` one of the longest side."""

    classes: int
    background: int | None
    generator: np.random.Generator
    sizes: tuple[float, float] = (0.01, 0.1)
    shift: float = 0.03

    def plant(self, masks: Sequence[np.ndarray]) -> dict[int, tuple[str, np.ndarray]]:
        """The kind and the new mask of those that are spoilt. Labels from `classes` up are void."""
        spoilt = {}
        for turn, index in enumerate(self.generator.permutation(len(masks))[: round(len(masks) / 5)]):
            other = masks[(index + self.generator.integers(1, len(masks))) % len(masks)]
            mask, kind = masks[index], KINDS[turn % len(KINDS)]
            other = ndimage.zoom(other, np.divide(mask.shape, other.shape), order=0, mode="nearest")
            spoilt[int(index)] = kind, getattr(self, kind)(mask, other)
        return spoilt

    def swapped(self, mask: np.ndarray, _: np.ndarray) -> np.ndarray:
        """An object gets another class."""
        inside, label = self._object(mask)
        others = [each for each in range(self.classes) if each not in (label, self.background)]
        return np.where(inside, self.generator.choice(others), mask).astype(mask.dtype)

    def missing(self, mask: np.ndarray, _: np.ndarray) -> np.ndarray:
        """An object becomes the background, or else the commonest class around it."""
        inside, label = self._object(mask)
        rim = mask[ndimage.binary_dilation(inside, iterations=3) & (mask != label)]
        around = np.bincount(rim, minlength=self.classes)[: self.classes].argmax()
        return np.where(inside, around if self.background is None else self.background, mask).astype(
            mask.dtype
        )

    def added(self, mask: np.ndarray, other: np.ndarray) -> np.ndarray:
        """An object of another mask is put anywhere that changes most of its pixels."""
        while True:
            inside, label = self._object(other)
            shape = inside[ndimage.find_objects(inside.view(np.uint8))[0]]
            room = np.subtract(mask.shape, shape.shape)
            before = self.generator.integers(room + 1)
            inside = np.pad(shape, np.stack([before, room - before], axis=1))
            if ((mask[inside] != label) & (mask[inside] < self.classes)).mean() > 0.8:
                return np.where(inside, label, mask).astype(mask.dtype)

    def shifted(self, mask: np.ndarray, _: np.ndarray) -> np.ndarray:
        """In any direction, and by at least two pixels."""
        direction = self.generator.normal(size=mask.ndim)
        offset = direction / np.linalg.norm(direction) * max(2, self.shift * max(mask.shape))
        return ndimage.shift(mask, offset.round(), order=0, mode="nearest")

    def other(self, _: np.ndarray, other: np.ndarray) -> np.ndarray:
        """The mask of any other image, at this one's size."""
        return other

    def _object(self, mask: np.ndarray) -> tuple[np.ndarray, int]:
        labels = [each for each in np.unique(mask) if each < self.classes and each != self.background]
        least, most = np.multiply(self.sizes, np.isin(mask, labels).sum())
        found = []
        for label in labels:
            patches, _ = ndimage.label(mask == label)
            sizes = np.bincount(patches.ravel())[1:]
            found += [(patches == n + 1, label) for n in np.flatnonzero((least <= sizes) & (sizes <= most))]
        if found:
            return found[self.generator.integers(len(found))]
        inside = mask == (label := self.generator.choice(labels))
        centre = self.generator.choice(np.argwhere(inside))
        distance = np.linalg.norm(np.moveaxis(np.indices(mask.shape), 0, -1) - centre, axis=-1)
        return inside & (distance <= np.quantile(distance[inside], 0.25)), label
