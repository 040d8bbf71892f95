"""Refusing pixels that are on another scale than the one that a network's normalisation was made for."""

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.input_spec import InputSpec

# Reflectances and resampled pixels overshoot 1 a little.
_UNSCALED = 10
# Cameras and scanners put up to 14 bits into a 16-bit file.
_FEWER_BITS = 2**14
# Values this many times those of training are in other units. 12 bits are 16 times 8.
_OTHER_UNITS = 8


def has_fixed_scale(spec: InputSpec) -> bool:
    """Whether the scale of the pixels matters, and the user has not said what it is."""
    return spec.max_value is None and not spec.scaling.per_image


def check_pixels(pixels: np.ndarray, valid: np.ndarray | None, spec: InputSpec, name: object) -> None:
    """Refuse what any `(*spatial, C)` part of an image can show to be on another scale."""
    if not has_fixed_scale(spec):
        return
    if spec.scaling.max_value is not None:
        if pixels.dtype == np.uint8 and (expected := _expected_peak(spec) or 0) > 2 * 255:
            raise InputError(f"{name} has 8 bits, {_other_units(spec, expected)}")
    elif pixels.dtype.name not in ("uint8", "uint16"):
        known = True if valid is None else valid[..., None]
        if (pixels > _UNSCALED).any(where=known):
            raise InputError(
                f"{name} holds {pixels.dtype} values above {_UNSCALED}, and the normalisation expects 0 to "
                "1; give their full range, such as --max-value 255, or --max-value 1 if training left them so"
            )


def check_brightness(values: np.ndarray, spec: InputSpec, name: object) -> None:
    """Refuse raw `values`, from all over an image, that look like another scale. A dark image may too."""
    divisor, expected = spec.scaling.max_value, _expected_peak(spec)
    magnitudes = np.abs(values.astype(np.float32))
    peak = float(magnitudes.max())
    if divisor is None and values.dtype == np.uint16 and peak < _FEWER_BITS:
        bits = max(8, 2 * math.ceil(int(peak).bit_length() / 2))
        raise InputError(
            f"{name} has 16 bits, but no value above {peak:g}, so its full range is not known; give that, "
            f"such as --max-value {2**bits - 1} for {bits} bits, or --max-value 65535 for all 16"
        )
    if divisor is None or expected is None:
        return
    # A divisor that someone chose says how bright the images may be, and not how bright they are.
    measured = spec.peak is not None or divisor == 1
    too_dark = measured and values.dtype != np.uint8 and peak < expected / _OTHER_UNITS
    if too_dark or np.quantile(magnitudes, 0.99) > expected * _OTHER_UNITS:
        raise InputError(f"{name} has values up to {peak:g}, {_other_units(spec, expected)}")


def check_one_depth(peaks: Mapping[Path, int], spec: InputSpec) -> None:
    """Refuse 16-bit files whose largest values fill either 12 bits or 16, with none in between."""
    narrow = {path: peak for path, peak in peaks.items() if peak < _FEWER_BITS}
    if len(narrow) == len(peaks) or max(narrow.values(), default=0).bit_length() != 12:
        return
    dim, bright = max(narrow, key=narrow.__getitem__), max(peaks, key=peaks.__getitem__)
    divisor = spec.scaling.max_value or 2**16 - 1
    raise InputError(
        f"{dim} has values up to {peaks[dim]}, as from a 12-bit camera, and {bright} up to {peaks[bright]}; "
        f"map each kind with its own --max-value, or give --max-value {divisor:g} if they share one scale"
    )


def check_declared_scale(limit: float | None, spec: InputSpec, name: object) -> None:
    """Refuse a file whose scale keeps its values below `limit`, if the network may want stored ones."""
    # A measured peak lets `check_brightness` judge by the values themselves.
    if limit is None or spec.stored_values is not None or spec.peak is not None or spec.scaling.per_image:
        return
    if _takes_raw_values(spec):
        raise InputError(
            f"{name} declares a scale and offset, and the network takes raw values, which may be either; "
            "give --stored-values if it was trained on the stored numbers, or else --no-stored-values"
        )
    expected = _expected_peak(spec) or 0
    if expected > max(_UNSCALED, 2 * limit):
        raise InputError(
            f"{name} declares a scale and offset that give values up to about {limit:.3g}, and the network "
            f"expects up to {expected:.5g}; give --stored-values if it takes the stored numbers, or else "
            "--no-stored-values, with --max-value, --mean and --std in the declared units"
        )


def _takes_raw_values(spec: InputSpec) -> bool:
    scaling = spec.scaling
    return scaling.max_value == 1 and not any(scaling.mean) and set(scaling.std) == {1}


def _expected_peak(spec: InputSpec) -> float | None:
    """As training measured it, or as the normalisation implies. Raw values, left as they are, imply none."""
    scaling = spec.scaling
    if spec.peak is not None or scaling.max_value is None:
        return spec.peak
    if (scaling.mean, scaling.std) == ((0,), (1,)):
        return None if scaling.max_value == 1 else scaling.max_value
    return (max(map(abs, scaling.mean)) + 2 * max(scaling.std)) * scaling.max_value


def _other_units(spec: InputSpec, expected: float) -> str:
    divisor = spec.scaling.max_value or 1
    return (
        f"and the network expects values up to about {expected:.5g}; say what to divide the pixels by: "
        f"--max-value {divisor:g} takes them as they are, {divisor / 257:.6g} brings 8 bits up to 16, and "
        f"{divisor * 257:g} brings 16 down to 8"
    )
