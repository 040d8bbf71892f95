"""Fit a calibration on CamVid's validation split, and measure it on the test split.

    python -m tools.studies calibration RUN/model.safetensors DATA

DATA holds camvid/ (val, valannot, test, testannot) and the unrelated sets kvasir/, membrane/, magnetic_tile/
and dubai/. It needs scikit-learn. The figures are printed as JSON; docs/calibration.md explains them.
"""

import argparse
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from sklearn.metrics import average_precision_score, roc_auc_score
from torch import Tensor
from tqdm import tqdm

from seg_uncertainty import Calibration, Checkpoint, Prediction, load_checkpoint
from seg_uncertainty.calibration.calibration import apply_calibration, image_score
from seg_uncertainty.calibration.familiarity import ImageSummary
from seg_uncertainty.calibration.fitting import CalibrationFitter, threshold_of
from seg_uncertainty.core.hardware import resolve_device
from seg_uncertainty.core.options.sampling import SamplingOptions
from seg_uncertainty.inference.sampled import SampledPredictor
from seg_uncertainty.metrics.metric import ScoredBatch
from seg_uncertainty.metrics.suite import MetricSuite
from tools.studies.data import labelled_frames

RISK = 0.05
HALVINGS = 200
# scikit-learn holds and sorts every pixel, so it gets only some of the images.
ORACLE_EVERY = 8
FOREIGN = {
    "kvasir": "images/*.jpg",
    "membrane": "image/*.png",
    "magnetic_tile": "*/Imgs/*.jpg",
    "dubai": "*/images/*.jpg",
}


class Oracle:
    """Our histograms and scikit-learn, given the same pixels."""

    def __init__(self, num_classes: int) -> None:
        self._suite = MetricSuite(num_classes)
        self._pixels: list[dict[str, Tensor]] = []

    def add(self, batch: ScoredBatch) -> None:
        self._suite.update(batch.prediction, batch.target, batch.single_pass)
        maps = {name: batch.pick(values).cpu() for name, values in batch.scores.items()}
        self._pixels.append(maps | {"wrong": batch.wrong.cpu()})

    def figures(self) -> dict[str, Any]:
        pixels = {
            name: torch.cat([image[name] for image in self._pixels]).numpy() for name in self._pixels[0]
        }
        gaps: dict[str, float] = {}
        for name, ours in self._suite.compute()["error_detection"].items():
            doubt = -pixels[name] if name in ("confidence", "single_pass") else pixels[name]
            for key, theirs in (("auroc", roc_auc_score), ("ap", average_precision_score)):
                gaps[key] = max(gaps.get(key, 0), abs(ours[key] - theirs(pixels["wrong"], doubt)))
        return {"images": len(self._pixels), "pixels": len(pixels["wrong"]), "largest_gap": gaps}


class Halvings:
    """Sets the threshold on a random half of the images, as `calibrate` does, and scores the other half."""

    EDGES = np.append(0, np.geomspace(1e-8, 1.001, 8192))

    def __init__(self, fitter: CalibrationFitter, temperature: float) -> None:
        self._fitter, self._temperature = fitter, temperature
        self._true: list[np.ndarray] = []  # the true class's probability at each wrong pixel
        self._rivals: list[np.ndarray] = []  # a histogram of the probabilities of the classes not predicted
        self._labelled: list[int] = []

    def add(self, batch: ScoredBatch) -> None:
        probs = batch.prediction.calibrated_probs
        assert probs is not None
        self._fitter.add(batch.prediction, batch.target)
        self._true.append(batch.pick(batch.at_truth(probs))[batch.wrong].cpu().numpy())
        rivals = probs.scatter(1, batch.prediction.labels[:, None], -1.0).movedim(1, -1)[batch.labelled]
        self._rivals.append(np.histogram(rivals.cpu().numpy(), self.EDGES)[0])
        self._labelled.append(len(rivals))

    def figures(self, seed: int) -> dict[str, Any]:
        generator, risks, sizes = np.random.default_rng(seed), [], []
        for _ in range(HALVINGS):
            fitted, scored = np.array_split(generator.permutation(len(self._true)), 2)
            threshold = threshold_of([self._fitter.images[i] for i in fitted], self._temperature, RISK)
            risks.append(np.mean([(self._true[i] < threshold).sum() / self._labelled[i] for i in scored]))
            # The whole bin of the threshold counts as inside, so a size is never too small.
            first = np.searchsorted(self.EDGES, threshold, side="right") - 1
            extra = sum(self._rivals[i][first:].sum() for i in scored)
            sizes.append(1 + extra / sum(self._labelled[i] for i in scored))
        return {
            "mean_risk": np.mean(risks),
            "standard_error": np.std(risks, ddof=1) / math.sqrt(HALVINGS),
            "mean_size": np.mean(sizes),
        }


def images(checkpoint: Checkpoint, folder: Path, pattern: str) -> Iterator[Tensor]:
    for path in tqdm(sorted(folder.glob(pattern)), desc=folder.name, disable=None):
        yield checkpoint.preprocess(np.asarray(Image.open(path).convert("RGB")))


def camvid(checkpoint: Checkpoint, data: Path, split: str) -> Iterator[tuple[Tensor, Tensor]]:
    for pixels, labels in tqdm(labelled_frames(data / "camvid", split), desc=split, disable=None):
        yield checkpoint.preprocess(pixels), labels


def image_row(calibration: Calibration, prediction: Prediction) -> tuple[float, bool, float]:
    """The image score, its flag, and the mean variance."""
    summary = ImageSummary()
    summary.update(prediction)
    return *image_score(calibration, summary), prediction.variance.mean().item()


def separation(familiar: list[Any], foreign: list[Any]) -> dict[str, Any]:
    truth = [False] * len(familiar) + [True] * len(foreign)
    scores, flags, variances = np.array(familiar + foreign).T
    return {
        "images": len(foreign),
        "auroc": roc_auc_score(truth, scores),
        "mean_variance_auroc": roc_auc_score(truth, variances),
        "flagged": int(flags[truth].sum()),
    }


def measure(
    checkpoint: Checkpoint, data: Path, predictor: SampledPredictor, seed: int, out: Path | None
) -> dict:
    fitter = None
    for image, target in camvid(checkpoint, data, "val"):
        prediction = predictor.predict(image)
        fitter = fitter or CalibrationFitter(RISK, seed)
        fitter.add(prediction, target)
    assert fitter is not None
    calibration = fitter.finish(predictor.binding())
    if out:
        calibration.save(out)

    suite, oracle = MetricSuite(len(checkpoint.classes)), Oracle(len(checkpoint.classes))
    halvings = Halvings(CalibrationFitter(RISK, seed), calibration.temperature)
    familiar = []
    for index, (image, target) in enumerate(camvid(checkpoint, data, "test")):
        prediction = apply_calibration(calibration, predictor.predict(image))
        batch = ScoredBatch(prediction, target.to(predictor.device), predictor.single_pass(image))
        suite.update(prediction, target, batch.single_pass)
        halvings.add(batch)
        if index % ORACLE_EVERY == 0:
            oracle.add(batch)
        familiar.append(image_row(calibration, prediction))
    foreign = {
        name: [image_row(calibration, predictor.predict(x)) for x in images(checkpoint, data / name, pattern)]
        for name, pattern in FOREIGN.items()
    }
    foreign["all"] = [row for rows in foreign.values() for row in rows]

    test = suite.compute()
    return {
        **{key: test[key] for key in ("images", "miou", "pixel_accuracy", "nll", "brier", "ece")},
        "temperature": calibration.temperature,
        "calibrated": {key: test["calibrated"][key] for key in ("nll", "brier", "ece")},
        "error_detection": {
            name: {key: row[key] for key in ("auroc", "ap", "aurc", "ause")}
            for name, row in test["error_detection"].items()
        },
        "against_scikit_learn": oracle.figures(),
        "label_sets": {"halvings": halvings.figures(seed), "validation_to_test": test["label_sets"]},
        "image_score": {name: separation(familiar, rows) for name, rows in foreign.items()},
        "test_images_flagged": sum(flag for _, flag, _ in familiar),
    }


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", type=Path, help="a network trained on CamVid")
    parser.add_argument("data", type=Path, help="the folder of the data sets")
    parser.add_argument("--samples", type=int, default=10, help="passes for each image")
    parser.add_argument("--seed", type=int, default=0, help="fixes the draws, the fit and the halvings")
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    parser.add_argument("--out", type=Path, help="also save the calibration here")


def run(options: argparse.Namespace) -> None:
    for pattern in ("camvid/val/*", "camvid/test/*", *map("/".join, FOREIGN.items())):
        if not any(options.data.glob(pattern)):
            raise SystemExit(f"there are no images at {options.data / pattern}")
    checkpoint = load_checkpoint(options.checkpoint)
    model = checkpoint.model.to(resolve_device(options.device))
    predictor = SampledPredictor(model, SamplingOptions(samples=options.samples, seed=options.seed))
    print(json.dumps(measure(checkpoint, options.data, predictor, options.seed, options.out), indent=2))
