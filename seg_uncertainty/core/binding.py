"""What a calibration is bound to."""

from dataclasses import dataclass, field

from seg_uncertainty.core.input_spec import InputSpec

SAVED_PROBABILITIES, SAVED_LABELS = "saved probabilities", "saved labels"


@dataclass(frozen=True)
class Binding:
    """Everything that changes the distribution of the maps. Seed, device and budget do not."""

    weights: str  # SHA-256 of the members' tensors, or the kind of saved outputs
    dropout: str  # each random layer's name, kind and rate
    samples: int
    draws: str
    flips: str  # "none", "horizontal" or "all"
    spec: InputSpec = field(default_factory=InputSpec)  # as much of the feeding as is known

    @property
    def of_saved_outputs(self) -> bool:
        return self.weights in (SAVED_PROBABILITIES, SAVED_LABELS)
