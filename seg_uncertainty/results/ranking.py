"""Working on a finished input again, from its saved files: ranking it by another map, or summing it."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch

from seg_uncertainty.core.label_code import LabelCode
from seg_uncertainty.core.maps import MAPS
from seg_uncertainty.data.formats.source import reading
from seg_uncertainty.data.result_formats import format_of
from seg_uncertainty.results.fields import FieldCollector, step_for
from seg_uncertainty.results.folder import ResultFolder
from seg_uncertainty.results.reader import Results
from seg_uncertainty.results.regions import doubtful_regions, region_limit
from seg_uncertainty.results.state import Record, read_metric_state, write_state
from seg_uncertainty.results.sums import ClassSums


def rank_again(results: Results, record: Record, map: str, code: LabelCode) -> Record:
    """Give it the score and the regions that it would have had. A volume goes on showing the same slices."""
    folder, format = results._folder, format_of(record.kind)
    collector = FieldCollector(record.shape, step_for(format, record.shape))
    paths = [folder.labels(record.name, record.kind)]
    paths += [folder.optional("suggestions", record.name, record.kind)] * ("mean_novelty" in record.columns)
    with reading(paths[0]), ExitStack() as files:
        sources = [files.enter_context(format.open_labels(path)) for path in paths]
        for window, maps in results._map_blocks(record, [map]):
            labels, *suggested = (code.decode(each.read(window)[0][..., 0]) for each in sources)
            collector.add(window, maps, labels, None, *suggested)
    regions = doubtful_regions(collector.fields(), map, region_limit(format))
    regions += [region for region in record.regions if region.get("kind") == "unknown"]
    columns = record.columns | {"score": score_of(map, record.columns), "regions": len(regions)}
    record = replace(record, columns=columns, regions=regions, ranked_by=map)
    write_state(folder, record, read_metric_state(folder, record.name))
    return record


def sum_again(folder: ResultFolder, record: Record, code: LabelCode) -> Record:
    """Give one that release 0.1 finished its sums. The labels have the input's geometry."""
    with (
        reading(path := folder.labels(record.name, record.kind)),
        format_of(record.kind).open_labels(path) as labels,
    ):
        collected = ClassSums(labels, len(code.classes))
        for window in labels.blocks():
            collected.add(
                window, torch.from_numpy(code.decode(labels.read(window)[0][None, ..., 0])).long(), None
            )
        sums = collected.to_json()
    if state := read_metric_state(folder, record.name):
        sums["true"] = [state[f"overlap.{name}"].tolist() for name in ("predicted", "hits", "true")]
    return replace(record, sums=sums)


def score_of(map: str, columns: dict[str, Any]) -> float | None:
    """An input's mean doubt."""
    mean = columns[f"mean_{map}"]
    return None if mean is None else float(f"{MAPS[map].doubt(mean):.7g}")
