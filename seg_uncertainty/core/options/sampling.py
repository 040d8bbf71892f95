"""How a network is run and sampled, for the commands and `EpistemicEvaluator` alike."""

import numbers
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal

from pydantic import TypeAdapter, ValidationError, field_validator

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.limits import MAX_RESIZE, MAX_SAMPLES
from seg_uncertainty.core.options.base import Options, option
from seg_uncertainty.core.options.values import Converted

FlipKind = Literal["none", "horizontal", "all"]
OutputKind = Literal["auto", "logits", "probabilities"]
Precision = Literal["fp32", "bf16", "fp16"]
Backend = Literal["auto", "einsum", "numba", "triton"]

if TYPE_CHECKING:
    import torch

    Device = Converted[str | torch.device, str]
    Flips = Converted[bool | FlipKind, FlipKind]
    ByteCount = Converted[int | str | None, int | None]
else:
    Device = str
    Flips = FlipKind
    ByteCount = int | None

SEEDS = (-(2**63), 2**64 - 1)
# What an input is padded to a multiple of, unless its network is known to need less or the user asks.
USUAL_SIZE_MULTIPLE = 32


class DeviceOptions(Options):
    seed: int = option("Fixes every random draw.", default=0, ge=SEEDS[0], le=SEEDS[1])
    device: Device = option("auto, cpu, cuda or cuda:N.", default="auto", identity=False)

    @field_validator("device", mode="before")
    @classmethod
    def _by_name(cls, device: object) -> str:
        return str(device)


class OutputKeyOptions(Options):
    output_key: int | str | None = option(
        "Which of several outputs is the segmentation: an index, from 0 or back from -1, or a name. "
        "Default: the one named out or logits, or else the first. If several could be the segmentation and "
        "none has such a name, you must choose.",
        default=None,
    )

    @field_validator("output_key", mode="before")
    @classmethod
    def _index_or_name(cls, key: Any) -> Any:
        return key if isinstance(key, str) else whole_number("output_key", key, -1000, 1000)


class OutputOptions(OutputKeyOptions):
    """What one pass of a network takes and returns."""

    output: OutputKind = option(
        "Whether the network, or the files of --probabilities, give logits or probabilities.", default="auto"
    )
    size_multiple: int | None = option(
        "Images are padded to a multiple of this, and results cropped back. Default: 32, or the least that "
        "works for a network that takes statistics of the whole image.",
        default=None,
        ge=1,
        le=4096,
    )


class FlipOptions(Options):
    """The passes that need nothing random in the network."""

    one_pass: bool = option(
        "Run each network once, with nothing random. Variance and mutual information then need --flips or "
        "an ensemble.",
        default=False,
    )
    flips: Flips = option(
        "Also sample the mirrored image; with all, every combination of flipped axes.", default="none"
    )

    @field_validator("flips", mode="before")
    @classmethod
    def _switch_as_kind(cls, flips: Any) -> Any:
        with suppress(ValidationError):
            return "horizontal" if _SWITCH.validate_python(flips) else "none"
        return flips


_SWITCH = TypeAdapter(bool)


class ArithmeticOptions(Options):
    precision: Precision = option(
        "The arithmetic of your network. It does not apply to the second opinion.", default="fp32"
    )
    memory_budget: ByteCount = option(
        "The memory for activations and scratch, such as 512MiB. Default: half of what is free on a GPU, "
        "and 64MiB on a CPU, which never takes more.",
        default=None,
        identity=False,
    )

    @field_validator("memory_budget", mode="before")
    @classmethod
    def _in_bytes(cls, size: Any) -> int:
        from seg_uncertainty.core.hardware import parse_bytes  # which loads torch

        return parse_bytes(size)


class SamplingOptions(ArithmeticOptions, FlipOptions, OutputOptions, DeviceOptions):
    samples: int = option(
        "The passes for each image, counted for each ensemble member and flip.",
        default=20,
        ge=1,
        le=MAX_SAMPLES,
    )
    draws: Literal["independent", "stratified"] = option(
        "How dropout is drawn. With stratified, a rate of 0.2 drops each unit in a fifth of the samples, "
        "which steadies the mean.",
        default="independent",
    )
    backend: Backend = option(
        "The code that computes the maps from the samples.", default="auto", identity=False
    )
    plan: bool = option(
        "Repeat only the part of the network that differs between passes.", default=True, identity=False
    )


def checked_sides(sides: tuple[int, ...]) -> tuple[int, ...]:
    if not all(1 <= side <= MAX_RESIZE for side in sides):
        raise ValueError(f"from 1 to {MAX_RESIZE} along each axis")
    return sides


def whole_number(name: str, value: object, low: int, high: int) -> int:
    """As a Python integer: NumPy's print differently, and the seed is hashed as text."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        raise InputError(f"{name} must be a whole number from {low} to {high}; got {value!r}")
    return int(value)
