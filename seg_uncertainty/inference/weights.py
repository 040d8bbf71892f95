"""The hash of the weights that a calibration or a distilled head is bound to."""

from collections.abc import Sequence

from torch import nn

from seg_uncertainty.models.inspection import named_weights, weights_sha256
from seg_uncertainty.sampling.fingerprint import fingerprint


class WeightsHash:
    """The SHA-256 of some networks' `state_dict`s, worked out again only when they have changed."""

    def __init__(self, models: Sequence[nn.Module]) -> None:
        self._models = models
        self._fingerprint: object = None
        self._digest = ""

    def hexdigest(self) -> str:
        if (found := fingerprint(named_weights(self._models))) != self._fingerprint:
            self._fingerprint, self._digest = found, weights_sha256(self._models)
        return self._digest
