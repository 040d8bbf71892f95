"""Reading the encoder's features that `--second-opinion` left in a result folder. No encoder is loaded."""

from collections.abc import Iterator
from contextlib import closing
from typing import NoReturn

import numpy as np

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.input_spec import InputSpec
from seg_uncertainty.core.normalization import PRESETS
from seg_uncertainty.core.windows import Window
from seg_uncertainty.data.inputs import OpenItem
from seg_uncertainty.pipeline.self_teaching import features_kept_in
from seg_uncertainty.results.reader import Results
from seg_uncertainty.results.records import ImageRecord


class NotKeptError(LookupError):
    """The folder has no features of an input, or the input that they are found by is gone."""


class FolderFeatures:
    """Those of a folder's 2D inputs."""

    def __init__(self, results: Results) -> None:
        self._results = results
        encoder = str(results.run_record.identity.get("second_opinion"))
        try:
            self._scale, self._features = features_kept_in(results.path, encoder, _refuse)
        except InputError as error:
            raise NotKeptError from error

    def tiles(self, record: ImageRecord, within: Window) -> Iterator[tuple[Window, np.ndarray]]:
        """Each of the encoder's tiles that touch a window: what it saw, and `(rows, columns, D)` features."""
        item = self._results.find_input(record)
        if item is None or len(record.shape) != 2:
            raise NotKeptError
        raw = InputSpec(normalization=PRESETS["none"], stored_values=bool(item.stored_values))
        with closing(OpenItem(item, raw)) as image:
            for tile in self._scale.tiles(record.shape, within):
                yield tile.seen, self._features(image.picture(tile.seen), tile.patches)[0].numpy()


def _refuse(*_: object) -> NoReturn:
    raise NotKeptError
