"""Calibration files of earlier versions, upgraded in memory as they are opened.

Version 1 and some files of version 2 have no `held_out` counts, and judge familiarity by the prediction
alone. Both lack the encoder's revision and precision, and count near copies as separate images. For
overlapping classes, version 2 has a checksum for each class in place of one for the file.
"""

from typing import Any

import torch
from torch import Tensor

from seg_uncertainty.core.input_spec import InputSpec

Record = dict[str, Any]
Tensors = dict[str, Tensor]


def has_checksum_by_class(record: Record) -> bool:
    return record.keys() == {"format_version", "classes"} and record["format_version"] == 2


def upgrade(version: int, record: Record, tensors: Tensors) -> tuple[Record, Tensors]:
    """One calibration's record and tensors, as the newest version holds them."""
    if version < 3:
        record = record | {"binding": _with_input_spec(record["binding"])}
        if "second_opinion" in record:
            record["second_opinion"] = record["second_opinion"] | {"precision": "fp32"}
        tensors = _without_conditions(tensors) | tensors
        if "held_out.true" in tensors:
            tensors |= _without_near_copies(tensors)
    return record, tensors


def _with_input_spec(binding: Record) -> Record:
    """Only this much is known of how the network was fed. The rest is taken as it is given."""
    binding = dict(binding)
    sides = binding.pop("resize", None)
    spec = InputSpec(
        resize=tuple(map(int, sides.split("×"))) if sides else None,
        mpp=binding.pop("mpp", None),
        stored_values=True,  # no scale or offset of a GeoTIFF was applied
        output_key=binding.pop("output_key", None),
    )
    return binding | {"spec": spec.to_json()}


def _without_conditions(tensors: Tensors) -> Tensors:
    """NaN stands for what is not judged."""
    classes = len(tensors["familiarity.center"]) - 1
    return {
        "familiarity.conditions": torch.full((2, 4), torch.nan, dtype=torch.float64),
        "familiarity.sizes": torch.full((2, classes), torch.nan, dtype=torch.float64),
    }


def _without_near_copies(tensors: Tensors) -> Tensors:
    """Only the areas of each mask's classes are known, and those of two unrelated masks may well agree.

    So this finds just the plain case: most of the masks have the same areas, within 2%, of several classes.
    """
    areas = tensors["held_out.true"][:, 2]
    if not len(areas):
        return {}
    usual = areas.median(dim=0).values
    copies = ((areas - usual).abs() <= 0.02 * usual).all(dim=1)
    if usual.count_nonzero() < 2 or copies.sum() <= len(areas) / 2:
        return {}
    copies[copies.nonzero()[0]] = False
    return {name: tensors[name][~copies] for name in ("held_out.expected", "held_out.true")}
