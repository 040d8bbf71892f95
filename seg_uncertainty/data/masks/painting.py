"""From an annotation's layers to labels."""

from collections.abc import Iterator

import numpy as np

from seg_uncertainty.core.classes import VOID, ClassTable
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.windows import Window, whole
from seg_uncertainty.data.annotations import Annotation
from seg_uncertainty.data.annotations.source import Layer
from seg_uncertainty.data.formats.source import ImageSource, reading
from seg_uncertainty.data.masks.names import NamedLabels


class AnnotationReader:
    """Reads an annotation as a `MaskReader` reads a mask, on the grid of its image."""

    def __init__(
        self, annotation: Annotation, image: ImageSource, named: NamedLabels, classes: ClassTable
    ) -> None:
        self._file, self._shape, self._named, self._classes = annotation.file, image.shape, named, classes
        dropped = {name for name, label in named.labels.items() if label is None}
        with reading(annotation.path):
            self._layers = self._file.without(dropped).layers(image, annotation.entry)

    def read(self, window: Window | None = None) -> np.ndarray:
        """int16 labels `(*spatial)`."""
        window, unpainted = self._bounded(window), self._named.unpainted
        labels = np.full([part.stop - part.start for part in window], unpainted, np.int16)
        for label, (_, inside, at, _) in self._labelled(window):
            if not self._file.ordered and label != VOID:
                under = labels[at][inside]
                if (others := under[~np.isin(under, (label, unpainted, VOID))]).size:
                    raise InputError(
                        f"{self._classes[others[0]]} and {self._classes[label]} overlap in "
                        f"{self._file.path}; add --multilabel, or leave one out with --label-map"
                    )
            labels[at][inside] = label
        return labels

    def read_layers(self, window: Window | None = None) -> np.ndarray:
        """int16 `(K, *spatial)`: for each class 1, 0 or VOID. Only void and the background hide a class."""
        window, unpainted = self._bounded(window), self._named.unpainted
        layers = np.zeros([len(self._classes), *(part.stop - part.start for part in window)], np.int16)
        for label, (_, inside, at, contested) in self._labelled(window):
            if contested:
                continue
            part = layers[(slice(None), *at)]
            part[:, inside if label in (VOID, unpainted) else inside & (part[0] == VOID)] = 0
            part[slice(None) if label == VOID else label, inside] = VOID if label == VOID else 1
        if unpainted != VOID:
            layers[unpainted] = 0 - (layers[unpainted] == VOID)
            layers[unpainted][~layers.any(axis=0)] = 1
        return layers

    def _bounded(self, window: Window | None) -> Window:
        pairs = zip(window or whole(self._shape), self._shape, strict=True)
        return tuple(slice(*part.indices(size)[:2]) for part, size in pairs)

    def _labelled(self, window: Window) -> Iterator[tuple[int, Layer]]:
        with reading(self._file.path):
            for layer in self._layers(window):
                if layer.name not in self._named.labels:
                    raise InputError(
                        f"{self._file.path} has changed since it was read; run the command again"
                    )
                if (label := self._named.labels[layer.name]) is not None:
                    yield label, layer
