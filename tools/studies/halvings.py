"""How often the intervals hold, when the test frames are split into calibration and scoring."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

import seg_uncertainty as su
from seg_uncertainty.calibration.error_model import pixel_features
from seg_uncertainty.calibration.estimates import Estimator, FolderCounts
from seg_uncertainty.calibration.expected import expected_counts, true_class_chances
from seg_uncertainty.calibration.familiarity import fit_familiarity
from seg_uncertainty.calibration.fitting import CalibrationFitter
from seg_uncertainty.calibration.held_out import CrossFit
from seg_uncertainty.calibration.near_copies import group_near_copies
from seg_uncertainty.calibration.samples import ImageSamples
from seg_uncertainty.inference.predictor import Images
from seg_uncertainty.inference.saved import SavedPredictor
from seg_uncertainty.inference.second_opinion import WithSecondOpinion
from seg_uncertainty.metrics.counts import error_rate, folder_figures, mean_dice
from tools.studies.data import frames, labelled_frames
from tools.studies.runs import Runs

# A scored frame's sums are taken over one pixel in so many, whose features are kept.
_STRIDE = 17
_CLIP = 12
Split = tuple[np.ndarray, np.ndarray]


def coverage(runs: Runs, halvings: int, *, opinion: bool) -> dict[str, Any]:
    """For one pass. Each split fits its own error models. A second opinion's references stay the same."""
    saved, checkpoint = (
        runs.source("probabilities", "test")["probabilities"],
        su.load_checkpoint(runs.checkpoint),
    )
    everything, scored = CalibrationFitter(), []
    # Its input is the saved probabilities.
    predictor = SavedPredictor("saved probabilities", 1, len(checkpoint.classes), cpu := torch.device("cpu"))
    if opinion:
        second = su.load_calibration(runs.calibration("opinion")).second_opinion
        predictor = WithSecondOpinion(predictor, second.load(None, cpu, torch.float32))
    for frame, (pixels, target) in zip(
        frames(runs.camvid, "test"), labelled_frames(runs.camvid, "test"), strict=True
    ):
        picture = Images.of(torch.tensor(pixels).permute(2, 0, 1)[None].contiguous() / 255).read
        probs = Images.of(torch.from_numpy(np.load(saved / f"{frame.stem}.npy"))[None])
        [(_, prediction, _)] = predictor.stream(replace(probs, picture=picture))
        everything.add(prediction, target, checkpoint.preprocess(pixels))
        some = slice(None, None, _STRIDE)
        chances = [
            None if each is None else each[0].flatten(1).T[some].clone()
            for each in (prediction.probs, prediction.opinion_probs)
        ]
        scored.append((*pixel_features(prediction, slice(1)).rows(some), *chances))
    orders = (np.random.default_rng(seed).permutation(len(scored)) for seed in range(halvings))
    splits = {
        "halves": [np.array_split(order, 2) for order in orders],
        "clips": list(_clips([frame.stem for frame in frames(runs.camvid, "test")])),
    }
    return {name: _judged(everything.images, scored, each, opinion=opinion) for name, each in splits.items()}


def _clips(names: Sequence[str]) -> Iterator[Split]:
    """Each run of a few neighbouring frames, and all frames of the other sequence."""
    sequences = np.array([name.partition("_")[0] for name in names])
    for sequence in np.unique(sequences):
        own = np.flatnonzero(sequences == sequence)
        for start in range(0, len(own) - _CLIP + 1, _CLIP):
            yield own[start : start + _CLIP], np.flatnonzero(sequences != sequence)


def _judged(
    kept_frames: Sequence[ImageSamples], scored: Sequence[Any], splits: Sequence[Split], *, opinion: bool
) -> dict[str, float]:
    """Only the intervals that are shown count: those of trusted folders, and of their familiar images."""
    found = defaultdict(list)
    for seed, (fitted, others) in enumerate(splits):
        images = [kept_frames[index] for index in sorted(fitted)]
        groups = [[images[n] for n in group] for group in group_near_copies([each.sketch for each in images])]
        fit = CrossFit(groups, images, torch.Generator().manual_seed(seed), opinion=opinion)
        familiarity = fit_familiarity([image.summary for image in images], () if opinion else None)
        estimator = Estimator(fit.held_out())
        folder, of_images = FolderCounts(images[0].counts.shape[1]), defaultdict(list)
        for index in others:
            (rows, classes, probs, advice), kept = scored[index], kept_frames[index]
            errors = fit.model.logits(rows, classes).sigmoid()
            chances = true_class_chances(probs, classes[:, 0], errors, advice)
            counts = (expected_counts(chances, classes[:, 0]) * kept.summary.pixels / len(rows)).numpy()
            unfamiliar = familiarity.is_unfamiliar(familiarity.score(kept.summary))
            estimator.add(folder, counts, unfamiliar)
            found["unfamiliar"].append(unfamiliar)
            if unfamiliar:
                continue
            true = kept.counts.numpy()
            for name, interval, value in (
                ("error_rate", estimator.error_rate(counts, unfamiliar), error_rate(true)),
                ("dice", estimator.dice(counts, unfamiliar), mean_dice(true)),
            ):
                of_images[f"{name}_covered"].append(interval.low <= value <= interval.high)
                of_images[f"{name}_width"].append(interval.high - interval.low)
            for interval, area in zip(estimator.areas(counts, counts[2], unfamiliar), true[2], strict=True):
                of_images["area_covered"].append(interval.low <= area <= interval.high)
        estimate = estimator.folder(folder)
        if estimate["trusted"]:
            for name, values in of_images.items():
                found[name] += values
        truth = folder_figures(
            torch.stack([kept_frames[index].counts for index in others]).sum(dim=0).numpy()
        )
        found["trusted"].append(estimate["trusted"])
        for name, value in zip(("pixel_accuracy", "miou") * estimate["trusted"], truth, strict=False):
            found[f"folder_{name}_covered"].append(estimate[name]["low"] <= value <= estimate[name]["high"])
            found[f"folder_{name}_width"].append(estimate[name]["high"] - estimate[name]["low"])
    means = {name: round(float(np.mean(values)), 4) for name, values in found.items()}
    return means | {"splits": len(splits)}
