"""What our checkpoints say beside their tensors: one JSON record in the safetensors metadata."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from numbers import Integral
from pathlib import Path

from seg_uncertainty.core.classes import ClassTable
from seg_uncertainty.core.errors import InputError, check_format_version
from seg_uncertainty.core.normalization import Normalization
from seg_uncertainty.models.blueprint import Blueprint

FORMAT_VERSION = 1
_KEY = "seg_uncertainty"


@dataclass(frozen=True, kw_only=True)
class Record:
    blueprint: Blueprint
    classes: ClassTable
    normalization: Normalization
    ignore_index: int | None
    in_channels: int | None

    def to_metadata(self) -> dict[str, str]:
        stored = {
            "format_version": FORMAT_VERSION,
            **asdict(self.blueprint),
            "in_channels": self.in_channels,
            "normalization": self.normalization.to_json(),
            "classes": self.classes.to_json(),
            "ignore_index": self.ignore_index,
        }
        return {_KEY: json.dumps(stored, allow_nan=False)}

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str], path: Path) -> "Record | None":
        """None for a file that is not ours."""
        if _KEY not in metadata:
            return None
        damaged = InputError(f"the description of the network in {path} is damaged; copy or save it again")
        try:
            stored = dict(json.loads(metadata[_KEY]))
        except (TypeError, ValueError, RecursionError) as error:
            raise damaged from error
        check_format_version(stored.get("format_version"), FORMAT_VERSION, path)
        try:
            return cls(
                blueprint=Blueprint.from_json(stored),
                classes=ClassTable.from_json(stored["classes"]),
                normalization=Normalization.of(stored["normalization"]),
                ignore_index=optional_integer(stored["ignore_index"], "ignore_index"),
                in_channels=optional_integer(stored["in_channels"], "in_channels"),
            )
        except (KeyError, TypeError, ValueError) as error:
            raise damaged from error


def optional_integer(value: object, name: str) -> int | None:
    if value is not None and not isinstance(value, Integral):
        raise InputError(f"{name} must be a whole number or None, not {value!r}")
    return None if value is None else int(value)
