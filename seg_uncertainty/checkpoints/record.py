"""What our checkpoints say beside their tensors: one JSON record in the safetensors metadata."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from numbers import Integral
from pathlib import Path

from seg_uncertainty.core.classes import ClassTable
from seg_uncertainty.core.errors import InputError, check_format_version
from seg_uncertainty.core.normalization import Normalization
from seg_uncertainty.core.options.sources import NetworkOptions
from seg_uncertainty.core.resolution import checked_mpp
from seg_uncertainty.models.blueprint import Blueprint
from seg_uncertainty.models.distilled import HeadRecord

FORMAT_VERSION = 2
_KEY = "seg_uncertainty"


@dataclass(frozen=True, kw_only=True)
class Record:
    blueprint: Blueprint
    classes: ClassTable
    normalization: Normalization
    ignore_index: int | None
    in_channels: int | None
    resize: tuple[int, ...] | None = None
    output_key: int | str | None = None
    orientation: tuple[str, ...] = ()
    mpp: float | None = None
    distilled: HeadRecord | None = None

    def to_metadata(self) -> dict[str, str]:
        """In the earliest version that can say it. Without `orientation` the maps are the same."""
        later = {
            "resize": self.resize,
            "output_key": self.output_key,
            "orientation": self.orientation or None,
            "mpp": self.mpp,
            "distilled": self.distilled and self.distilled.to_json(),
        }
        fed_otherwise = self.resize or self.mpp or self.normalization.bgr
        newer = fed_otherwise or self.output_key is not None or self.classes.multilabel or self.distilled
        stored = {
            "format_version": 2 if newer else 1,
            **asdict(self.blueprint),
            "in_channels": self.in_channels,
            "normalization": self.normalization.to_json(),
            "classes": self.classes.to_json(),
            "ignore_index": self.ignore_index,
            **{key: value for key, value in later.items() if value is not None},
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
            checked = NetworkOptions(
                in_channels=optional_integer(stored["in_channels"], "in_channels"),
                resize=stored.get("resize"),
                output_key=stored.get("output_key"),
            )
            return cls(
                blueprint=Blueprint.from_json(stored),
                classes=ClassTable.from_json(stored["classes"]),
                normalization=Normalization.of(stored["normalization"]),
                ignore_index=optional_integer(stored["ignore_index"], "ignore_index"),
                in_channels=checked.in_channels,
                resize=checked.resize or None,
                output_key=checked.output_key,
                orientation=checked_orientation(stored.get("orientation", ())),
                mpp=checked_mpp(stored.get("mpp")) or None,
                distilled=HeadRecord.from_json(stored["distilled"]) if "distilled" in stored else None,
            )
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise damaged from error


def checked_orientation(orientation: str | Iterable[str] | None) -> tuple[str, ...]:
    """Axis codes such as `"RAS"`: the direction in which each axis of the stored array grows."""
    codes = [orientation] if isinstance(orientation, str) else list(orientation or ())
    for code in codes:
        if not (isinstance(code, str) and re.fullmatch("(?i)(?=.*[LR])(?=.*[AP])(?=.*[SI])...", code)):
            raise InputError(f"an orientation is three letters, such as RAS or LPS; got {code!r:.60}")
    return tuple(code.upper() for code in codes)


def optional_integer(value: object, name: str) -> int | None:
    if value is not None and not isinstance(value, Integral):
        raise InputError(f"{name} must be a whole number or None, not {value!r}")
    return None if value is None else int(value)
