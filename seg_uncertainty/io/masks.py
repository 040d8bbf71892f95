"""Masks of class ids."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from seg_uncertainty.core.classes import VOID, ClassTable
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.settings.data import MaskSettings
from seg_uncertainty.io.images import ImageSource, Window, open_image
from seg_uncertainty.io.pairing import Item


@dataclass(frozen=True)
class MaskReader:
    source: ImageSource
    table: np.ndarray

    def read(self, window: Window | None = None) -> np.ndarray:
        labels = self.table[self.source.read(window)[0][..., 0].astype(int)]
        if labels.min() < VOID:
            raise InputError(f"{self.source.path} holds a label that is no class")
        return labels


@dataclass(frozen=True)
class MaskDecoder:
    classes: ClassTable
    ignore: int | None
    description: str = "masks hold class ids"

    def to_json(self) -> dict[str, Any]:
        return {"encoding": "ids", "ignore": self.ignore}

    @contextmanager
    def open(self, path: Path, shape: Sequence[int]) -> Iterator[MaskReader]:
        table = np.full(2**16, VOID - 1, np.int16)
        table[list(self.classes.ids)] = range(len(self.classes))
        table[255 if self.ignore is None else self.ignore] = VOID
        with open_image(path, mask=True) as source:
            yield MaskReader(source, table)


def decide_masks(
    items: Sequence[Item], settings: MaskSettings, classes: ClassTable, ignore: int | None
) -> MaskDecoder:
    return MaskDecoder(classes, ignore)
