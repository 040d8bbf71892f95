"""The second opinion on its own, as a source of predictions."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from seg_uncertainty.core.prediction import Block, derive_prediction, mark_void
from seg_uncertainty.core.windows import grid, widened
from seg_uncertainty.inference.predictor import Images, Predictor
from seg_uncertainty.second_opinion.opinion import Adviser

# The most pixels times classes in a block.
_BLOCK_VALUES = 2**23
# Where the images are near copies of each other, the usual novelty is about 0.
_LEAST_NOVELTY = 0.05


class OpinionPredictor(Predictor):
    """Gives the probe's probabilities for a file's picture, the less sure the more novel a place is.

    Attributes:
        adviser: Whose turn it is.
        usual_novelty: The logits are divided by the ratio to this, where that is above 1.
    """

    adviser: Adviser
    usual_novelty: float

    def stream(self, images: Images, context: int = 0) -> Iterator[Block]:
        assert images.picture is not None
        read, classes = self.adviser.about(images.shape, images.picture), self.adviser.opinion.probe.classes
        for window in grid(images.shape, [math.isqrt(_BLOCK_VALUES // classes)] * 2):
            void = images.read(covered := widened(window, context, images.shape)).isnan().any(dim=1)
            if void.all():
                fields = torch.zeros(
                    len(void), classes + 1, *void.shape[1:], device=self.adviser.encoder.device
                )
            else:
                fields = read(covered)
            logits = fields[:, :-1] / (fields[:, -1:] / max(self.usual_novelty, _LEAST_NOVELTY)).clamp_min(1)
            yield Block(
                window, mark_void(derive_prediction(logits.softmax(dim=1)), void if void.any() else None)
            )

    def record(self) -> dict[str, Any]:
        return {"source": "second opinion"}
