"""What a calibration is bound to."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Binding:
    """Everything that changes the distribution of the maps. Seed, device and budget do not."""

    weights: str  # SHA-256 of the members' tensors
    dropout: str  # each random layer's name, kind and rate
    samples: int
    draws: str
    flips: str  # "none", "horizontal" or "all"
    resize: str | None = None  # such as "256×320"
