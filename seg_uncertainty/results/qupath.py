"""A slide's regions as GeoJSON that QuPath imports: boxes, in pixels of the slide's full resolution."""

import json
from typing import Any

from seg_uncertainty.core.atomic import write_text
from seg_uncertainty.core.classes import ClassTable
from seg_uncertainty.data.annotations.source import DOUBTFUL
from seg_uncertainty.results.folder import ResultFolder
from seg_uncertainty.results.regions import Region
from seg_uncertainty.results.state import Record

# Not the predicted class: exported with the user's own annotations, a box would pass for a label.
_CLASSIFICATION = {"name": DOUBTFUL, "color": [255, 160, 0]}


def write_regions(folder: ResultFolder, record: Record, classes: ClassTable) -> None:
    regions = enumerate([*record.regions, *(record.label_errors or [])], 1)
    features = [_feature(number, region, record, classes) for number, region in regions]
    write_text(folder.shapes(record.name), json.dumps({"type": "FeatureCollection", "features": features}))


def _feature(number: int, region: Region, record: Record, classes: ClassTable) -> dict[str, Any]:
    (top, left), (bottom, right) = (
        [
            round(at * full / size)
            for at, full, size in zip(corner, record.full_shape or (), record.shape, strict=True)
        ]
        for corner in (region["start"], region["stop"])
    )
    text = classes.names[region["predicted"]]
    if "labelled" in region:
        text += f", labelled {classes.names[region['labelled']]}"
    elif region.get("kind") == "unknown":
        text = "unknown object"
    ring = [[left, top], [right, top], [right, bottom], [left, bottom], [left, top]]
    return {
        "type": "Feature",
        "geometry": {"type": "Polygon", "coordinates": [ring]},
        "properties": {
            "objectType": "annotation",
            "name": f"{number}: {text}",
            "classification": _CLASSIFICATION,
            "measurements": {"score": region["score"]},
        },
    }
