"""An input's results at full resolution, to be read a window at a time."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from seg_uncertainty.core.classes import VOID
from seg_uncertainty.core.windows import Window
from seg_uncertainty.data.disk_array import DiskArray

Layer = np.ndarray | DiskArray


@dataclass(frozen=True)
class FullFields:
    """As `Fields`, but never reduced. Index a layer only with a window, since it may lie on the disk."""

    labels: Layer
    maps: Mapping[str, Layer] = field(default_factory=dict)
    target: Layer | None = None
    suggested: Layer | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.labels.shape


class LayerStore:
    """Gathers named layers from disjoint blocks: maps as float32, and classes as int16.

    Args:
        folder: Where they lie in temporary files, until `close`. Without one, they are held in memory.
    """

    def __init__(self, shape: tuple[int, ...], folder: Path | None) -> None:
        self._shape, self._folder = shape, folder
        self.layers: dict[str, Layer] = {}

    def add(self, window: Window, layers: Mapping[str, np.ndarray]) -> None:
        for name, values in layers.items():
            if name not in self.layers:
                self.layers[name] = self._new(
                    np.float32("nan") if values.dtype.kind == "f" else np.int16(VOID)
                )
            self.layers[name][window] = values

    def fields(self) -> FullFields:
        """All layers are maps but `labels`, `target` and `suggested`."""
        maps = dict(self.layers)
        labels, target, suggested = maps.pop("labels"), maps.pop("target", None), maps.pop("suggested", None)
        return FullFields(labels, maps, target, suggested)

    def close(self) -> None:
        for layer in self.layers.values():
            if isinstance(layer, DiskArray):
                layer.close()
        self.layers = {}

    def _new(self, blank: np.generic) -> Layer:
        if self._folder is None:
            return np.full(self._shape, blank)
        return DiskArray(self._folder, self._shape, blank)
