"""Trying the error model on calibration images that its fit did not see."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from seg_uncertainty.calibration.error_model import fit_error_models, scaled_doubt
from seg_uncertainty.calibration.estimates import LEAST_ERRORS
from seg_uncertainty.calibration.expected import expected_counts, true_class_chances
from seg_uncertainty.calibration.samples import ImageSamples, pool
from seg_uncertainty.metrics.detection import average_precision
from seg_uncertainty.second_opinion.references import fold_of


@dataclass(frozen=True, eq=False)
class HeldOut:
    """What was expected of each calibration image, and what was true: float64 `(n, 3, K)` counts."""

    expected: Tensor
    true: Tensor


class CrossFit:
    """The error `model` of the `fitting` images, and one for each fold of all images that leaves it out.

    Args:
        groups: All images, in groups of near copies. A group stays in one fold, and is tested on once.
        opinion: Whether the models see the second opinion that the images have.
    """

    def __init__(
        self,
        groups: Sequence[Sequence[ImageSamples]],
        fitting: Sequence[ImageSamples],
        generator: torch.Generator,
        *,
        opinion: bool,
    ) -> None:
        self._groups, self._opinion = groups, opinion
        self._folds = {
            image: fold_of(index, len(groups)) for index, group in enumerate(groups) for image in group
        }
        self._classes = fitting[0].counts.shape[1]
        sizes = torch.tensor([len(image.features.fields[0]) for image in fitting])
        folds = torch.tensor([self._folds[image] for image in fitting]).repeat_interleave(sizes)
        left_out = range(max(self._folds.values()) + 1) if len(folds.unique()) > 1 else ()
        rows, classes, wrong = pool([image.features for image in fitting])
        seen = torch.tensor([-1, *left_out]) != folds[:, None]
        # A box that holds most of an image tells the fit which image it is, which skews the sums of new ones.
        widest = statistics.median(image.side for image in self._folds) / 2
        if wrong.sum() < LEAST_ERRORS and not opinion:
            models = [scaled_doubt(rows[own], wrong[own], self._classes) for own in seen.T]
        else:
            models = fit_error_models(
                rows, classes, wrong, seen, self._classes, generator, opinion=opinion, widest=widest
            )
        self.model, *self._models = models

    def average_precision(self) -> float | None:
        """At finding the wrong pixels. None if there are none, or no folds."""
        if not self._models:
            return None
        scores = torch.cat([self._errors(image, *image.features.fields[:2]) for image in self._folds])
        wrong = torch.cat([image.features.fields[2] for image in self._folds]).numpy()
        order = scores.unique(return_inverse=True)[1].numpy()
        return average_precision(np.bincount(order, ~wrong), np.bincount(order, wrong))

    def held_out(self) -> HeldOut:
        """Of one image from each group. Without folds there is none."""
        sampled = [[image for image in group if image.doubtful] for group in self._groups]
        images = [group[0] for group in sampled if group and self._models]
        expected = torch.empty(len(images), 3, self._classes, dtype=torch.float64)
        true = torch.empty_like(expected)
        for index, image in enumerate(images):
            expected[index] = self._expected(image)
            true[index] = image.counts
        return HeldOut(expected, true)

    def _errors(self, image: ImageSamples, rows: Tensor, classes: Tensor) -> Tensor:
        return self._models[self._folds[image]].logits(rows, classes).sigmoid_()

    def _expected(self, image: ImageSamples) -> Tensor:
        """The sample gives what moves between classes. The sizes of the classes are known exactly."""
        assert image.doubtful is not None
        rows, classes, probs, *opinion = image.doubtful.fields
        labels, errors = classes[:, 0], self._errors(image, rows, classes)
        chances = true_class_chances(probs, labels, errors, opinion[0] if self._opinion else None)
        counted, right, true = expected_counts(chances, labels, image.doubtful.stands_for())
        hits = image.predicted * torch.where(counted > 0, right / counted, 0.5)
        gained = (true - right).clamp_min(0)
        lost = (image.predicted - hits).sum()
        return torch.stack([image.predicted, hits, hits + gained * lost / (gained.sum() + 1e-30)])
