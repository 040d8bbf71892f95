"""A second opinion as a predictor: beside another one, or on its own."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from seg_uncertainty.core.classes import VOID
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.normalization import Normalization
from seg_uncertainty.core.prediction import Block, derive_prediction, mark_void
from seg_uncertainty.core.windows import Window, grid, whole, widened
from seg_uncertainty.inference.predictor import Description, Images, Predictor, Wrapper
from seg_uncertainty.second_opinion.opinion import OpinionModel, ReadWindow

# The most pixels times classes in a block.
_BLOCK_VALUES = 2**23
# Where the images are near copies of each other, the usual novelty is about 0.
_LEAST_NOVELTY = 0.05


class WithSecondOpinion(Wrapper):
    """Gives each block the probe's probabilities and the `novelty` map, from the input's picture."""

    def __init__(self, inner: Predictor, model: OpinionModel) -> None:
        super().__init__(inner)
        self._model = model

    def describe(self, example: Images) -> Description:
        classes, maps = self.inner.describe(example)
        return Description(classes, (*maps, "novelty"))

    def stream(self, images: Images, context: int = 0) -> Iterator[Block]:
        read = self._model.reader(images.shape, images.picture or self._recovered(images))

        def with_opinion(block: Block) -> Block:
            found = block.prediction
            if block.window != whole(images.shape) and (found.labels == VOID).all():
                fields = torch.cat([found.probs, found.probs[:, :1]], dim=1)  # all NaN, with no encoder
            else:
                fields = read(widened(block.window, context, images.shape)).to(found.probs.device)
            maps = {**(found.extra_maps or {}), "novelty": fields[:, -1].contiguous()}
            opinion = fields[:, :-1].softmax(dim=1)
            return Block(block.window, replace(found, opinion_probs=opinion, extra_maps=maps), block.target)

        return map(with_opinion, self.inner.stream(images, context))

    def _recovered(self, images: Images) -> ReadWindow:
        """For tensors that came from no file: the picture that they were normalised from."""
        if (stored := self._model.opinion.normalization) is None:
            raise InputError(
                "this calibration's second opinion looks at the image files, whose pixels cannot be "
                "recovered from normalised tensors; give the files to `predict` or `evaluate`"
            )
        scaling = Normalization.of(stored)

        def picture(window: Window) -> Tensor:
            values = images.read(window).float().movedim(1, -1)
            values = values * values.new_tensor(scaling.std) + values.new_tensor(scaling.mean)
            values = (values.flip(-1) if scaling.bgr else values) * ((scaling.max_value or 255) / 255)
            return torch.nan_to_num(values, 0.5).expand(*values.shape[:-1], 3).movedim(-1, 1)

        return picture


class OpinionPredictor(Predictor):
    """Gives the probe's probabilities for a file's picture, the less sure the more novel a place is.

    Attributes:
        model: The second opinion that predicts. It may be changed between inputs.
        usual_novelty: The logits are divided by the ratio to this, where that is above 1.
    """

    model: OpinionModel
    usual_novelty: float

    def stream(self, images: Images, context: int = 0) -> Iterator[Block]:
        assert images.picture is not None
        read = self.model.reader(images.shape, images.picture)
        classes = self.model.opinion.probe.classes
        for window in grid(images.shape, [math.isqrt(_BLOCK_VALUES // classes)] * 2):
            covered = widened(window, context, images.shape)
            void = images.read(covered).isnan().any(dim=1)
            if void.all():
                fields = torch.zeros(len(void), classes + 1, *void.shape[1:], device=self.model.device)
            else:
                fields = read(covered)
            logits = fields[:, :-1] / (fields[:, -1:] / max(self.usual_novelty, _LEAST_NOVELTY)).clamp_min(1)
            yield Block(
                window, mark_void(derive_prediction(logits.softmax(dim=1)), void if void.any() else None)
            )

    def record(self) -> dict[str, Any]:
        return {"source": "second opinion"}
