"""What our checkpoints say beside their tensors: one JSON object in the safetensors metadata."""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from numbers import Integral
from pathlib import Path

from seg_uncertainty.checkpoints.migrations import upgraded
from seg_uncertainty.core.classes import ClassTable
from seg_uncertainty.core.errors import InputError, check_format_version
from seg_uncertainty.core.input_spec import InputSpec
from seg_uncertainty.models.blueprint import Blueprint
from seg_uncertainty.models.distilled import HeadRecord

FORMAT_VERSION = 3
_KEY = "seg_uncertainty"


@dataclass(frozen=True, kw_only=True)
class Metadata:
    """All that it takes, beside the weights, to build a network, to feed it and to name its outputs."""

    classes: ClassTable
    ignore_index: int | None
    spec: InputSpec
    blueprint: Blueprint = field(default_factory=Blueprint)
    distilled: HeadRecord | None = None
    trained_on: frozenset[str] = frozenset()  # a hash of each training image's content

    def to_entries(self) -> dict[str, str]:
        """For the metadata of a safetensors or ONNX file."""
        stored = {
            "format_version": FORMAT_VERSION,
            **asdict(self.blueprint),
            **self.spec.to_json(),
            "classes": self.classes.to_json(),
            "ignore_index": self.ignore_index,
            "distilled": self.distilled and self.distilled.to_json(),
            "trained_on": sorted(self.trained_on),
        }
        return {_KEY: json.dumps(stored, allow_nan=False)}

    @classmethod
    def from_entries(cls, entries: Mapping[str, str], path: Path) -> "Metadata | None":
        """None for a file that is not ours."""
        if _KEY not in entries:
            return None
        damaged = InputError(f"the description of the network in {path} is damaged; copy or save it again")
        try:
            stored = dict(json.loads(entries[_KEY]))
        except (TypeError, ValueError, RecursionError) as error:
            raise damaged from error
        check_format_version(stored.get("format_version"), FORMAT_VERSION, path)
        try:
            stored = upgraded(stored)
            metadata = cls(
                blueprint=Blueprint.from_json(stored),
                classes=ClassTable.from_json(stored["classes"]),
                ignore_index=optional_integer(stored["ignore_index"], "ignore_index"),
                spec=InputSpec.from_json(stored),
                distilled=None if stored["distilled"] is None else HeadRecord.from_json(stored["distilled"]),
                trained_on=frozenset(map(_content_id, stored["trained_on"])),
            )
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise damaged from error
        if metadata.spec.normalization is None:
            raise damaged
        return metadata


def _content_id(value: str) -> str:
    if not re.fullmatch("[0-9a-f]{16}(-[0-9a-f]{16})?", value):
        raise ValueError("it is no hash of an image")
    return value


def optional_integer(value: object, name: str) -> int | None:
    if value is not None and not isinstance(value, Integral):
        raise InputError(f"{name} must be a whole number or None, not {value!r}")
    return None if value is None else int(value)
