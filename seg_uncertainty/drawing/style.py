"""The one style in which all the maps of a result folder are drawn."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from seg_uncertainty.core.classes import VOID, Color
from seg_uncertainty.core.maps import LABELS
from seg_uncertainty.drawing.flat_view import FlatView, resize
from seg_uncertainty.drawing.overlay import blend
from seg_uncertainty.drawing.scales import MIN_WIDTH, Scale, color_bar


@dataclass(frozen=True)
class Style:
    """The map that overlays show, the colormap of every map, and each one's scale.

    Where the overlays show the labels, `class_colors` has the colour of each channel that is drawn.
    """

    map: str
    colormap: str
    scales: Mapping[str, Scale]
    opacity: float
    class_colors: Mapping[int, Color] = field(default_factory=dict)

    def blend(self, backdrop: np.ndarray, view: FlatView, values: np.ndarray) -> np.ndarray:
        """The values of its map over the flattened backdrop."""
        if self.map == LABELS:
            return resize(self._with_labels(backdrop, view.flatten(values, VOID)), view.overlay_size)
        levels = self.scales[self.map].levels(view.flatten(values, np.nan))
        blended = blend(backdrop, levels, self.colormap, self.opacity)
        # The lowest bits of a photo would take half of a PNG's bytes. No value moves by more than 4.
        return resize((blended & 0b11111000) | 0b100, view.overlay_size)

    def above_color_bar(self, picture: np.ndarray) -> np.ndarray:
        if self.map == LABELS:
            return picture
        height, width = picture.shape[:2]
        # A bar as wide as a long, thin image would dwarf it.
        bar = color_bar(self.scales[self.map], self.colormap, max(MIN_WIDTH, min(width, 4 * height)))
        result = np.full((height + len(bar), max(width, bar.shape[1]), 3), 255, np.uint8)
        result[:height, :width] = picture
        result[height:, : bar.shape[1]] = bar
        return result

    def _with_labels(self, backdrop: np.ndarray, labels: np.ndarray) -> np.ndarray:
        table = np.zeros((max(labels.max(), *self.class_colors) + 2, 4), np.float32)  # the last is for VOID
        for channel, color in self.class_colors.items():
            table[channel] = (*color, self.opacity)
        colors, alpha = np.split(table[labels], [3], axis=-1)
        return np.rint(backdrop + alpha * (colors - backdrop)).astype(np.uint8)
