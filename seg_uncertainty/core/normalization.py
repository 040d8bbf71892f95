"""How pixel values become a network's input."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from seg_uncertainty.core.errors import InputError

_FULL_RANGE = {"uint8": 255.0, "uint16": 65535.0}
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


@dataclass(frozen=True)
class Normalization:
    """Scales pixels as `(pixels / max_value - mean) / std`, for all channels alike or for each.

    Without a `max_value`, 8-bit and 16-bit unsigned pixels are divided by their full range and all others
    by 1. With `per_image`, each channel of each image or volume is standardised by its own statistics.
    With `bgr`, red and blue change places first, so `mean` and `std` are in the network's order.
    """

    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    max_value: float | None = None
    per_image: bool = False
    bgr: bool = False

    def __post_init__(self) -> None:
        divisors = [*self.std, 1.0 if self.max_value is None else self.max_value]
        if not (self.mean and self.std and np.isfinite([*self.mean, *divisors]).all() and min(divisors) > 0):
            raise InputError(f"a normalisation needs finite values, and a positive std and max_value: {self}")
        scale, single = self.max_value or 1.0, np.finfo(np.float32)
        largest = max(map(abs, (*self.mean, *self.std))) * scale
        if min(self.std) * scale < float(single.smallest_subnormal) or largest > float(single.max):
            raise InputError(f"a normalisation's values must lie within the range of float32: {self}")
        if len({len(self.mean), len(self.std)} - {1}) > 1:
            raise InputError(f"the normalisation has {len(self.mean)} means and {len(self.std)} stds")

    @classmethod
    def of(cls, value: "Normalization | str | Mapping[str, Any] | Sequence[Any]") -> "Normalization":
        """Accept a preset's name, a `(mean, std)` pair, or a mapping of this class's fields."""
        if isinstance(value, Normalization):
            return value
        if isinstance(value, str) and value.lower() in PRESETS:
            return PRESETS[value.lower()]
        try:
            fields = dict(value if isinstance(value, Mapping) else zip(("mean", "std"), value, strict=True))
            for key in fields.keys() & {"mean", "std"}:
                fields[key] = tuple(np.asarray(fields[key], dtype=float).ravel().tolist())
            return cls(**fields)
        except InputError:
            raise
        except (TypeError, ValueError, OverflowError) as error:
            raise InputError(
                f"the normalisation {value!r} is not one of {', '.join(PRESETS)}, a (mean, std) pair, "
                "or a mapping with the keys mean, std, max_value and per_image"
            ) from error

    def to_json(self) -> dict[str, Any]:
        stored = {**asdict(self), "mean": list(self.mean), "std": list(self.std)}
        return {key: value for key, value in stored.items() if key != "bgr" or value}

    def is_equivalent(self, other: "Normalization") -> bool:
        """Whether it gives the same input, however its figures are written. A full range is 8 or 16 bits."""
        if (self.per_image, self.bgr) != (other.per_image, other.bgr):
            return False
        if self.per_image:
            return True
        if len({len(values) for each in (self, other) for values in (each.mean, each.std)} - {1}) > 1:
            return False
        for full in _FULL_RANGE.values():
            ratio = (other.max_value or full) / (self.max_value or full)
            pairs = (self.mean, other.mean), (self.std, other.std)
            if all(np.allclose(own, np.multiply(theirs, ratio), rtol=1e-3, atol=0) for own, theirs in pairs):
                return True
        return False

    def blue_first(self) -> "Normalization":
        """The same scaling of each colour, for a network that takes blue, green, red."""
        mean, std = (tuple(_swapped(np.array(values)).tolist()) for values in (self.mean, self.std))
        return replace(self, mean=mean, std=std, bgr=True)

    def apply(self, pixels: np.ndarray, valid: np.ndarray | None = None) -> np.ndarray:
        """`(*spatial, C)` of any dtype to float32 of that shape. Pixels outside `valid` become 0."""
        if self.bgr:
            pixels = _swapped(pixels)
        if self.per_image:
            known = pixels.reshape(-1, pixels.shape[-1]) if valid is None else pixels[valid]
            if not len(known):
                return np.zeros(pixels.shape, np.float32)
            mean, std = known.mean(axis=0, dtype=np.float64), known.std(axis=0, dtype=np.float64)
            std[std == 0] = 1
        else:
            channels = max(len(self.mean), len(self.std))
            if channels not in (1, pixels.shape[-1]):
                raise InputError(f"the image has {pixels.shape[-1]} channels, the normalisation {channels}")
            scale = self.max_value or _FULL_RANGE.get(pixels.dtype.name, 1.0)
            mean, std = np.multiply(self.mean, scale), np.multiply(self.std, scale)
        result = pixels.astype(np.float32)
        if valid is not None:
            result[~valid] = mean.astype(np.float32)
        result -= mean.astype(np.float32)
        result /= std.astype(np.float32)
        return result

    def __str__(self) -> str:
        order = ", in the order blue, green, red" if self.bgr else ""
        if self.per_image:
            return f"each image standardised by its own mean and standard deviation{order}"
        mean, std = (", ".join(f"{value:.4g}" for value in values) for values in (self.mean, self.std))
        scale = "full range" if self.max_value is None else f"{self.max_value:g}"
        return f"(pixels / {scale} - [{mean}]) / [{std}]{order}"


def _swapped(values: np.ndarray) -> np.ndarray:
    """With the first and third channels exchanged. Any after them stay, as in OpenCV's BGRA."""
    count = values.shape[-1]
    return values if count < 3 else values[..., [2, 1, 0, *range(3, count)]]


PRESETS = {
    "imagenet": Normalization((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "unit": Normalization(),
    "none": Normalization(max_value=1.0),
    "per-image": Normalization(per_image=True),
}


def usual_normalization(channels: int | None, dims: int) -> Normalization:
    """What is assumed of a network that states none: ImageNet's for RGB pictures, and 0 to 1 for others."""
    return PRESETS["imagenet" if (channels, dims) == (3, 2) else "unit"]


def match_channels(pixels: np.ndarray, channels: int, name: object) -> np.ndarray:
    """`(*spatial, C)` to `(*spatial, channels)` of the same dtype. Only grey and colour convert."""
    found = pixels.shape[-1]
    if found == channels:
        return pixels
    if (found, channels) == (1, 3):
        return np.repeat(pixels, 3, axis=-1)
    if (found, channels) == (3, 1):
        grey = (pixels @ _LUMA)[..., None]
        return (grey if pixels.dtype.kind == "f" else grey.round()).astype(pixels.dtype)
    raise InputError(
        f"{name} has {found} channel{'s' * (found != 1)} and the network takes {channels}; "
        "give it the bands that it was trained on"
    )
