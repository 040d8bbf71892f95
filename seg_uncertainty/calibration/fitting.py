"""Fitting a calibration in one pass over labelled images."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from numbers import Real
from operator import itemgetter

import torch
from torch import Tensor

from seg_uncertainty.calibration.calibration import Calibration
from seg_uncertainty.calibration.conformal import fit_threshold, images_needed
from seg_uncertainty.calibration.error_model import fit_error_model
from seg_uncertainty.calibration.familiarity import ImageSummary, fit_familiarity
from seg_uncertainty.calibration.features import pixel_features
from seg_uncertainty.calibration.pixel_sample import PixelSample, pool
from seg_uncertainty.calibration.temperature import apply_temperature, fit_temperature
from seg_uncertainty.core.binding import Binding
from seg_uncertainty.core.classes import VOID
from seg_uncertainty.core.errors import InputError, warn
from seg_uncertainty.core.prediction import Block, Prediction, map_tensors
from seg_uncertainty.metrics.metric import checked_target

# Each kind of sample holds at most this many pixels over all images, and this many probabilities.
_PIXELS = 2**19
_PROBABILITIES = 2**23
_LEAST_ERRORS, _LEAST_RIGHT = 30, 0.05


@dataclass
class KeptPixels:
    """What is kept of one image. Which part is used is decided once the images have been counted."""

    summary: ImageSummary = field(default_factory=ImageSummary)
    features: PixelSample = field(default_factory=PixelSample)  # rows, classes, wrong
    labelled: PixelSample = field(default_factory=PixelSample)  # probabilities, truth
    wrong: PixelSample = field(default_factory=PixelSample)  # probabilities, truth


def check_risk(risk: float | None, images: int | None = None) -> None:
    """Refuse a risk that is no probability, or that this many labelled images cannot support."""
    if risk is None:
        return
    if not (isinstance(risk, Real) and 1e-9 < float(risk) < 1):
        raise InputError(f"the risk must lie between 0 and 1, such as 0.05 for 5%; got {risk!r}")
    needed = images_needed(risk)
    if images is not None and images <= needed:
        raise InputError(
            f"a risk of {risk:g} needs at least {needed + 1} labelled images ({needed} for the label sets "
            f"alone, and one to fit the rest), and there are {images}; add images or raise the risk"
        )


class CalibrationFitter:
    """Fits a `Calibration` on a random sample of each image's pixels, which shrinks as more arrive."""

    def __init__(self, risk: float | None = None, seed: int = 0) -> None:
        check_risk(risk)
        self._risk = None if risk is None else float(risk)
        self._generator = torch.Generator().manual_seed(int(seed) % 2**64)
        self._num_classes = 0
        self._room = 1  # the number of images that the samples are sized for
        self.images: list[KeptPixels] = []

    def add(self, prediction: Prediction, target: Tensor, *, same_image: bool = False) -> None:
        """Add a batch and its true channels or VOID; with `same_image`, a further block of the last batch."""
        target = checked_target(prediction, target)
        self._num_classes = prediction.probs.shape[1]
        if not (same_image and self.images):
            for _ in target:
                self._start_image()
        for index, kept in enumerate(self.images[-len(target) :]):
            image = map_tensors(prediction, itemgetter(slice(index, index + 1)))
            self._add_block(kept, image, target[index].flatten())

    def add_blocks(self, blocks: Iterable[Block]) -> None:
        """Add one input from its blocks. If that fails part-way, nothing of it is kept."""
        kept = len(self.images)
        try:
            for number, (_, prediction, target) in enumerate(blocks):
                assert target is not None
                self.add(prediction, target, same_image=number > 0)
        except BaseException:
            del self.images[kept:]
            raise

    def finish(self, binding: Binding) -> Calibration:
        images = [image for image in self.images if image.labelled.seen]
        if not images:
            raise InputError("there is no labelled pixel to calibrate on; check the masks and the void label")
        with torch.device("cpu"), torch.autocast("cpu", enabled=False):
            fitting, conformal = split_images(images, self._risk, self._generator)
            temperature = fit_temperature(*pool([image.labelled for image in fitting]))
            rows, classes, wrong = pool([image.features for image in fitting])
            _warn_if_one_sided(wrong)
            model = fit_error_model(rows, classes, wrong, self._num_classes, self._generator)
            threshold = None if self._risk is None else threshold_of(conformal, temperature, self._risk)
            # The label sets do not depend on the image score, so their images may serve it too.
            familiarity = fit_familiarity([image.summary for image in images])
        return Calibration(temperature, self._risk, threshold, binding, model, familiarity)

    def _sizes(self) -> tuple[int, int]:
        """How many pixels an image may keep the features of, and the probabilities of."""
        wide = min(_PIXELS, _PROBABILITIES // self._num_classes)
        return max(_PIXELS // self._room, 1), max(wide // self._room, 1)

    def _start_image(self) -> None:
        if len(self.images) == self._room:
            self._room *= 2
            narrow, wide = self._sizes()
            for image in self.images:
                image.features.shrink(narrow)
                image.labelled.shrink(wide)
                image.wrong.shrink(wide)
        self.images.append(KeptPixels())

    def _add_block(self, image: KeptPixels, prediction: Prediction, truth: Tensor) -> None:
        narrow, wide = self._sizes()
        image.summary.update(prediction)
        labelled = truth != VOID
        if not labelled.any():
            return
        wrong = labelled & (truth != prediction.labels.flatten())
        features, probs = pixel_features(prediction, slice(1)), prediction.probs[0].flatten(1).T
        image.features.offer(labelled, lambda at: (*features.rows(at), wrong[at]), narrow, self._generator)
        image.labelled.offer(labelled, lambda at: (probs[at], truth[at]), wide, self._generator)
        if self._risk is not None:
            image.wrong.offer(wrong, lambda at: (probs[at], truth[at]), wide, self._generator)


def _warn_if_one_sided(wrong: Tensor) -> None:
    """A fit needs pixels of both outcomes. Without, it learns to be sure of everything, or of nothing."""
    errors, count = int(wrong.sum()), len(wrong)
    if errors < _LEAST_ERRORS:
        warn(
            f"the network is wrong on only {errors} of the {count:,} pixels that the calibration sees, so "
            "error_probability will be near 0 whatever the image, and cannot be trusted; calibrate on more "
            "and harder images, which the network was not trained on"
        )
    elif count - errors < max(_LEAST_ERRORS, _LEAST_RIGHT * count):
        warn(
            f"the network is wrong on {errors / count:.1%} of the pixels that the calibration sees, so "
            "it cannot be trusted; check the masks' class ids and the normalisation"
        )


def split_images(
    images: Sequence[KeptPixels], risk: float | None, generator: torch.Generator
) -> tuple[list[KeptPixels], list[KeptPixels]]:
    """The images that fit the models, and those kept for the label sets: a random half, or all they need."""
    if risk is None:
        return list(images), []
    check_risk(risk, len(images))
    shuffled = [images[index] for index in torch.randperm(len(images), generator=generator)]
    kept = max(images_needed(risk), len(images) // 2)
    return shuffled[kept:], shuffled[:kept]


def threshold_of(images: Sequence[KeptPixels], temperature: float, risk: float) -> float:
    scores = [
        apply_temperature(probs, temperature).gather(1, truth[:, None])[:, 0]
        for probs, truth in (image.wrong.fields for image in images)
    ]
    return fit_threshold(scores, [image.wrong.seen / image.labelled.seen for image in images], risk)
