"""Writing everything that a result folder holds of one input."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

import numpy as np

from seg_uncertainty.core.classes import VOID
from seg_uncertainty.core.label_code import LabelCode
from seg_uncertainty.data.formats.raster_writer import RasterWriter
from seg_uncertainty.data.images import ImageSource, Window
from seg_uncertainty.data.pairing import Item
from seg_uncertainty.drawing.backdrop import backdrop
from seg_uncertainty.drawing.flat_view import FlatView, resize
from seg_uncertainty.results.fields import RASTER_SIDE, FieldCollector, step_for
from seg_uncertainty.results.folder import ResultFolder
from seg_uncertainty.results.picture import write_picture
from seg_uncertainty.results.previews import Look, draw_heatmaps, draw_layers
from seg_uncertainty.results.regions import coarse, doubtful_regions, label_errors, ranking_map
from seg_uncertainty.results.state import Record, fingerprint, write_state
from seg_uncertainty.results.volume import voxel_aspect, write_volume

# The most regions, and the most label errors, that are listed for one input.
_REGIONS = {"picture": 10, "volume": 10, "raster": 100}


class ImageWriter:
    """Takes one input's results block by block. `stack` holds the files that are open meanwhile."""

    def __init__(
        self,
        stack: ExitStack,
        folder: ResultFolder,
        item: Item,
        source: ImageSource,
        code: LabelCode,
        look: Look,
    ) -> None:
        self._stack, self._folder, self._item, self._source = stack, folder, item, source
        self._code, self._look = code, look
        # Taken now, so that an input which changes meanwhile is done again next time.
        self._inputs = fingerprint(item.image), fingerprint(item.mask)
        self._collector = FieldCollector(source.shape, step_for(source.kind, source.shape))
        self._raster: RasterWriter | None = None
        self._sums: dict[str, float] = defaultdict(float)
        self._covered = self._pixels = self._labelled = self._wrong = 0
        self.finished = False

    def add(
        self,
        window: Window,
        labels: np.ndarray,
        maps: Mapping[str, np.ndarray],
        target: np.ndarray | None = None,
    ) -> None:
        """One of the disjoint blocks that cover the input. At no-data, labels are VOID and maps NaN."""
        source = self._source
        if source.kind == "raster":
            self._raster = self._raster or RasterWriter(
                self._stack, self._folder, self._item.name, source, self._code, list(maps)
            )
            self._raster.add(window, labels, maps)
        self._collector.add(window, maps, labels, target)
        valid = labels != VOID
        pixels = int(np.count_nonzero(valid))
        self._covered += labels.size
        self._pixels += pixels
        for name, values in maps.items():
            self._sums[name] += float((values if pixels == labels.size else values[valid]).sum(dtype=float))
        if target is not None:
            valid &= target != VOID
            self._labelled += int(np.count_nonzero(valid))
            self._wrong += int(np.count_nonzero(valid & (labels != target)))

    def finish(
        self,
        metric_state: Mapping[str, np.ndarray] | None = None,
        extra_columns: Mapping[str, Any] | None = None,
    ) -> None:
        folder, name, source = self._folder, self._item.name, self._source
        assert self._covered == np.prod(source.shape), "the blocks must cover the input once"
        self._stack.close()
        fields, aspect = self._collector.fields(), 1.0
        if source.kind == "picture":
            write_picture(folder, name, fields, self._code)
        elif source.kind == "volume":
            write_volume(folder, name, fields, source.geometry.header, self._code)
            aspect = voxel_aspect(source.geometry.header)

        ranked_by = ranking_map(fields.maps)
        sheet = FlatView.of(fields.maps[ranked_by], aspect)
        picture = flat_backdrop(source, sheet)
        draw_layers(folder, name, sheet, picture, fields, self._code.classes)
        draw_heatmaps(folder, name, sheet, picture, fields.maps, self._look)

        small, limit, masked = coarse(fields), _REGIONS[source.kind], fields.target is not None
        regions = doubtful_regions(small, limit)
        means = {f"mean_{map}": _share(total, self._pixels) for map, total in self._sums.items()}
        columns = {
            "score": means[f"mean_{ranked_by}"],
            "pixels": self._pixels,
            **means,
            "regions": len(regions),
        }
        if masked:
            columns["error_rate"] = _share(self._wrong, self._labelled)
        record = Record(
            name=name,
            kind=source.kind,
            file=str(self._item.image),
            image=self._inputs[0],
            mask=self._inputs[1],
            shape=list(source.shape),
            maps=list(fields.maps),
            sheet=asdict(sheet),
            columns=columns | {key: _plain(value) for key, value in (extra_columns or {}).items()},
            regions=regions,
            label_errors=label_errors(small, limit) if masked else None,
        )
        write_state(folder, record, metric_state)
        self.finished = True


def flat_backdrop(source: ImageSource, sheet: FlatView) -> np.ndarray:
    """The input as 8-bit RGB, at the sheet's flat size."""
    pixels, valid = source.reduced(RASTER_SIDE) if source.kind == "raster" else source.read()
    if source.kind != "volume":
        return resize(backdrop(pixels, valid), sheet.flat_size)
    # A volume's channels are modalities, not colours.
    known = sheet.flatten(np.broadcast_to(True, source.shape) if valid is None else valid, False)
    return backdrop(sheet.flatten(pixels[..., :1], 0), known, stretch=True)


def _share(total: float, count: int) -> float | None:
    return _plain(total / count) if count else None


def _plain(value: Any) -> Any:
    """A value for a table and for strict JSON."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, float):
        return float(f"{value:.7g}") if np.isfinite(value) else None
    return value
