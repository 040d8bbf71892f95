"""What is measured: each method, the number of samples, and shifted images."""

import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor

import seg_uncertainty as su
from seg_uncertainty.core.prediction import derive_prediction
from seg_uncertainty.metrics.metric import ScoredBatch
from seg_uncertainty.models.spectral import spectral_convolutions
from tools.studies.camvid.bootstrap import Scores, resamples
from tools.studies.camvid.groups import MAPS, Group, Method
from tools.studies.camvid.study import Study

Figures = dict[str, list[float]]
Predict = Callable[[Tensor], su.Prediction]

SAMPLES = 10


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
    if method.calibrated_every:
        network = method.networks[0]
        path = study.folder / f"{'calibration' if network == 'recipe' else network}.safetensors"
        if not path.exists():
            evaluator = su.EpistemicEvaluator(models, **options)
            frames = study.batches(network, "val", method.calibrated_every)
            evaluator.calibrate(frames, ignore_index=-1).save(path)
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
    with spectral_convolutions(model):
        probs = _forward(model, image)
    return derive_prediction(probs, torch.zeros_like(probs), mutual_information=torch.zeros_like(probs[:, 0]))


def _score(predict: Predict, batches: Iterable[tuple[Tensor, Tensor]], *scores: Scores) -> list[Figures]:
    for image, target in batches:
        batch = ScoredBatch(predict(image), target)
        for score in scores:
            score.add(batch)
    return [score.figures() for score in scores]


def score_method(study: Study, group: Group, name: str) -> Figures:
    method = (group.methods | group.best)[name]
    batches = study.batches(method.networks[0], "test")
    if name not in (group.dropout, group.calibrated):
        return _score(predictor(study, method), batches, Scores(method.maps))[0]
    # A calibration leaves the raw maps alone, so one run serves both methods.
    method = group.methods[group.calibrated]
    both = _score(predictor(study, method), batches, Scores(MAPS), Scores(method.maps, "calibrated_probs"))
    found = dict(zip((group.dropout, group.calibrated), both, strict=True))
    return {key: study.stored(key, figures.copy) for key, figures in found.items()}[name]


def score_count(study: Study, group: Group, samples: int, draws: str) -> Figures:
    method = group.methods[group.dropout]
    predict = predictor(study, method, samples=samples, draws=draws)
    return _score(predict, study.batches(method.networks[0], "test", group.sweep_every), Scores(MAPS))[0]


def score_shift(study: Study, group: Group, kind: str, strength: float) -> Figures:
    generator = np.random.default_rng(study.seed)
    changes = {
        "none": lambda pixels: pixels,
        "blur": lambda pixels: cv2.GaussianBlur(pixels, (0, 0), strength),
        "noise": lambda pixels: pixels + generator.normal(0, strength, pixels.shape),
        "darkness": lambda pixels: pixels / strength,
    }

    def change(pixels: np.ndarray) -> np.ndarray:
        return changes[kind](pixels).round().clip(0, 255).astype(np.uint8)

    method = group.methods[group.calibrated]
    batches = study.batches(method.networks[0], "test", group.sweep_every, change)
    return _score(predictor(study, method), batches, Scores((*MAPS, "error_probability")))[0]


def time_methods(study: Study, group: Group) -> Figures:
    """Each method's time over that of one forward pass and softmax. They take turns on each image."""
    methods = group.methods
    jobs = {name: predictor(study, method) for name, method in methods.items()}
    jobs |= {name: partial(_forward, study.model(m.networks[0])) for name, m in methods.items() if m.one_pass}
    times = []
    for image, _ in study.batches(methods[group.dropout].networks[0], "test", 20):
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
