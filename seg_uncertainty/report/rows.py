"""A folder's records as the review page's data, and the sums over them that the page states."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any
from urllib.parse import quote

import jinja2

from seg_uncertainty.drawing.flat_view import SliceStack
from seg_uncertainty.report.privacy import PathHider
from seg_uncertainty.results.quality import ESTIMATED_COLUMNS
from seg_uncertainty.results.reader import Results
from seg_uncertainty.results.records import Count, ImageRecord, Region

# The page's own columns, each the sum over an image's classes of one field of their counts.
_COUNT_COLUMNS = {"objects": "count", "estimated_objects": "estimate", "true_objects": "true_count"}


class Rows:
    """Short rows of JSON, which take far less memory and page than the records. `data.js` names the cells.

    Attributes:
        listed, unlisted: By the kind of list, how many regions it has and how many more were found.
        scores: By the kind of list and then by channel, its regions' summed scores.
        counts: By channel, the sums of the `count` and the `estimate` of objects.
    """

    def __init__(
        self, results: Results, hide: PathHider, remark: Callable[[ImageRecord], str | None] | None
    ) -> None:
        self._results, self._hide, self._remark = results, hide, remark
        self.columns: dict[str, None] = {}
        self.masked = self.volumes = self.advised = self.cropped = self.windowed = False
        self.unfamiliar = 0
        self.listed, self.unlisted = Counter[str](), Counter[str]()
        self.scores: dict[str, dict[int, float]] = defaultdict(lambda: defaultdict(float))
        self.counts: dict[int, dict[str, float]] = defaultdict(lambda: {"count": 0, "estimate": 0})
        untrusted = results.estimate is not None and not results.estimate["trusted"]
        self._left_out = {"score", *ESTIMATED_COLUMNS} if untrusted else {"score"}
        self.rows = []
        for rank, record in enumerate(results.records(), start=1):
            self._add_up(record)
            self.rows.append(self._row(rank, record))

    def _add_up(self, record: ImageRecord) -> None:
        self.masked |= record.label_errors is not None
        self.advised |= record.has_second_opinion
        self.windowed |= record.view.window is not None
        self.unfamiliar += record.columns.unfamiliar
        self.unlisted.update(record.unlisted)
        for region in record.findings.values():
            kind = _list_of(region)
            self.listed[kind] += 1
            self.scores[kind][region.predicted if region.labelled is None else region.labelled] += (
                region.score
            )
            self.cropped |= region.crop is not None
        for each in record.counts or ():
            self.counts[each.channel]["count"] += each.count
            self.counts[each.channel]["estimate"] += each.estimate

    def _row(self, rank: int, record: ImageRecord) -> str:
        view, figures = record.view, record.columns.row() | _count_columns(record.counts or [])
        self.columns |= dict.fromkeys(name for name in figures if name not in self._left_out)
        # Without its grids, a volume has only the one picture of its most doubtful slices.
        has_grids = self._results.folder.class_grids(record.name).is_file()
        size: Sequence[float] = view.preview_size
        stack = None
        if has_grids and len(record.shape) == 3:
            self.volumes = True
            size = [record.shape[0], record.shape[1] * view.aspect]
            stack = {"perStrip": SliceStack(view).per_strip, "axes": view.axes, "flipped": view.flipped}
        counts = [
            [each.channel, each.count, each.estimate, each.low, each.high, each.true_count]
            for each in record.counts or ()
        ]
        remark = self._remark(record) if self._remark else None
        cells = [
            *(record.name, quote(os.fsencode(record.name)), self._hide(record.file), record.picture),
            *(rank, record.shape, view.slices, record.label_errors is not None, size, has_grids, stack),
            [_short(figures.get(name)) for name in self.columns],
            [_region(record, region, in_voxels=bool(stack)) for region in record.findings.values()],
            *_any_of(unlisted=record.unlisted, counts=counts, window=view.window, remark=remark),
        ]
        return jinja2.utils.htmlsafe_json_dumps(cells, separators=(",", ":"))


def _list_of(region: Region) -> str:
    if region.labelled is not None:
        return "label-error"
    return region.kind if region.object is None else "object"


def _count_columns(counts: Sequence[Count]) -> dict[str, float]:
    fields = {column: [getattr(each, field) for each in counts] for column, field in _COUNT_COLUMNS.items()}
    return {column: sum(values) for column, values in fields.items() if values and None not in values}


def _region(record: ImageRecord, region: Region, *, in_voxels: bool) -> list[Any]:
    box: object = [*region.start, *region.stop]
    crop = region.crop
    if not (in_voxels or crop):
        box = record.view.box(region.start, region.stop, record.shape)
    return [
        *(_short(region.score), region.pixels, region.predicted, region.labelled, box, region.point),
        *_any_of(
            kind=None if region.kind == "doubtful" else region.kind,
            suggested=None if region.suggested == region.predicted else region.suggested,
            coordinates=region.coordinates,
            crop=crop and [crop.number, *crop.start, *crop.stop],
        ),
    ]


def _any_of(**cells: Any) -> list[dict[str, Any]]:
    """The last cell of a row, which holds what few rows have. It is left out if it would be empty."""
    given = {name: value for name, value in cells.items() if value not in (None, [], {})}
    return [given] if given else []


def _short(value: Any) -> Any:
    return float(f"{value:.5g}") if isinstance(value, float) else value
