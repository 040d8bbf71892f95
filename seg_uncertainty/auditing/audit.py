"""`audit`: labelled images in, and a result folder out that puts the masks most likely to be wrong first."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

import torch

from seg_uncertainty.core.console import counted, waiting
from seg_uncertainty.core.errors import InputError, warn
from seg_uncertainty.core.maps import LABEL_DOUBT
from seg_uncertainty.core.options.run import EvaluateOptions
from seg_uncertainty.core.prediction import Block
from seg_uncertainty.data.inputs import OpenItem
from seg_uncertainty.data.items import Item
from seg_uncertainty.data.listing import some
from seg_uncertainty.data.masks import MaskDecoder, decide_masks
from seg_uncertainty.data.pairing import find_items
from seg_uncertainty.inference.predictor import Description, Predictor
from seg_uncertainty.inference.second_opinion import OpinionPredictor
from seg_uncertainty.inference.slices import Slices
from seg_uncertainty.pipeline.pipeline import Pipeline
from seg_uncertainty.pipeline.predict import predict_folder
from seg_uncertainty.pipeline.progress import Progress
from seg_uncertainty.pipeline.second_opinion import gather_references, load_encoder
from seg_uncertainty.pipeline.sources.source import Settings
from seg_uncertainty.results.disputes import with_label_doubt
from seg_uncertainty.results.reader import Results
from seg_uncertainty.second_opinion.opinion import OpinionModel
from seg_uncertainty.second_opinion.references import FOLDS, References, fold_of

Consumer = Callable[[OpenItem, Iterator[Block]], None]


def audit_masks(run: EvaluateOptions) -> Results:
    """Judge the masks that the folder lacks."""
    if not (run.classes or run.probabilities):
        run = run.replace(classes=decide_masks(find_items(run), run, None, run.ignore).classes)
    return predict_folder(run, kind=_Audit if run.probabilities else _CrossFitted)


class _Audit(Pipeline):
    """Holds each prediction against its mask."""

    def __init__(self, settings: Settings, device: torch.device, given: Predictor | None, _: object) -> None:
        super().__init__(settings, device, given)
        self.identity |= {"audit": True, "second_opinion": None}  # that key makes suggestions/ ours

    def try_out(self, items: Sequence[Item]) -> Description:
        super().try_out(items)
        return Description(len(self.source.classes), (LABEL_DOUBT,))

    def run(
        self,
        items: Sequence[Item],
        decoder: MaskDecoder | None,
        consume: Consumer,
        progress: Progress,
        **_: bool,
    ) -> None:
        super().run(
            items, decoder, lambda image, blocks: consume(image, map(with_label_doubt, blocks)), progress
        )


class _CrossFitted(_Audit):
    """Predicts each fold of the images by a second opinion that learnt from the other folds."""

    def __init__(self, settings: Settings, device: torch.device, *_: object) -> None:
        self._predictor = OpinionPredictor()
        # It looks at the pictures, so the pixels' own range does not matter.
        super().__init__(settings.replace(normalization="none"), device, self._predictor, None)

    def try_out(self, items: Sequence[Item]) -> Description:
        if len(items) < FOLDS:
            raise InputError(
                f"audit judges each mask by what the others teach, which takes {FOLDS} images or more, and "
                f"{self._settings.images} has {len(items)}; add some, or give a model's --probabilities"
            )
        self._items, self._encoder = items, load_encoder(self._settings, self.device)
        self.identity |= {"second_opinion": self._encoder.id.sha256, "seed": self._settings.seed}
        return Description(len(self.source.classes), (LABEL_DOUBT,))

    def run(
        self,
        items: Sequence[Item],
        decoder: MaskDecoder | None,
        consume: Consumer,
        progress: Progress,
        **_: bool,
    ) -> None:
        if not (items and decoder):
            return
        references, _plain = gather_references(self._items, decoder, self._encoder, self._settings, self)
        _check_folds(references, decoder.classes.names)
        self._predictor.usual_novelty = statistics.median(references.own_novelty()[0] or [1])
        folds = {item.name: fold_of(index, len(self._items)) for index, item in enumerate(self._items)}
        for fold, part in groupby(items, lambda item: folds[item.name]):
            with waiting("fitting the second opinion"):
                opinion = references.fit(self._settings.bands, fold, wary=True)
            self._predictor.model = OpinionModel(opinion, self._encoder, references.features)
            super().run(list(part), decoder, consume, progress)

    def _wrapped(self, source: Predictor, *, calibrated: bool = True) -> Predictor:
        return Slices(source)  # it cuts a large picture into pieces itself


def _check_folds(references: References, names: Sequence[str]) -> None:
    folds = references.folds_of_classes()
    if len(set().union(*folds)) < 2:
        raise InputError(
            f"only {counted(references.images, 'image')}, all neighbours, could be read and had labels, so "
            "no others can judge them; add some, or give a model's --probabilities"
        )
    if rare := [name for name, own in zip(names, folds, strict=True) if len(own) == 1]:
        warn(
            f"only one of the {FOLDS} folds, in the order of the images' names, teaches {some(rare)}; the "
            "others cannot vouch for that, so right labels of it will be listed as errors"
        )
