"""What is measured: each method, the number of samples, and shifted images."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor

import seg_uncertainty as su
from camvid.bootstrap import Scores, resamples
from camvid.study import Study
from seg_uncertainty.core.prediction import derive_prediction
from seg_uncertainty.metrics.metric import Batch

Figures = dict[str, list[float]]
Predict = Callable[[Tensor], su.Prediction]

SAMPLES = 10
MAPS = ("confidence", "entropy", "variance", "mutual_information")
COUNTS = (2, 5, 10, 20, 50)
DRAWS = ("independent", "stratified")
# Neighbouring frames are alike, so the two sweeps take every tenth one.
SWEEP_EVERY = 10
SHIFTS = {"blur": (1, 2, 4), "noise": (5, 10, 20), "darkness": (2, 4, 8)}
# The runs of the two sweeps, by the names that their figures are stored under.
COUNT_RUNS = {f"{draws}-{count}": (count, draws) for draws in DRAWS for count in COUNTS}
SHIFT_RUNS = {"none-0": ("none", 0)} | {f"{kind}-{s}": (kind, s) for kind in SHIFTS for s in SHIFTS[kind]}


@dataclass(frozen=True)
class Method:
    title: str
    networks: tuple[str, ...]
    dropout: float | None = None  # None keeps the network's own, and 0 removes it
    one_pass: bool = False
    calibrated: bool = False
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def maps(self) -> tuple[str, ...]:
        return ("error_probability",) if self.calibrated else MAPS[:2] if self.one_pass else MAPS


METHODS = {
    "one-pass": Method("One pass", ("recipe",), one_pass=True),
    "dropout": Method("Monte Carlo dropout", ("recipe",)),
    "calibrated": Method("Monte Carlo dropout, calibrated", ("recipe",), calibrated=True),
    "flips": Method("Flips", ("recipe",), dropout=0, options={"flips": True}),
    "bayes": Method("Bayes by Backprop", ("bayes",)),
    "ensemble": Method("Ensemble of three", ("recipe", "stock", "stock-2"), dropout=0),
    "stock": Method("Trained without dropout: one pass", ("stock",), one_pass=True),
    "added": Method("Trained without dropout: dropout added", ("stock",), dropout=0.2),
}
FULL, SEGNET = (
    {
        f"{network}-one-pass": Method("One pass", (network,), one_pass=True),
        network: Method("Monte Carlo dropout", (network,)),
    }
    for network in ("full", "segnet")
)


def predictor(study: Study, method: Method, **options: Any) -> Predict:
    models = [study.model(name) for name in method.networks]
    if method.one_pass:
        return partial(_one_pass, models[0])
    for model in models:
        if method.dropout is not None:
            su.remove_dropout(model)
        if method.dropout:
            su.add_dropout(model, method.dropout)
    options = {"samples": SAMPLES, "seed": study.seed, **method.options, **options}
    if method.calibrated:
        path = study.folder / "calibration.safetensors"
        if not path.exists():
            evaluator = su.EpistemicEvaluator(models, **options)
            evaluator.calibrate(study.batches(method.networks[0], "val"), ignore_index=-1).save(path)
        options["calibration"] = su.load_calibration(path)
    return su.EpistemicEvaluator(models, **options).predict


def _forward(model: torch.nn.Module, image: Tensor) -> Tensor:
    """Padded and laid out as the evaluator does it."""
    height, width = image.shape[2:]
    padded = torch.nn.functional.pad(image, (0, -width % 32, 0, -height % 32), mode="replicate")
    with torch.no_grad():
        logits = model(padded.contiguous(memory_format=torch.channels_last))
    return logits[..., :height, :width].contiguous().softmax(1)


def _one_pass(model: torch.nn.Module, image: Tensor) -> su.Prediction:
    probs = _forward(model, image)
    return derive_prediction(probs, torch.zeros_like(probs), mutual_information=torch.zeros_like(probs[:, 0]))


def _score(predict: Predict, batches: Iterable[tuple[Tensor, Tensor]], *scores: Scores) -> list[Figures]:
    for image, target in batches:
        batch = Batch(predict(image), target)
        for score in scores:
            score.add(batch)
    return [score.figures() for score in scores]


@cache
def _score_dropout(study: Study) -> dict[str, Figures]:
    """A calibration leaves the raw maps alone, so one run serves both methods."""
    method = METHODS["calibrated"]
    scores = Scores(MAPS), Scores(method.maps, "calibrated_probs")
    raw, calibrated = _score(predictor(study, method), study.batches("recipe", "test"), *scores)
    return {"dropout": raw, "calibrated": calibrated}


def score_method(study: Study, name: str) -> Figures:
    if name in ("dropout", "calibrated"):
        return _score_dropout(study)[name]
    method = (METHODS | FULL | SEGNET)[name]
    return _score(predictor(study, method), study.batches(method.networks[0], "test"), Scores(method.maps))[0]


def score_count(study: Study, samples: int, draws: str) -> Figures:
    predict = predictor(study, METHODS["dropout"], samples=samples, draws=draws)
    return _score(predict, study.batches("recipe", "test", SWEEP_EVERY), Scores(MAPS))[0]


def score_shift(study: Study, kind: str, strength: float) -> Figures:
    generator = np.random.default_rng(study.seed)
    changes = {
        "none": lambda pixels: pixels,
        "blur": lambda pixels: cv2.GaussianBlur(pixels, (0, 0), strength),
        "noise": lambda pixels: pixels + generator.normal(0, strength, pixels.shape),
        "darkness": lambda pixels: pixels / strength,
    }

    def change(pixels: np.ndarray) -> np.ndarray:
        return changes[kind](pixels).round().clip(0, 255).astype(np.uint8)

    batches = study.batches("recipe", "test", SWEEP_EVERY, change)
    return _score(predictor(study, METHODS["calibrated"]), batches, Scores((*MAPS, "error_probability")))[0]


def time_methods(study: Study) -> Figures:
    """Each method's time over that of one forward pass and softmax. They take turns on each image."""
    jobs = {name: predictor(study, method) for name, method in METHODS.items()}
    jobs |= {name: partial(_forward, study.model(m.networks[0])) for name, m in METHODS.items() if m.one_pass}
    times = []
    for image, _ in study.batches("recipe", "test", 20):
        times.append([])
        for job in jobs.values():
            start = time.perf_counter()
            job(image)
            if study.device.type == "cuda":
                torch.cuda.synchronize()
            times[-1].append(time.perf_counter() - start)
    # The first image pays for the capture.
    totals = resamples(len(times) - 1) @ np.array(times[1:])
    return dict(zip(jobs, (totals / totals[:, :1]).T.tolist(), strict=True))
