"""The one style in which all the maps of a result folder are drawn."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from seg_uncertainty.drawing.flat_view import FlatView, resize
from seg_uncertainty.drawing.overlay import blend
from seg_uncertainty.drawing.scales import MIN_WIDTH, Scale, color_bar


@dataclass(frozen=True)
class Style:
    """The map that overlays show, the colormap of every map, and each one's scale."""

    map: str
    colormap: str
    scales: Mapping[str, Scale]
    opacity: float

    def blend(self, backdrop: np.ndarray, view: FlatView, values: np.ndarray) -> np.ndarray:
        """The values of its map over the flattened backdrop."""
        levels = self.scales[self.map].levels(view.flatten(values, np.nan))
        return resize(blend(backdrop, levels, self.colormap, self.opacity), view.overlay_size)

    def above_color_bar(self, picture: np.ndarray) -> np.ndarray:
        height, width = picture.shape[:2]
        # A bar as wide as a long, thin image would dwarf it.
        bar = color_bar(self.scales[self.map], self.colormap, max(MIN_WIDTH, min(width, 4 * height)))
        result = np.full((height + len(bar), max(width, bar.shape[1]), 3), 255, np.uint8)
        result[:height, :width] = picture
        result[height:, : bar.shape[1]] = bar
        return result
