"""What a person needs to judge a finding: where it lies, and the input around it at full resolution."""

from collections.abc import Sequence
from functools import cached_property
from itertools import count

import numpy as np

from seg_uncertainty.core.display import display_range
from seg_uncertainty.core.windows import Window
from seg_uncertainty.data.formats.picture import write_image
from seg_uncertainty.data.formats.source import ImageSource, shown_bands
from seg_uncertainty.drawing.flat_view import PREVIEW_SIDE
from seg_uncertainty.drawing.overlay import backdrop
from seg_uncertainty.findings.regions import RegionSearch, doubtful_regions
from seg_uncertainty.report.grids import write_class_grids
from seg_uncertainty.results.fields import RASTER_SIDE
from seg_uncertainty.results.folder import ResultFolder
from seg_uncertainty.results.full_fields import FullFields
from seg_uncertainty.results.reader import Results
from seg_uncertainty.results.records import Crop, ImageRecord, Region, RunRecord

# The preview of an input up to this size shows nearly every pixel.
_LONGEST_UNCROPPED = 1.25 * PREVIEW_SIDE
_MARGIN, _SIDES = 48, (128, 768)


def with_evidence(
    record: ImageRecord, folder: ResultFolder, run: RunRecord, source: ImageSource, fields: FullFields
) -> ImageRecord:
    """Give each finding its coordinates and, where the preview is too coarse, a crop if it has none."""
    findings = list(record.findings.values())
    if not findings:
        return record
    places = source.coordinates(np.array([region.point for region in findings]))
    findings = [
        region.replace(coordinates={name: values[index].item() for name, values in places.items()})
        for index, region in enumerate(findings)
    ]
    if len(record.shape) == 2 and max(record.shape) > _LONGEST_UNCROPPED:
        # Where the masks are judged, the page lists only the label errors.
        first = len(record.regions) if run.subject == "masks" else 0
        cropper = _Cropper(record, folder, run, source, fields)
        findings[first:] = [region if region.crop else cropper.cropped(region) for region in findings[first:]]
    return record.with_findings(findings)


def with_new_regions(results: Results, record: ImageRecord, search: RegionSearch) -> ImageRecord:
    """With doubtful regions from another of its stored maps. Their evidence needs the input itself."""
    with results.full_fields(record, [search.map]) as fields:
        found = doubtful_regions(fields, search)
        unknown = [region for region in record.regions if region.kind == "unknown"]
        unlisted = record.unlisted | {"doubtful": found.unlisted}
        record = record.replace(
            regions=[*found.regions, *unknown],
            regions_by=search.map,
            unlisted={kind: number for kind, number in unlisted.items() if number},
        )
        _remove_unused_crops(record, results.folder)
        if (item := results.find_input(record)) is None:
            return record
        with item.open() as source:
            return with_evidence(record, results.folder, results.run_record, source, fields)


def _remove_unused_crops(record: ImageRecord, folder: ResultFolder) -> None:
    used = _crop_numbers(record)
    for number, files in folder.crops(record.name).items():
        for path in files if number not in used else ():
            path.unlink(missing_ok=True)


def crop_window(region: Region, shape: Sequence[int]) -> Window:
    """A square around a region and a margin, as far as the input goes. Of a long one it shows a part."""
    longest = max(stop - start for start, stop in zip(region.start, region.stop, strict=True))
    side = int(np.clip(longest + 2 * _MARGIN, *_SIDES))
    window = []
    for start, stop, point, size in zip(region.start, region.stop, region.point, shape, strict=True):
        middle = (start + stop) // 2 if longest < side else point
        first = max(0, min(middle - side // 2, size - side))
        window.append(slice(first, min(first + side, size)))
    return tuple(window)


class _Cropper:
    def __init__(
        self,
        record: ImageRecord,
        folder: ResultFolder,
        run: RunRecord,
        source: ImageSource,
        fields: FullFields,
    ) -> None:
        self._name, self._folder, self._classes, self._source = record.name, folder, run.class_table, source
        layers = {"labels": fields.labels, "truth": fields.target, "suggestions": fields.suggested}
        self._layers = {name: layer for name, layer in layers.items() if layer is not None}
        used = _crop_numbers(record)
        self._numbers = (number for number in count(1) if number not in used)

    def cropped(self, region: Region) -> Region:
        number, window = next(self._numbers), crop_window(region, self._source.shape)
        pixels, valid = self._source.read(window)
        picture = backdrop(pixels[..., shown_bands(self._source)], valid, limits=self._limits)
        write_image(self._folder.crop_picture(self._name, number), picture)
        grids = {name: layer[window][None] for name, layer in self._layers.items()}
        write_class_grids(self._folder.crop_grids(self._name, number), grids, self._classes)
        start, stop = [part.start for part in window], [part.stop for part in window]
        return region.replace(crop=Crop(number=number, start=start, stop=stop))

    @cached_property
    def _limits(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Those of the preview. Stretched on its own, an even field would show only its noise."""
        if self._source.dtype == np.uint8:
            return None
        pixels, valid = self._source.reduced(RASTER_SIDE)
        known = np.asarray(np.isfinite(pixels).all(axis=-1) & (True if valid is None else valid))
        return display_range(pixels.astype(np.float32), known, joint=pixels.shape[-1] == 3)


def _crop_numbers(record: ImageRecord) -> set[int]:
    return {region.crop.number for region in record.findings.values() if region.crop}
