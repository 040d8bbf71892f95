"""Fitting a calibration in one pass over labelled images."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from numbers import Real
from operator import itemgetter

import torch
from torch import Tensor

from seg_uncertainty.calibration.calibration import Calibration
from seg_uncertainty.calibration.conformal import fit_threshold, images_needed
from seg_uncertainty.calibration.estimates import LEAST_ERRORS, LEAST_RIGHT
from seg_uncertainty.calibration.expected import true_counts
from seg_uncertainty.calibration.familiarity import fit_familiarity
from seg_uncertainty.calibration.features import pixel_features
from seg_uncertainty.calibration.held_out import CrossFit
from seg_uncertainty.calibration.kept import KeptPixels
from seg_uncertainty.calibration.pixel_sample import PixelSample, pool
from seg_uncertainty.calibration.temperature import apply_temperature, fit_temperature
from seg_uncertainty.core.binding import Binding
from seg_uncertainty.core.classes import VOID
from seg_uncertainty.core.errors import InputError, warn
from seg_uncertainty.core.prediction import Block, Prediction, Take, map_tensors
from seg_uncertainty.core.windows import Window
from seg_uncertainty.metrics.metric import checked_target
from seg_uncertainty.second_opinion.opinion import SecondOpinion

# Each kind of sample holds at most this many pixels over all images, and this many probabilities.
_PIXELS = 2**19
_PROBABILITIES = 2**23
# The estimates are tried on at most this many of the images, evenly spaced.
_HELD_OUT = 256
# A sure pixel is sampled for them as if it had this much doubt.
_LEAST_DOUBT = 0.02
# A second opinion is kept if it raises the held-out AP by this much.
_LEAST_GAIN = 0.01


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
        # With a second opinion, the held-out AP without it and with it.
        self.comparison: tuple[float | None, float | None] = (None, None)
        self._room = 1  # the number of images that the samples are sized for
        self.images: list[KeptPixels] = []

    def add(
        self, prediction: Prediction, target: Tensor, seen: Tensor | None = None, *, same_image: bool = False
    ) -> None:
        """Add a batch, its true channels and its pixels; with `same_image`, a further block of the last."""
        target = checked_target(prediction, target)
        self._num_classes = prediction.probs.shape[1]
        if not (same_image and self.images):
            for _ in target:
                self._start_image()
        for index, kept in enumerate(self.images[-len(target) :]):
            image = map_tensors(prediction, itemgetter(slice(index, index + 1)))
            kept.summary.update(image, None if seen is None else seen[index : index + 1])
            self._add_block(kept, image, target[index].flatten())

    @contextmanager
    def adding(self, read: Callable[[Window], Tensor] | None = None) -> Iterator[Take]:
        """Takes the blocks of one input. If that fails part-way, nothing of it is kept."""
        kept = len(self.images)

        def take(block: Block) -> None:
            window, prediction, target = block
            assert target is not None
            self.add(prediction, target, read and read(window), same_image=len(self.images) > kept)

        try:
            yield take
        except BaseException:
            del self.images[kept:]
            raise

    def finish(
        self, binding: Binding, opinion: SecondOpinion | None = None, novelties: Sequence[float] = ()
    ) -> Calibration:
        """The second `opinion` that the predictions had is kept if it helps. See `fit_familiarity`."""
        images = [image for image in self.images if image.labelled.seen]
        if not images:
            raise InputError("there is no labelled pixel to calibrate on; check the masks and the void label")
        with torch.device("cpu"), torch.autocast("cpu", enabled=False):
            fitting, conformal = split_images(images, self._risk, self._generator)
            temperature = fit_temperature(*pool([image.labelled for image in fitting]))
            _warn_if_one_sided(torch.cat([image.features.fields[2] for image in fitting]))
            tried = CrossFit(images, fitting, self._generator, opinion=False)
            if opinion:
                advised = CrossFit(images, fitting, self._generator, opinion=True)
                alone, together = self.comparison = tried.average_precision(), advised.average_precision()
                if alone is None or together is None or together >= alone + _LEAST_GAIN:
                    usual = statistics.median(image.summary.most_novel for image in images)
                    tried, opinion = (
                        advised,
                        replace(opinion, unknown_above=max(opinion.unknown_above, usual)),
                    )
                else:
                    opinion = None
            threshold = None if self._risk is None else threshold_of(conformal, temperature, self._risk)
            # The label sets do not depend on the image score, so their images may serve it too.
            familiarity = fit_familiarity([image.summary for image in images], novelties if opinion else None)
            held_out = tried.held_out()
        return Calibration(
            temperature, self._risk, threshold, binding, tried.model, familiarity, held_out, opinion
        )

    def _sizes(self) -> tuple[int, int]:
        """How many pixels an image may keep the features of, and the probabilities of."""
        wide = min(_PIXELS, _PROBABILITIES // self._num_classes)
        return max(_PIXELS // self._room, 1), max(wide // self._room, 1)

    def _start_image(self) -> None:
        if len(self.images) == self._room:
            self._room *= 2
            narrow, wide = self._sizes()
            for index, image in enumerate(self.images):
                image.features.shrink(narrow)
                image.labelled.shrink(wide)
                image.wrong.shrink(wide)
                if index % self._stride():
                    image.doubtful = None
                elif image.doubtful:
                    image.doubtful.shrink(wide * self._stride())
        self.images.append(KeptPixels(doubtful=None if len(self.images) % self._stride() else PixelSample()))

    def _stride(self) -> int:
        return max(1, self._room // _HELD_OUT)

    def _add_block(self, image: KeptPixels, prediction: Prediction, truth: Tensor) -> None:
        (narrow, wide), labels, labelled = self._sizes(), prediction.labels.flatten(), truth != VOID
        if not (known := labels != VOID).any():
            return
        image.counts = image.counts + true_counts(labels, truth, self._num_classes).cpu()
        axes = max(1, sum(size > 1 for size in prediction.labels.shape[1:]))
        image.side = max(image.side, int(known.sum()) ** (1 / axes))
        features = pixel_features(prediction, slice(1))
        probs, *opinion = (
            each[0].flatten(1).T for each in (prediction.probs, prediction._opinion) if each is not None
        )
        if image.doubtful:
            opinions, own = (probs, *opinion), labels.clamp_min(0)[:, None]
            weights = (
                torch.cat([1 - each.gather(1, own) for each in opinions], dim=1).sum(dim=1) + _LEAST_DOUBT
            )
            image.doubtful.offer(
                known,
                lambda at: (*features.rows(at), *(each[at] for each in opinions)),
                wide * self._stride(),
                self._generator,
                weights,
            )
        if not labelled.any():
            return
        wrong = labelled & (truth != labels)
        image.features.offer(labelled, lambda at: (*features.rows(at), wrong[at]), narrow, self._generator)
        image.labelled.offer(labelled, lambda at: (probs[at], truth[at]), wide, self._generator)
        if self._risk is not None:
            image.wrong.offer(wrong, lambda at: (probs[at], truth[at]), wide, self._generator)


def _warn_if_one_sided(wrong: Tensor) -> None:
    """A fit needs pixels of both outcomes. Without, it learns to be sure of everything, or of nothing."""
    errors, count = int(wrong.sum()), len(wrong)
    if errors < LEAST_ERRORS:
        warn(
            f"the network is wrong on only {errors} of the {count:,} pixels that the calibration sees, so "
            "error_probability will be near 0 whatever the image, and cannot be trusted; calibrate on more "
            "and harder images, which the network was not trained on"
        )
    elif count - errors < max(LEAST_ERRORS, LEAST_RIGHT * count):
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
