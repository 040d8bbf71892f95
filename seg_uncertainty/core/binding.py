"""What a calibration is bound to."""

from dataclasses import dataclass

SAVED_PROBABILITIES, SAVED_LABELS = "saved probabilities", "saved labels"


@dataclass(frozen=True)
class Binding:
    """Everything that changes the distribution of the maps. Seed, device and budget do not."""

    weights: str  # SHA-256 of the members' tensors, or the kind of saved outputs
    dropout: str  # each random layer's name, kind and rate
    samples: int
    draws: str
    flips: str  # "none", "horizontal" or "all"
    resize: str | None = None  # such as "256×320"
    mpp: float | None = None  # of slides. A predictor does not know it, so the pipeline checks it
    output_key: int | str | None = None  # of a PyTorch network. Checked where a calibration has one

    @property
    def of_saved_outputs(self) -> bool:
        return self.weights in (SAVED_PROBABILITIES, SAVED_LABELS)
