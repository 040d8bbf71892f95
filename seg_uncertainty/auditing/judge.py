"""The judge of an audit that is given no probabilities: second opinions that learn from the other masks."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any

import torch

from seg_uncertainty.core.console import counted, waiting
from seg_uncertainty.core.errors import InputError, warn
from seg_uncertainty.core.options.data import MaskOptions
from seg_uncertainty.core.options.run import RunOptions
from seg_uncertainty.core.prediction import Block, derive_prediction, mark_void
from seg_uncertainty.core.windows import grid, widened
from seg_uncertainty.data.inputs import OpenItem
from seg_uncertainty.data.items import Item
from seg_uncertainty.data.listing import some
from seg_uncertainty.data.masks import MaskDecoder
from seg_uncertainty.inference.predictor import Description, Images, Predictor
from seg_uncertainty.inference.stack import stack
from seg_uncertainty.pipeline.pipeline import Pipeline
from seg_uncertainty.pipeline.progress import Progress
from seg_uncertainty.pipeline.second_opinion import gather_references, load_encoder
from seg_uncertainty.second_opinion.opinion import OpinionModel, opinion_models
from seg_uncertainty.second_opinion.references import FOLDS, References, fold_of

# The most pixels times classes in a block.
_BLOCK_VALUES = 2**23
# Where the images are near copies of each other, the usual novelty is about 0.
_LEAST_NOVELTY = 0.05


class JudgeOptions(RunOptions, MaskOptions):
    """The images, their masks, and any saved outputs that judge them."""


class OpinionPredictor(Predictor):
    """Gives the probe's probabilities for a file's picture, the less sure the more novel a place is.

    Attributes:
        models: The second opinions that predict, one for each problem. They may be changed between inputs.
        usual_novelty: The logits are divided by the ratio to this, where that is above 1.
    """

    models: Sequence[OpinionModel]
    usual_novelty: float

    def stream(self, images: Images, context: int = 0) -> Iterator[Block]:
        assert images.picture is not None
        readers = [model.reader(images.shape, images.picture) for model in self.models]
        classes, device = self.models[0].opinion.probe.classes, self.models[0].device
        for window in grid(images.shape, [math.isqrt(_BLOCK_VALUES // classes // len(readers))] * 2):
            covered = widened(window, context, images.shape)
            void = images.read(covered).isnan().any(dim=1)
            if void.all():
                fields = torch.zeros(len(void) * len(readers), classes + 1, *void.shape[1:], device=device)
            else:
                fields = torch.stack([read(covered) for read in readers], dim=1).flatten(0, 1)
            logits = fields[:, :-1] / (fields[:, -1:] / max(self.usual_novelty, _LEAST_NOVELTY)).clamp_min(1)
            yield Block(
                window, mark_void(derive_prediction(logits.softmax(dim=1)), void if void.any() else None)
            )

    def record(self) -> dict[str, Any]:
        return {"source": "second opinion"}


class CrossFitted(Pipeline):
    """Predicts each fold of the images by a second opinion that learnt from the other folds."""

    def __init__(self, options: JudgeOptions, device: torch.device) -> None:
        self._predictor = OpinionPredictor()
        # It looks at the pictures, so the pixels' own range does not matter.
        super().__init__(options.replace(normalization="none"), device, self._predictor, None)

    def try_out(self, items: Sequence[Item]) -> Description:
        if len(items) < FOLDS:
            raise InputError(
                "audit checks each mask with a second opinion that learns from the others, which takes "
                f"{FOLDS} images or more, and {self._options.images} has {len(items)}; add some, or give a "
                "network's --probabilities"
            )
        self._items, self._encoder = items, load_encoder(self._options, self.device)
        self.identity |= {"second_opinion": self._encoder.id.sha256, "seed": self._options.seed}
        return Description(len(self.problems[0].classes), ("entropy", "confidence"), len(self.problems))

    def run(
        self,
        items: Sequence[Item],
        decoder: MaskDecoder | None,
        consume: Callable[[OpenItem, Iterator[Block]], None],
        progress: Progress,
        **_: bool,
    ) -> None:
        if not (items and decoder):
            return
        references, _plain = gather_references(self._items, decoder, self._encoder, self._options, self)
        for index, problem in enumerate(self.problems):
            _check_folds(references, index, problem.classes.names)
        self._predictor.usual_novelty = statistics.median(references.own_novelty()[0] or [1])
        folds = {item.name: fold_of(index, len(self._items)) for index, item in enumerate(self._items)}
        for fold, part in groupby(items, lambda item: folds[item.name]):
            with waiting("fitting the second opinion"):
                opinions = references.fit(self._options.bands, fold, wary=True)
            self._predictor.models = opinion_models(opinions, self._encoder, references.features)
            super().run(list(part), decoder, consume, progress)

    def _wrapped(self, source: Predictor, *, calibrated: bool = True) -> Predictor:
        return stack(source, None, by_slice=True)  # it cuts a large picture into pieces itself


def _check_folds(references: References, problem: int, names: Sequence[str]) -> None:
    folds = references.folds_of_classes(problem)
    if len(set().union(*folds)) < 2:
        raise InputError(
            f"only {counted(references.images, 'image')}, all neighbours, could be read and had masks that "
            "are not all void, so there are no others to learn from; add some, or give a network's "
            "--probabilities"
        )
    if rare := [name for name, own in zip(names, folds, strict=True) if len(own) == 1]:
        warn(
            f"only one of the {FOLDS} folds, in the order of the images' names, teaches {some(rare)}; the "
            "others cannot vouch for that, so right masks of it will be listed as errors"
        )
