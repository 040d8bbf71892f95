"""How likely each pixel is to be wrong, by the best map that a result folder has kept."""

from collections.abc import Iterator, Sequence

import numpy as np

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.windows import Window, crop, overlap
from seg_uncertainty.data.formats.source import reading
from seg_uncertainty.data.result_formats import format_of
from seg_uncertainty.results.reader import Results
from seg_uncertainty.results.records import ImageRecord

# Their doubt reads as a chance of error: the calibration's, both opinions', or else the network's own.
CHANCES = ("error_probability", "disagreement", "confidence")


class Doubt:
    """Reads that map so that it rises with doubt, and is 0 where there is no data."""

    def __init__(self, results: Results) -> None:
        run = results.run_record
        self.map = next(name for name in (*CHANCES, run.ranked_by, *run.maps) if name in run.maps)
        self._results, self._kind = results, run.map_kind(self.map)

    def window(self, record: ImageRecord, window: Window) -> np.ndarray:
        format = format_of(record.kind)
        if not format.windowed:
            return self._as_doubt(self._results.map(record.name, self.map)[window])
        path = self._results.folder.maps(record.name, record.kind, self.map)
        with reading(path), format.reader(path) as saved:
            if saved.shape != record.shape:
                raise InputError(f"{path} is not of the input's size; run predict again to restore it")
            band = 0 if "{map}" in format.map_suffix else record.maps.index(self.map)
            return self._as_doubt(saved.read(window)[0][..., band])

    def blocks(self, record: ImageRecord) -> Iterator[tuple[Window, np.ndarray]]:
        for window, maps in self._results.map_blocks(record, [self.map]):
            yield window, self._as_doubt(maps[self.map])

    def level(self, doubt: np.ndarray) -> float:
        """Where a mark begins: at an even chance of error, or for any other map at half its peak."""
        if self.map not in CHANCES:
            return float(doubt.max()) / 2
        # Of two classes, the predicted one never has less than an even chance.
        return 0.4 if self.map == "confidence" and len(self._results.classes) == 2 else 0.5

    def _as_doubt(self, values: np.ndarray) -> np.ndarray:
        return np.fmax(self._kind.doubt(values.astype(np.float32)), 0)


def clear(doubt: np.ndarray, covered: Window, boxes: Sequence[Window]) -> None:
    """Take the doubt out of these boxes, in place. The array covers the window `covered`."""
    for box in boxes:
        if shared := overlap(covered, box):
            crop(doubt, covered, shared)[...] = 0
