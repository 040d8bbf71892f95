"""For each scan, 3D Slicer's segmentation, and a list of points that leads to the marks."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from seg_uncertainty.core.atomic import write_text
from seg_uncertainty.core.classes import ClassTable
from seg_uncertainty.data.annotations.source import DOUBTFUL
from seg_uncertainty.data.formats.itk import write_nrrd
from seg_uncertainty.data.formats.scan import LPS_TO_RAS
from seg_uncertainty.handoff.task import Mark, Task

FOLDER = "slicer"
# Slicer knows a markups file by this name, and fetches nothing from it.
_SCHEMA = (
    "https://raw.githubusercontent.com/Slicer/Slicer/main/Modules/Loadable/Markups/Resources/Schema/"
    "markups-schema-v1.0.0.json#"
)


def write_slicer(tasks: Iterable[Task], classes: ClassTable, out: Path) -> None:
    for task in tasks:
        # Every class is a segment, so that a missed one can be painted. The value 0 is no segment's.
        channels = [channel for channel in range(len(classes)) if channel != task.background]
        values = np.zeros(len(classes) + 1, np.uint8 if max(classes.ids) < 255 else np.uint16)
        values[channels] = [classes.ids[channel] or max(classes.ids) + 1 for channel in channels]
        notes = {
            "Segmentation_MasterRepresentation": "Binary labelmap",
            "Segmentation_ContainedRepresentationNames": "Binary labelmap|",
            "Segmentation_ReferenceImageExtentOffset": "0 0 0",
        }
        for number, channel in enumerate(channels):
            segment = {
                "ID": f"Segment_{number + 1}",
                "Name": classes[channel],
                "Color": " ".join(f"{part / 255:.6g}" for part in classes.palette[channel]),
                "LabelValue": str(values[channel]),
                "Layer": "0",
                "Extent": " ".join(f"0 {size - 1}" for size in task.labels.shape),
            }
            notes |= {f"Segment{number}_{key}": text for key, text in segment.items()}
        name, affine = task.file_stem, task.geometry.placement
        write_nrrd(out / FOLDER / f"{name}.seg.nrrd", values[task.labels], affine, notes)
        points = [_point(number, mark, affine) for number, mark in enumerate(task.marks, 1)]
        markup = {"type": "Fiducial", "coordinateSystem": "LPS", "controlPoints": points}
        document = {"@schema": _SCHEMA, "markups": [markup]}
        write_text(out / FOLDER / f"{name}.mrk.json", json.dumps(document, indent=2) + "\n")


def _point(number: int, mark: Mark, affine: np.ndarray) -> dict[str, Any]:
    """At the mark's voxel that is nearest to its centre, which may itself lie outside."""
    voxels = np.argwhere(mark.inside)
    middle = voxels[np.square(voxels - voxels.mean(axis=0)).sum(axis=1).argmin()]
    position = LPS_TO_RAS @ affine @ [*(middle + [part.start for part in mark.at]), 1]
    return {
        "label": f"{DOUBTFUL} {number}",
        "description": f"{mark.note}: {len(voxels):,} voxels, score {mark.score}",
        "position": position[:3].tolist(),
        "locked": True,
    }
