"""A second opinion beside another predictor."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from seg_uncertainty.core.classes import VOID
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.normalization import Normalization
from seg_uncertainty.core.prediction import Block, Prediction, map_tensors, mark_void
from seg_uncertainty.core.windows import Window, crop, whole, widened
from seg_uncertainty.inference.predictor import Description, Images, Predictor, Wrapper
from seg_uncertainty.second_opinion.judging import Judgement, SelfTaughtModel
from seg_uncertainty.second_opinion.opinion import OpinionModel, ReadWindow


class WithSecondOpinion(Wrapper):
    """Gives each block the probe's probabilities and the `novelty` map, from the input's picture."""

    def __init__(self, inner: Predictor, model: OpinionModel) -> None:
        super().__init__(inner)
        self._model = model

    def describe(self, example: Images) -> Description:
        return self.inner.describe(example).with_maps("novelty")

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


class WithDisagreement(Wrapper):
    """Gives each block the `disagreement` map and the suggested labels of a self-taught second opinion.

    One that answers have taught gives `error_probability` too.
    """

    def __init__(self, inner: Predictor, model: SelfTaughtModel) -> None:
        super().__init__(inner)
        self._model = model

    def describe(self, example: Images) -> Description:
        return self.inner.describe(example).with_maps(*self._model.maps)

    def stream(self, images: Images, context: int = 0) -> Iterator[Block]:
        picture = images.picture
        shape = images.shape
        reach = self._model.reach(images.shape)
        assert picture is not None
        read = self._model.reader(shape, picture)

        def judged(block: Block) -> Block:
            covered, wanted = (widened(block.window, context + more, shape) for more in (reach, 0))
            found, void = block.prediction, block.prediction.labels == VOID
            judgement = Judgement(found.probs, found.labels, found.probs if self._model.answered else None)
            if not void.all():
                # ONNX Runtime may predict on the CPU while the encoder has a GPU.
                probs, seen = found.probs.to(self._model.device), picture(covered).to(self._model.device)
                judgement = self._model.judge(probs, read(covered), seen, shape).to(found.probs.device)
            found = mark_void(_with_judgement(found, judgement), void if void.any() else None)
            if covered != wanted:
                found = map_tensors(found, lambda field: crop(field, covered, wanted).contiguous())
            return Block(block.window, found, block.target)

        return map(judged, self.inner.stream(images, context + reach))


def _with_judgement(found: Prediction, judgement: Judgement) -> Prediction:
    def doubt(probs: Tensor) -> Tensor:
        return 1 - probs.gather(1, found.labels.clamp_min(0)[:, None])[:, 0]

    maps = {**(found.extra_maps or {}), "disagreement": doubt(judgement.probs)}
    found = replace(found, extra_maps=maps, suggested_labels=judgement.suggested)
    # A calibration's estimates must rest only on what it was fitted with.
    if found.error_probability is not None:
        return found
    if (chances := judgement.calibrated_probs) is None:
        return replace(found, opinion_probs=judgement.probs)
    return replace(found, opinion_probs=chances, calibrated_probs=chances, error_probability=doubt(chances))
