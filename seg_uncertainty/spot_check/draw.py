"""Drawing a check's points from a result folder, a block at a time."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from seg_uncertainty.core.classes import VOID, LabelCode
from seg_uncertainty.core.console import progress_bar
from seg_uncertainty.core.errors import InputError, warn
from seg_uncertainty.core.limits import MAX_QUESTIONS
from seg_uncertainty.core.windows import Window
from seg_uncertainty.data.formats.source import ImageSource
from seg_uncertainty.results.reader import Results
from seg_uncertainty.results.spot_check import labels_checksum
from seg_uncertainty.spot_check.check import Check, Point, Stratum, code_of
from seg_uncertainty.spot_check.design import CellSums, Design, DesignName, RankFinder
from seg_uncertainty.spot_check.guide import PLACES, Guide, best_map, doubt_of, pixels_by_place, places_of


class MappedBlock(NamedTuple):
    name: str
    window: Window
    labels: np.ndarray
    places: np.ndarray
    doubt: np.ndarray | None
    pixel_size: float | np.ndarray


class MappedLabels:
    """The labels of a result folder, as the population that points are drawn from.

    Attributes:
        names: Of its inputs, in an order that no map changes.
        map: The best one that all of them have.
        unit: Of areas. It is pixels unless all inputs share another.
    """

    def __init__(self, results: Results) -> None:
        self.results = results
        maps = {record.name: frozenset(record.maps) for record in results.records()}
        if not maps:
            raise InputError(f"{results.path} holds no results; run predict on some images first")
        self.names = sorted(maps)
        self.map = best_map(frozenset.intersection(*maps.values()))
        units = set()
        for name in self.names:
            with results.open_labels(results.record(name)) as saved:
                units.add(saved.unit)
        self._has_one_unit = len(units) == 1
        if not self._has_one_unit:
            warn(f"the images are measured in {' and '.join(sorted(units))}, so all areas are in pixels")
        self.unit = units.pop() if self._has_one_unit else "pixels"

    def blocks(self, activity: str, map: str | None = None) -> Iterator[MappedBlock]:
        results, code = self.results, LabelCode(self.results.classes, None)
        for name in progress_bar(self.names, desc=activity, unit="image"):
            record = results.record(name)
            with results.open_labels(record) as saved:
                parts = results.map_blocks(record, [map]) if map else ((at, {}) for at in saved.blocks())
                for window, maps in parts:
                    labels = code.decode(saved.read(window)[0][..., 0])
                    doubt = doubt_of(map, maps[map].astype(np.float32), len(code.classes)) if map else None
                    places = places_of(window, record.shape)
                    yield MappedBlock(name, window, labels, places, doubt, self.pixel_size(saved, window))

    def pixel_size(self, labels: ImageSource, window: Window) -> float | np.ndarray:
        return labels.pixel_size(window) if self._has_one_unit else 1.0

    def class_sizes(self) -> tuple[np.ndarray, np.ndarray]:
        """Each class's pixels at each of the guide's places, and its whole area."""
        classes = len(self.results.classes)
        pixels, area = np.zeros((PLACES, classes)), np.zeros(classes)
        for block in self.blocks("counting"):
            has_data = block.labels != VOID
            labels, sizes = block.labels[has_data], np.broadcast_to(block.pixel_size, has_data.shape)
            pixels += pixels_by_place(block.labels, block.places, classes)
            area += np.bincount(labels, sizes[has_data], classes)
        if not pixels.any():
            raise InputError(f"no pixel of {self.results.path} has data, so there is nothing to check")
        return pixels, area

    def facts(self) -> dict[str, Any]:
        """The fields of a `Check` that describe the folder."""
        run = self.results.run_record
        return {
            "results": str(self.results.path),
            "labels_sha256": labels_checksum(self.results),
            "images": len(self.names),
            "failed": len(run.failed),
            "classes": run.classes,
            "void": run.void,
            "void_class": run.void_class,
            "background": run.background,
            "unit": self.unit,
        }


def draw_check(results: Results, count: int, seed: int, design_name: DesignName | None) -> Check:
    """It draws all the points that may ever be asked, so that more questions need no map."""
    mapped = MappedLabels(results)
    design_name = design_name or ("guided" if mapped.map else "stratified")
    guide, sums = Guide(mapped.class_sizes()[0]), CellSums(len(results.classes))
    for block in mapped.blocks("rating pixels", mapped.map):
        sums.add(guide.rate(block.labels, block.doubt, block.places), block.pixel_size)
    design = Design.of(sums, design_name, count)

    strata, ranks = design.draw(MAX_QUESTIONS, seed)
    finder, names, points = RankFinder(design, strata, ranks), dict[str, int](), {}
    for block in mapped.blocks("drawing points", mapped.map):
        numbers, index = finder.find(guide.rate(block.labels, block.doubt, block.places))
        sizes = np.broadcast_to(block.pixel_size, block.labels.shape)[index]
        positions = np.stack(index, axis=1) + [part.start for part in block.window]
        for number, position, size in zip(numbers, positions.tolist(), sizes, strict=True):
            input = names.setdefault(block.name, len(names))
            points[number] = Point(input=input, index=position, stratum=int(strata[number]), size=size)
    if not np.array_equal(finder.passed, design.pixels):
        raise InputError(f"{results.path} changed while the points were drawn; run ask again")

    facts = mapped.facts()
    columns = zip(design.mapped.tolist(), design.pixels.tolist(), design.area, design.risk, strict=True)
    return Check(
        **facts,
        code=code_of([facts["labels_sha256"], design.pixels, strata, ranks]),
        design=design_name,
        map=mapped.map if design_name == "guided" else None,
        seed=seed,
        count=min(count, len(points)),
        strata=[Stratum(mapped=c, pixels=pixels, area=area, risk=risk) for c, pixels, area, risk in columns],
        names=list(names),
        points=[points[number] for number in range(len(points))],
    )
