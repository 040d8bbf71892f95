"""What every format of results provides."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np

from seg_uncertainty.core.atomic import atomic_path
from seg_uncertainty.core.classes import LabelCode
from seg_uncertainty.core.maps import MapPrecision
from seg_uncertainty.core.windows import Window
from seg_uncertainty.data.formats.source import ImageSource

Maps = Mapping[str, np.ndarray]
MapBlocks = Iterator[tuple[Window, dict[str, np.ndarray]]]
WriteWindow = Callable[[Window, np.ndarray, Maps], None]
WriteBands = Callable[[Window, np.ndarray], None]


class ResultFiles(NamedTuple):
    """Where an input's labels and maps go, and how the labels are written. Maps may share a file."""

    labels: Path
    maps: dict[str, Path]
    code: LabelCode
    precision: MapPrecision = "full"
    dicom_seg: bool = False  # the labels of a DICOM series also go into a SEG, which names the patient


class ResultFormat:
    """Writes results in the geometry of an open input, and reads them back.

    A format sets `reader` and its suffixes, and writes `read_maps` and either `write_results` or, if it is
    `windowed`, `write_windows`.

    Attributes:
        reader: The `ImageSource` that opens its labels.
        windowed: Whether its files are written and read a window at a time.
        map_suffix: With `{map}` in it, each map has a file of its own.
        marker_suffix: Of the empty file that shows an input's kind. At most four characters.
        copy_suffixes: Of the further files in which it may write the labels, in place of `label_suffix`.
    """

    reader: type[ImageSource]
    windowed = False
    label_suffix: str
    map_suffix: str
    marker_suffix: str
    probability_suffix = ".npy"
    copy_suffixes: tuple[str, ...] = ()

    def write_results(self, source: ImageSource, files: ResultFiles, labels: np.ndarray, maps: Maps) -> None:
        """Write the whole of the labels, which are channel indices or VOID, and of the maps."""
        raise NotImplementedError

    def write_windows(self, source: ImageSource, files: ResultFiles, stack: ExitStack) -> WriteWindow:
        """The same, a window at a time. The files appear if `stack` closes with no error."""
        raise NotImplementedError

    def write_probabilities(
        self, source: ImageSource, path: Path, classes: int, dtype: np.dtype, stack: ExitStack
    ) -> WriteBands:
        """Takes `(K, *window)` blocks. The file appears if `stack` closes with no error."""
        height, width = source.shape
        # A file that is mapped into memory would kill the process on a full disk.
        partial = stack.enter_context(atomic_path(path))
        file = stack.enter_context(partial.open("wb"))
        header = {"descr": dtype.str, "fortran_order": False, "shape": (classes, height, width)}
        np.lib.format.write_array_header_1_0(file, header)
        start = file.tell()

        def write(window: Window, values: np.ndarray) -> None:
            rows, columns = window
            for band, plane in enumerate(values):
                runs = [plane] if plane.shape[1] == width else plane
                for row, run in enumerate(runs, rows.start):
                    file.seek(start + ((band * height + row) * width + columns.start) * dtype.itemsize)
                    file.write(np.ascontiguousarray(run, dtype).data)

        return write

    def open_labels(self, path: Path) -> ImageSource:
        """Saved labels, as class ids. They have the geometry of their input."""
        return self.reader(path, mask=True)

    def read_maps(self, paths: Mapping[str, Path]) -> MapBlocks:
        """Windows that cover the saved maps of these names. An empty window is the whole."""
        raise NotImplementedError
