"""How a network is fed and read, and the one rule for who decides that."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from numbers import Real
from typing import Any, Self

from seg_uncertainty.core.class_map import ClassMap
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.limits import MAX_PIXELS
from seg_uncertainty.core.normalization import Normalization
from seg_uncertainty.core.options.sampling import OutputKeyOptions, OutputOptions, whole_number
from seg_uncertainty.core.options.sources import checked_resize
from seg_uncertainty.core.resize_rule import Resize, ResizeRule
from seg_uncertainty.core.resolution import alike

OutputKey = int | str | None
Spacing = tuple[tuple[float, float], ...]

# These two only amend `normalization`, so they are stored inside it.
_AMENDMENTS = ("max_value", "bgr")
# These say which pixels are void. They are options of the images too, and are stored only where stated.
VOID_OPTIONS = ("no_data", "keep_fill_values", "keep_glass")


@dataclass(frozen=True, kw_only=True)
class InputSpec:
    """How a network is fed and read. A field is None where its source does not say.

    The user, a calibration and the network's file each state some fields, and `over` combines them.

    Attributes:
        normalization: How pixels are scaled, with any `max_value` and `bgr` already in it.
        max_value: What the user says that the pixels of these files are divided by.
        bgr: Whether the network takes blue, green, red.
        peak: The largest raw value in a typical one of the images that `normalization` was made for.
        in_channels: The channels that the network takes.
        resize: The sides that images are resized to, or a rule for them. Empty leaves them as they are.
        mpp: The µm per pixel that slides are read at. 0 takes their pixels as they are.
        stored_values: Whether it takes the numbers that a TIFF stores, without their scale and offset.
        no_data: The pixel value that means no data.
        keep_fill_values: Whether the usual fill values are measurements.
        keep_glass: Whether a slide's empty glass is mapped.
        orientation: The axis codes, such as `RAS`, in which the network saw its training scans. A scan in
            any other is turned to the first. Empty leaves all scans as they are stored.
        spacing: For each axis that the network sees, the least and greatest mm between voxels in training.
            A scan well outside those is resampled. Empty leaves all voxels as they are.
        output: Whether the network returns "logits" or "probabilities".
        output_key: Which of several outputs is the segmentation.
        class_map: How its outputs are added up into classes. A calibration may hold one, and no checkpoint.
    """

    normalization: Normalization | None = None
    max_value: float | None = None
    bgr: bool | None = None
    peak: float | None = None
    in_channels: int | None = None
    resize: Resize | None = None
    mpp: float | None = None
    stored_values: bool | None = None
    no_data: float | None = None
    keep_fill_values: bool | None = None
    keep_glass: bool | None = None
    orientation: tuple[str, ...] | None = None
    spacing: Spacing | None = None
    output: str | None = None
    output_key: OutputKey = None
    class_map: ClassMap | None = None

    def __post_init__(self) -> None:
        for name, check in _CHECKS.items():
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, check(value))
        if (scaling := self.normalization) is not None:
            bgr = scaling.bgr if self.bgr is None else self.bgr
            scaling = replace(scaling, max_value=self.max_value or scaling.max_value, bgr=bgr)
            object.__setattr__(self, "normalization", scaling)
            object.__setattr__(self, "bgr", True if bgr else self.bgr)

    @classmethod
    def of_output(cls, options: OutputKeyOptions) -> Self:
        """What some options say of how the output is read. `reading` gives them back."""
        output = options.output if isinstance(options, OutputOptions) else None
        return cls(output=output, output_key=options.output_key)

    def over(self, *others: "InputSpec | None") -> "InputSpec":
        """Each field from the first that states it. Call it as `given.over(calibrated, stored, assumed)`."""
        spec = self
        for other in filter(None, others):
            merged = replace(other, **spec.stated())
            # A peak belongs to its normalisation, and is overruled with it.
            overruled = other.normalization is not None and not _same_scale(other.scaling, merged.scaling)
            spec = replace(merged, peak=spec.peak) if overruled else merged
        return spec

    def stated(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if value is not None}

    def fitted_to(self, dims: int) -> "InputSpec":
        """For a network of so many spatial axes: with a side for each. Refuses what it cannot take."""
        scaling, channels = self.scaling, self.in_channels
        count = max(len(scaling.mean), len(scaling.std))
        if channels is not None and count not in (1, channels):
            raise InputError(
                f"the normalisation is for {count} channels, and the network takes {channels}; "
                "give one mean and std, or one for each channel"
            )
        if scaling.bgr and channels in (1, 2):
            raise InputError(
                f"--bgr is for a network of three channels or more, and this one takes {channels}"
            )
        return replace(self, resize=sides_for(self.resize, dims)) if self.resize else self

    @property
    def scaling(self) -> Normalization:
        """The normalisation, or 0 to 1 where none is stated."""
        return self.normalization or Normalization(max_value=self.max_value, bgr=bool(self.bgr))

    @property
    def reading(self) -> dict[str, Any]:
        """The options of sampling that say how the network's output is read."""
        return {"output": self.output or "auto", "output_key": self.output_key}

    @property
    def voids(self) -> dict[str, Any]:
        """Those of the `VOID_OPTIONS` that it states."""
        return stated_voids(self)

    def differences(self, run: "InputSpec") -> list[str]:
        """How a run is fed otherwise than a calibration with this spec was, as far as both know."""
        pairs: dict[str, tuple[object, object]] = {"resize": (_sides(self.resize), _sides(run.resize))}
        # Whoever knows the normalisation fed the network itself, so what it leaves out was off.
        both_whole = self.normalization is not None and run.normalization is not None
        if both_whole and not self.scaling.is_equivalent(run.scaling):
            pairs["normalization"] = self.scaling, run.scaling
        if both_whole:
            pairs["resampled voxels"] = bool(self.spacing), bool(run.spacing)
        if both_whole or self.output_key:
            pairs["output_key"] = self.output_key or None, run.output_key or None
        # A run on tensors does not know how any file was read.
        if both_whole or (self.stored_values and run.normalization is not None):
            pairs["stored_values"] = bool(self.stored_values), bool(run.stored_values)
        if self.output and run.output:
            pairs["output"] = self.output, run.output
        if self.mpp and run.mpp and not alike(run.mpp, self.mpp):
            pairs["mpp"] = f"{self.mpp:g}", f"{run.mpp:g}"
        # A run takes over a calibration's class map, so it can only have another.
        if run.class_map:
            pairs["class_map"] = self.class_map and self.class_map.checksum, run.class_map.checksum
        return [
            f"{name}={own} (this run has {other})" for name, (own, other) in pairs.items() if own != other
        ]

    def shared_by_members(self) -> dict[str, object]:
        """What the members of an ensemble must agree in, by its name in a message. They share each input."""
        return {
            "normalisation": self.scaling,
            "size (--resize)": _sides(self.resize),
            "µm per pixel": self.mpp or None,
            "orientation": (self.orientation or (None,))[0],
            "output (--output-key)": self.output_key,
            "input channels": self.in_channels,
        }

    def to_json(self) -> dict[str, Any]:
        stored = {field.name: getattr(self, field.name) for field in fields(self)}
        stored["normalization"] = self.normalization and self.normalization.to_json()
        if isinstance(self.resize, ResizeRule):
            stored["resize"] = asdict(self.resize)
        del stored["class_map"]
        if self.class_map:
            stored["class_map"] = self.class_map.to_json()
        left_out = {*_AMENDMENTS, *VOID_OPTIONS} - self.voids.keys()
        return {name: value for name, value in stored.items() if name not in left_out}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        """Keys that are not its own are left to their readers."""
        class_map = stored.get("class_map")
        stored = {
            **dict.fromkeys(VOID_OPTIONS),
            **stored,
            "class_map": class_map and ClassMap.from_json(class_map),
        }
        values = {field.name: stored[field.name] for field in fields(cls) if field.name not in _AMENDMENTS}
        if values["normalization"] is not None:
            values["bgr"] = Normalization.of(values["normalization"]).bgr
        if isinstance(values["resize"], Mapping):
            values["resize"] = ResizeRule(**values["resize"])
        return cls(**values)


def stated_voids(source: object) -> dict[str, Any]:
    """The `VOID_OPTIONS` that some options, an item or a spec state."""
    return {name: value for name in VOID_OPTIONS if (value := getattr(source, name)) is not None}


def sides_for(resize: Resize, dims: int) -> Resize:
    """A side for each of a network's axes, from one side or as many. A rule stays as it is."""
    if isinstance(resize, ResizeRule):
        if dims != 2:
            raise InputError(f"a 3D network cannot take a picture's size ({resize}); give --resize")
        return resize
    if len(resize) not in (1, dims):
        raise InputError(f"resize has {len(resize)} values for {dims} axes; give one, or one for each axis")
    sides = tuple(resize) * (dims // len(resize))
    if math.prod(sides) > MAX_PIXELS:
        raise InputError(f"resize asks for {math.prod(sides):,} pixels, and the limit is {MAX_PIXELS:,}")
    return sides


def _sides(resize: Resize | None) -> str | None:
    if isinstance(resize, ResizeRule):
        return str(resize)
    return "×".join(map(str, resize)) if resize else None


def _same_scale(one: Normalization, other: Normalization) -> bool:
    return replace(one, bgr=other.bgr) == other


def _number(name: str, value: object, least: float = -math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not least <= float(value) < math.inf:
        bound = f", {least:g} or more" if math.isfinite(least) else ""
        raise InputError(f"{name} must be a finite number{bound}; got {value!r:.60}")
    return float(value)


def _switch(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"{name} must be True, False or None; got {value!r:.60}")
    return value


def checked_orientation(value: str | Iterable[str] | None) -> tuple[str, ...] | None:
    if value is None:
        return None
    codes = [value] if isinstance(value, str) else list(value)
    for code in codes:
        if not (isinstance(code, str) and re.fullmatch("(?i)(?=.*[LR])(?=.*[AP])(?=.*[SI])...", code)):
            raise InputError(f"an orientation is three letters, such as RAS or LPS; got {code!r:.60}")
    return tuple(code.upper() for code in codes)


def _spacing(value: Iterable[Sequence[float]]) -> Spacing:
    spacing = tuple((_number("spacing", low, 1e-9), _number("spacing", high, low)) for low, high in value)
    if len(spacing) not in (0, 2, 3):
        raise InputError(f"a spacing has two or three axes, not {len(spacing)}")
    return spacing


def _output(value: object) -> str | None:
    if value not in ("auto", "logits", "probabilities"):
        raise InputError(f"output must be one of auto, logits, probabilities; got {value!r:.60}")
    return None if value == "auto" else str(value)


# Each gives a field's value in its one form, or refuses it.
_CHECKS: dict[str, Any] = {
    "normalization": Normalization.of,
    "bgr": lambda value: _switch("bgr", value),
    "stored_values": lambda value: _switch("stored_values", value),
    "no_data": lambda value: _number("no_data", value),
    "keep_fill_values": lambda value: _switch("keep_fill_values", value),
    "keep_glass": lambda value: _switch("keep_glass", value),
    "peak": lambda value: _number("peak", value),
    "in_channels": lambda value: whole_number("in_channels", value, 1, 2**31),
    "resize": checked_resize,
    "mpp": lambda value: _number("mpp", value, 0),
    "orientation": checked_orientation,
    "spacing": _spacing,
    "output": _output,
    "output_key": lambda key: key if isinstance(key, str) else whole_number("output_key", key, -1000, 1000),
}
