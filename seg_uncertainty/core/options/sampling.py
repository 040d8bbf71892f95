"""The options of sampling, for the commands and `EpistemicEvaluator` alike."""

import numbers
from dataclasses import dataclass, fields
from typing import Any, Literal, get_args

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.limits import MAX_SAMPLES
from seg_uncertainty.core.options.option import Checked, option

SEEDS = (-(2**63), 2**64 - 1)
_RANGES = {"samples": (1, MAX_SAMPLES), "size_multiple": (1, 4096), "seed": SEEDS}


@dataclass(frozen=True, kw_only=True)
class OutputChoice(Checked):
    """The one setting that both describes a network and is an option of the evaluator."""

    output_key: int | str | None = option(
        "Which of several outputs is the segmentation: an index, from 0 or back from -1, or a name. "
        "Default: the one named out or logits, or else the first.",
        None,
    )

    def _check(self) -> None:
        if not isinstance(key := self.output_key, str | None):
            object.__setattr__(self, "output_key", whole_number("output_key", key, -1000, 1000))


@dataclass(frozen=True, kw_only=True)
class SamplingOptions(OutputChoice):
    """How a network is sampled."""

    samples: int = option("The passes for each image, counted for each ensemble member and flip.", 20)
    one_pass: bool = option(
        "Run each network once, with nothing random. Variance and mutual information then need --flips or "
        "an ensemble.",
        False,
    )
    draws: Literal["independent", "stratified"] = option(
        "stratified drops each unit in a share p of the passes, which steadies the mean.", "independent"
    )
    flips: bool | Literal["none", "horizontal", "all"] = option(
        "Also sample the mirrored image; with all, every combination of flipped axes.", False
    )
    seed: int = option("Fixes the draws.", 0)
    device: str = option("auto, cpu, cuda or cuda:N.", "auto")
    precision: Literal["fp32", "bf16", "fp16"] = option("The network's arithmetic.", "fp32")
    memory_budget: str | None = option(
        "The memory for activations and scratch, such as 512MiB. Default: half of what is free on a GPU, "
        "and 64MiB on a CPU, which never takes more.",
        None,
    )
    output: Literal["auto", "logits", "probabilities"] = option(
        "What the network returns, or --probabilities holds.", "auto"
    )
    size_multiple: int = option("Inputs are padded to a multiple of this, and results cropped back.", 32)
    backend: Literal["auto", "einsum", "numba", "triton"] = option("The kernel that reduces samples.", "auto")
    plan: bool = option("Repeat only the part of the network that differs between passes.", True)

    def _check(self) -> None:
        for name in ("draws", "flips", "precision", "output", "backend"):
            kind = SamplingOptions.__annotations__[name]
            value = self.flip_kind if name == "flips" else getattr(self, name)
            if value not in (choices := get_args(get_args(kind)[-1]) or get_args(kind)):
                raise InputError(f"{name} must be one of {', '.join(choices)}; got {value!r}")
        for name, (low, high) in _RANGES.items():
            object.__setattr__(self, name, whole_number(name, getattr(self, name), low, high))
        for name in ("plan", "one_pass"):
            if getattr(self, name) not in (True, False):
                raise InputError(f"{name} must be True or False; got {getattr(self, name)!r}")

    @property
    def flip_kind(self) -> str:
        """`flips` as one of its three words."""
        return ("horizontal" if self.flips else "none") if isinstance(self.flips, bool) else self.flips

    @property
    def budget(self) -> int | None:
        """`memory_budget` in bytes."""
        from seg_uncertainty.core.budget import parse_bytes  # which loads torch

        return None if self.memory_budget is None else parse_bytes(self.memory_budget)


_OPTIONS = {field.name: field for field in fields(SamplingOptions)}


def as_in_sampling(name: str) -> Any:
    return option(_OPTIONS[name].metadata["help"], _OPTIONS[name].default)


@dataclass(frozen=True, kw_only=True)
class SomeSampling(Checked):
    """For a command that samples crops, and so takes only some of the options."""

    seed: int = option("Fixes the crops and the draws.", 0)
    device: str = as_in_sampling("device")
    output: Literal["auto", "logits", "probabilities"] = as_in_sampling("output")
    size_multiple: int = as_in_sampling("size_multiple")
    plan: bool = as_in_sampling("plan")

    def _check(self) -> None:
        self.sampling()

    def sampling(self) -> SamplingOptions:
        return SamplingOptions(**{name: value for name, value in vars(self).items() if name in _OPTIONS})


def whole_number(name: str, value: object, low: int, high: int) -> int:
    """As a Python integer: NumPy's print differently, and the seed is hashed as text."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        raise InputError(f"{name} must be a whole number from {low} to {high}; got {value!r}")
    return int(value)
