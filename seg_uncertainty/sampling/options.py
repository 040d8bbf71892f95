"""The options of sampling, checked once."""

import numbers
from dataclasses import dataclass

import torch

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.limits import MAX_SAMPLES

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
SEEDS = (-(2**63), 2**64 - 1)
_CHOICES = {
    "precision": tuple(PRECISIONS),
    "output": ("auto", "logits", "probabilities"),
    "draws": ("independent", "stratified"),
    "flips": ("none", "horizontal", "all"),
}
_RANGES = {"samples": (1, MAX_SAMPLES), "size_multiple": (1, 4096), "seed": SEEDS}


@dataclass(frozen=True, kw_only=True)
class Options:
    samples: int
    seed: int
    precision: str
    budget: int | None
    output: str
    size_multiple: int
    draws: str
    flips: str
    plan: bool

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise InputError(f"{name} must be one of {', '.join(choices)}; got {getattr(self, name)!r}")
        for name, (low, high) in _RANGES.items():
            object.__setattr__(self, name, whole_number(name, getattr(self, name), low, high))
        if self.plan not in (True, False):
            raise InputError(f"plan must be True or False; got {self.plan!r}")


def whole_number(name: str, value: object, low: int, high: int) -> int:
    """As a Python integer: NumPy's print differently, and the seed is hashed as text."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        raise InputError(f"{name} must be a whole number from {low} to {high}; got {value!r}")
    return int(value)
