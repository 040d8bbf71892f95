"""Ranking a finished input by another map, from its saved files."""

from dataclasses import replace
from typing import Any

from seg_uncertainty.core.label_code import LabelCode
from seg_uncertainty.core.maps import MAPS
from seg_uncertainty.data.formats import format_of
from seg_uncertainty.data.formats.source import reading
from seg_uncertainty.results.fields import FieldCollector, step_for
from seg_uncertainty.results.reader import Results
from seg_uncertainty.results.regions import doubtful_regions, region_limit
from seg_uncertainty.results.state import Record, read_metric_state, write_state


def rank_again(results: Results, record: Record, map: str, code: LabelCode) -> Record:
    """Give it the score and the regions that it would have had. A volume goes on showing the same slices."""
    folder, format = results._folder, format_of(record.kind)
    collector = FieldCollector(record.shape, step_for(format, record.shape))
    with reading(path := folder.labels(record.name, record.kind)), format(path, mask=True) as labels:
        for window, maps in results._map_blocks(record, [map]):
            collector.add(window, maps, code.decode(labels.read(window)[0][..., 0]))
    regions = doubtful_regions(collector.fields(), map, region_limit(format))
    columns = record.columns | {"score": score_of(map, record.columns), "regions": len(regions)}
    record = replace(record, columns=columns, regions=regions, ranked_by=map)
    write_state(folder, record, read_metric_state(folder, record.name))
    return record


def score_of(map: str, columns: dict[str, Any]) -> float | None:
    """An input's mean doubt."""
    mean = columns[f"mean_{map}"]
    return None if mean is None else float(f"{MAPS[map].doubt(mean):.7g}")
