"""The results of a picture: a PNG of labels, and one archive of maps."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from seg_uncertainty.core.archives import write_arrays
from seg_uncertainty.data.formats.picture import PictureSource, write_image, write_paletted
from seg_uncertainty.data.formats.source import ImageSource
from seg_uncertainty.data.result_formats.base import MapBlocks, Maps, ResultFiles, ResultFormat


class PictureResults(ResultFormat):
    reader = PictureSource
    label_suffix, map_suffix, marker_suffix = ".png", ".npz", ".pic"

    def write_results(self, source: ImageSource, files: ResultFiles, labels: np.ndarray, maps: Maps) -> None:
        ids, colors = files.code.encode(labels), files.code.colors
        # With exactly 256 classes only the void label needs 16 bits, and most pictures have none.
        if max(colors) <= 255 and ids.max() <= 255:
            palette = np.zeros((256, 3), np.uint8)
            palette[list(colors)] = list(colors.values())
            write_paletted(files.labels, ids.astype(np.uint8), palette)
        else:
            write_image(files.labels, ids)
        if not maps:
            return
        [archive] = set(files.maps.values())
        write_arrays(archive, maps, compressed=files.precision != "full")

    def read_maps(self, paths: Mapping[str, Path]) -> MapBlocks:
        [path] = set(paths.values())
        with path.open("rb") as file, np.load(file) as archive:
            yield (), {name: archive[name] for name in paths}
