"""Hold a distilled checkpoint's maps against those of many samples, on CamVid's test frames.

    python -m tools.studies distillation CAMVID WORK TEACHER [DISTILLED] --every 10 [--fog]

The teacher's maps are kept in WORK, beside a picture of the first frames. Without DISTILLED it only samples.
"""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.colors import LogNorm
from PIL import Image
from sklearn.metrics import roc_auc_score
from torch import Tensor

import seg_uncertainty as su
from seg_uncertainty.core.atomic import atomic_path
from seg_uncertainty.core.maps import MAPS
from tools.studies.data import SHIFTS, labelled_frames

REFERENCE = "200 samples"
FEW = (5, 10, 20)
FIELDS = ("variance", "mutual_information", "labels")
Fields = dict[str, Tensor]


def fields_of(prediction: su.Prediction) -> Fields:
    return {name: getattr(prediction, name)[0] for name in FIELDS}


def sampled(many: su.EpistemicEvaluator, few: su.EpistemicEvaluator, image: Tensor) -> dict[str, Fields]:
    samples = torch.cat(list(few.sample(image)))
    found = {f"{count} samples": fields_of(su.Prediction.from_samples(samples[:count])) for count in FEW}
    return found | {REFERENCE: fields_of(many.predict(image))}


def overlay(pixels: np.ndarray, variance: Tensor) -> np.ndarray:
    colours = colormaps["inferno"](LogNorm(*MAPS["variance"].limits, clip=True)(variance + 1e-9))[..., :3]
    return (0.3 * pixels + 0.7 * 255 * colours).astype(np.uint8)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for name in ("camvid", "work", "teacher"):
        parser.add_argument(name, type=Path)
    parser.add_argument("distilled", type=Path, nargs="?")
    parser.add_argument("--every", type=int, default=10)
    parser.add_argument("--fog", action="store_true")


def run(options: argparse.Namespace) -> None:
    teacher, condition = su.load_checkpoint(options.teacher), "fog" if options.fog else "clear"
    many = su.EpistemicEvaluator(teacher.model, samples=200, seed=101)
    few = su.EpistemicEvaluator(teacher.model, samples=max(FEW), seed=102)
    student = options.distilled and su.EpistemicEvaluator(su.load_checkpoint(options.distilled).model)
    pooled, truth, rows = defaultdict(lambda: defaultdict(list)), [], []
    for index, (pixels, mask) in enumerate(labelled_frames(options.camvid, "test", options.every)):
        if options.fog:
            pixels = SHIFTS["fog"](pixels, np.random.default_rng(0)).astype(np.uint8)
        image = teacher.preprocess(pixels)
        if not (path := options.work / f"{condition}-{index * options.every}.pt").exists():
            with atomic_path(path) as partial:
                torch.save(sampled(many, few, image), partial)
        found = torch.load(path) | ({"distilled": fields_of(student.predict(image))} if student else {})
        for way, fields in found.items():
            for name, values in fields.items():
                pooled[way][name].append(values.flatten())
        truth.append(mask.flatten())
        shown = [way for way in ("20 samples", "distilled", REFERENCE) if way in found]
        rows.append(np.hstack([overlay(pixels, found[way]["variance"]) for way in shown]))
    Image.fromarray(np.vstack(rows[:: max(1, len(rows) // 3)])).save(options.work / f"{condition}.png")

    joined = {way: {name: torch.cat(parts) for name, parts in maps.items()} for way, maps in pooled.items()}
    target, reference = torch.cat(truth), joined[REFERENCE]
    known = target >= 0
    print(f"{len(truth)} {condition} frames. Relative L1 of the variance and the mutual information; AUROC")
    print("of the variance for the errors of its own labels, and for those of 20 samples.")
    for way, fields in joined.items():
        distances = [(fields[n] - reference[n]).abs().sum() / reference[n].sum() for n in FIELDS[:2]]
        aurocs = [
            roc_auc_score((each["labels"] != target)[known], fields["variance"][known])
            for each in (fields, joined["20 samples"])
        ]
        print(f"{way:12} {distances[0]:6.1%} {distances[1]:6.1%} {aurocs[0]:.3f} {aurocs[1]:.3f}")
