"""Fitting a calibration in one pass over labelled images."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from numbers import Real
from operator import itemgetter
from typing import TypeVar

import torch
from torch import Tensor

from seg_uncertainty.calibration.calibration import Calibration
from seg_uncertainty.calibration.error_model import pixel_features
from seg_uncertainty.calibration.estimates import LEAST_ERRORS, LEAST_RIGHT
from seg_uncertainty.calibration.expected import true_counts
from seg_uncertainty.calibration.familiarity import fit_familiarity
from seg_uncertainty.calibration.held_out import CrossFit
from seg_uncertainty.calibration.near_copies import Sketch, group_near_copies
from seg_uncertainty.calibration.probabilities import (
    apply_temperature,
    fit_temperature,
    fit_threshold,
    images_needed,
)
from seg_uncertainty.calibration.samples import ImageSamples, PixelSample, pool
from seg_uncertainty.core.binding import Binding
from seg_uncertainty.core.classes import VOID
from seg_uncertainty.core.errors import InputError, warn
from seg_uncertainty.core.prediction import Block, BlockConsumer, Prediction, map_tensors
from seg_uncertainty.core.windows import Window, part_of, whole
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

T = TypeVar("T")


def check_risk(risk: float | None, images: int | None = None, copies: int = 0) -> None:
    """Refuse a risk that is no probability, or that this many labelled images cannot support."""
    if risk is None:
        return
    if not (isinstance(risk, Real) and 1e-9 < float(risk) < 1):
        raise InputError(f"the risk must lie between 0 and 1, such as 0.05 for 5%; got {risk!r}")
    needed = images_needed(risk)
    if images is not None and images <= needed:
        besides = f", not counting {copies} near copies" if copies else ""
        raise InputError(
            f"a risk of {risk:g} needs at least {needed + 1} images with masks ({needed} for the label sets "
            f"alone, and one to fit the rest), and there are {images}{besides}; add images or raise the risk"
        )


class CalibrationFitter:
    """Fits a `Calibration` on a random sample of each image's pixels, which shrinks as more arrive.

    Attributes:
        distinct: After `finish`, the number of labelled images, with near copies counted once.
        copies: After `finish`, the number of the other labelled images.
        comparison: After `finish` with a second opinion, the held-out AP without it and with it.
    """

    def __init__(self, risk: float | None = None, seed: int = 0) -> None:
        check_risk(risk)
        self._risk = None if risk is None else float(risk)
        self._generator = torch.Generator().manual_seed(int(seed) % 2**64)
        self._num_classes = 0
        self._room = 1  # the number of images that the samples are sized for
        self.images: list[ImageSamples] = []
        self.distinct = 0
        self.copies = 0
        self.comparison: tuple[float | None, float | None] = (None, None)

    def add(self, prediction: Prediction, target: Tensor, pixels: Tensor | None = None) -> None:
        """Add a batch of whole images: their true channels, and the pixels that they were predicted from."""
        shape = tuple(prediction.labels.shape[1:])
        with self.adding(shape, None if pixels is None else partial(part_of, pixels)) as take:
            take(Block(whole(shape), prediction, target))

    @contextmanager
    def adding(
        self, shape: tuple[int, ...], read: Callable[[Window], Tensor] | None
    ) -> Iterator[BlockConsumer]:
        """Takes the blocks of one input, whose pixels `read` gives. If that fails, nothing of it is kept."""
        first = len(self.images)

        def take(block: Block) -> None:
            window, prediction, target = block
            assert target is not None
            target = checked_target(prediction, target)
            self._num_classes = prediction.probs.shape[1]
            while len(self.images) < first + len(target):
                self._start_image(Sketch(shape, self._num_classes) if read else None)
            pixels = read(window) if read else None
            for index, image in enumerate(self.images[first:]):
                one = slice(index, index + 1)
                own = map_tensors(prediction, itemgetter(one))
                image.summary.update(own, None if pixels is None else pixels[one])
                if image.sketch and pixels is not None:
                    image.sketch.update(window, pixels[index], target[index])
                self._add_block(image, own, target[index].flatten())

        try:
            yield take
        except BaseException:
            del self.images[first:]
            raise

    def finish(
        self,
        binding: Binding,
        opinion: SecondOpinion | None = None,
        novelties: Sequence[float] = (),
        *,
        keep: bool = False,
    ) -> Calibration:
        """The `opinion` is kept if it helps, or with `keep`. For `novelties`, see `fit_familiarity`."""
        images = [image for image in self.images if image.labelled.seen]
        if not images:
            raise InputError(
                "the masks are all void, so there is nothing to calibrate on; check the masks and --ignore"
            )
        with torch.device("cpu"), torch.autocast("cpu", enabled=False):
            numbers = group_near_copies([image.sketch for image in images])
            groups = [[images[number] for number in group] for group in numbers]
            self.distinct = len(groups)
            self.copies = len(images) - len(groups)
            check_risk(self._risk, self.distinct, self.copies)
            for_models, for_sets = split_images(groups, self._risk, self._generator)
            fitting = [image for group in for_models for image in group]
            temperature = fit_temperature(*pool([image.labelled for image in fitting]))
            _warn_if_one_sided(torch.cat([image.features.fields[2] for image in fitting]))
            fit = CrossFit(groups, fitting, self._generator, opinion=False)
            if opinion:
                fit_with_opinion = CrossFit(groups, fitting, self._generator, opinion=True)
                alone, together = fit.average_precision(), fit_with_opinion.average_precision()
                self.comparison = alone, together
                if keep or alone is None or together is None or together >= alone + _LEAST_GAIN:
                    fit = fit_with_opinion
                    usual = statistics.median(image.summary.most_novel for image in images)
                    opinion = replace(opinion, unknown_above=max(opinion.unknown_above, usual))
                else:
                    opinion = None
            threshold = None
            if self._risk is not None:
                threshold = threshold_of([group[0] for group in for_sets], temperature, self._risk)
            # The label sets do not depend on the image score, so their images may serve it too.
            familiarity = fit_familiarity([image.summary for image in images], novelties if opinion else None)
            held_out = fit.held_out()
        return Calibration(
            temperature, self._risk, threshold, binding, fit.model, familiarity, held_out, opinion
        )

    def _sizes(self) -> tuple[int, int]:
        """How many pixels an image may keep the features of, and the probabilities of."""
        wide = min(_PIXELS, _PROBABILITIES // self._num_classes)
        return max(_PIXELS // self._room, 1), max(wide // self._room, 1)

    def _start_image(self, sketch: Sketch | None) -> None:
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
        doubtful = None if len(self.images) % self._stride() else PixelSample()
        self.images.append(ImageSamples(doubtful=doubtful, sketch=sketch))

    def _stride(self) -> int:
        return max(1, self._room // _HELD_OUT)

    def _add_block(self, image: ImageSamples, prediction: Prediction, truth: Tensor) -> None:
        labels = prediction.labels.flatten()
        known, labelled = labels != VOID, truth != VOID
        if not known.any():
            return
        narrow, wide = self._sizes()
        image.counts = image.counts + true_counts(labels, truth, self._num_classes).cpu()
        axes = max(1, sum(size > 1 for size in prediction.labels.shape[1:]))
        image.side = max(image.side, int(known.sum()) ** (1 / axes))
        features = pixel_features(prediction, slice(1))
        # The network's probabilities, and any second opinion's, with a row for each pixel.
        opinions = [
            each[0].flatten(1).T for each in (prediction.probs, prediction.opinion_probs) if each is not None
        ]
        probs = opinions[0]
        if image.doubtful:
            own = labels.clamp_min(0)[:, None]
            doubt = torch.cat([1 - each.gather(1, own) for each in opinions], dim=1).sum(dim=1)
            image.doubtful.offer(
                known,
                lambda at: (*features.rows(at), *(each[at] for each in opinions)),
                wide * self._stride(),
                self._generator,
                weights=doubt + _LEAST_DOUBT,
            )
        if not labelled.any():
            return
        wrong = labelled & (truth != labels)
        image.features.offer(labelled, lambda at: (*features.rows(at), wrong[at]), narrow, self._generator)
        image.labelled.offer(labelled, lambda at: (probs[at], truth[at]), wide, self._generator)
        if self._risk is not None:
            image.wrong.offer(wrong, lambda at: (probs[at], truth[at]), wide, self._generator)


def _warn_if_one_sided(wrong: Tensor) -> None:
    """A fit needs pixels of both outcomes."""
    errors, count = int(wrong.sum()), len(wrong)
    if errors < LEAST_ERRORS:
        warn(
            f"the network is wrong on only {errors} of the {count:,} pixels that the calibration sees, so "
            "it cannot learn what the errors look like; calibrate on more and harder images, which the "
            "network was not trained on"
        )
    elif count - errors < max(LEAST_ERRORS, LEAST_RIGHT * count):
        warn(
            f"the network is wrong on {errors / count:.1%} of the pixels that the calibration sees, so "
            "it cannot be trusted; check the masks' class ids and the normalisation"
        )


def split_images(
    images: Sequence[T], risk: float | None, generator: torch.Generator
) -> tuple[list[T], list[T]]:
    """The images that fit the models, and those kept for the label sets: a random half, or all they need."""
    if risk is None:
        return list(images), []
    shuffled = [images[index] for index in torch.randperm(len(images), generator=generator)]
    kept = max(images_needed(risk), len(images) // 2)
    return shuffled[kept:], shuffled[:kept]


def threshold_of(images: Sequence[ImageSamples], temperature: float, risk: float) -> float:
    scores = [
        apply_temperature(probs, temperature).gather(1, truth[:, None])[:, 0]
        for probs, truth in (image.wrong.fields for image in images)
    ]
    return fit_threshold(scores, [image.wrong.seen / image.labelled.seen for image in images], risk)
