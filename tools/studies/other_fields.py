"""Measure the second opinion and the predicted Dice on MRI scans, surface defects and aerial images.

    python -m tools.studies other-fields DATA WORK [--sets NAME...]

DATA holds hippocampus/, magnetic_tile/ and dubai/. It prints the tables in docs/other-fields.md.
WORK keeps the networks, calibrations and results, and a run that was cut off goes on from there.
"""

import argparse
import contextlib
import io
import itertools
import re
import shutil
import sys
from pathlib import Path

import nibabel
import numpy as np
import torch
from scipy import ndimage, stats

import seg_uncertainty as su
from tools import table
from tools.studies.data import PARTS, split
from tools.studies.hippocampus import network
from tools.studies.runs import remembered_features

SAMPLES = 8
FACTORY = f"{Path(__file__).with_name('hippocampus.py')}:network"
WAYS = {"alone": {"one_pass": True}, "opinion": {"one_pass": True}, "sampled": {"samples": SAMPLES}}
FLAT = {"steps": 150, "crop": 96, "flips": "horizontal", "match_areas": False}
RECIPES = {
    "hippocampus": {
        "classes": ["background", "anterior", "posterior"],
        "model_factory": FACTORY,
        "steps": 400,
        "normalization": "per-image",
        "crop": 32,
        "batch_size": 4,
        "learning_rate": 0.01,
        "match_areas": False,
    },
    "magnetic_tile": {"classes": ["background", "defect"], **FLAT},
    "dubai": {"classes": "colours.csv", **FLAT},
}


def noise(scan, strength, generator):
    return scan + 1.5 * strength * scan.std() * generator.standard_normal(scan.shape)


def blur(scan, strength, generator):
    return ndimage.gaussian_filter(scan, 2.5 * strength)


def bias(scan, strength, generator):
    """A smooth gain, which rises along a random direction."""
    direction = generator.standard_normal(3)
    places = np.stack(np.meshgrid(*(np.linspace(-1, 1, size) for size in scan.shape), indexing="ij"), -1)
    return scan * np.exp(1.5 * strength * places @ direction / np.linalg.norm(direction))


def saturation(scan, strength, generator):
    """The brightest voxels lose their contrast. Normalising would undo a linear loss."""
    return scan.clip(max=np.quantile(scan, 1 - 0.75 * strength))


FAULTS = (noise, blur, bias, saturation)
STRENGTHS = (0.2, 0.4, 0.6, 0.8, 1.0)


class FieldStudy:
    """One set's steps. Each is skipped, or resumed, if `work` already holds its result."""

    def __init__(self, folder: Path, work: Path) -> None:
        self.name, self.work = folder.name, work
        for part, pairs in split(folder).items():
            if not pairs:
                raise SystemExit(f"{folder} holds too few images")
            for index, pair in enumerate(pairs):
                for source, place in zip(pair, self.data(part).values(), strict=True):
                    if not (copy := place / f"{index:02}{''.join(source.suffixes)}").exists():
                        place.mkdir(parents=True, exist_ok=True)
                        Path(shutil.copyfile(source, work / "partial")).rename(copy)
        self.recipe = RECIPES[self.name].copy()
        if self.name == "dubai":
            self.recipe["classes"] = folder / self.recipe["classes"]
        self.model = {"checkpoint": work / "run" / "model.safetensors", "device": "cpu"}
        if self.name == "hippocampus":
            self.model |= {"model_factory": FACTORY, "size_multiple": 4}

    def data(self, part: str) -> dict[str, Path]:
        return {kind: self.work / part / kind for kind in ("images", "masks")}

    def train(self) -> None:
        if not (done := self.work / "trained").exists():
            su.train(**self.data("train"), **self.recipe, workers=0, device="cpu", out=self.work / "run")
            done.touch()

    def calibrate(self, way: str) -> str:
        """Returns what `calibrate` printed."""
        if not (log := self.work / f"{way}.txt").exists():
            references = {f"reference_{kind}": path for kind, path in self.data("references").items()}
            options = WAYS[way] | ({"second_opinion": True, **references} if way == "opinion" else {})
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                su.calibrate(**self.model, **self.data("calibration"), **options, out=self.calibration(way))
            log.write_text(printed.getvalue())
        return log.read_text()

    def calibration(self, way: str) -> Path:
        return self.work / f"{way}.safetensors"

    def results(self, way: str, part: str = "test") -> su.Results:
        self.calibrate(way)
        options = WAYS[way] | {"calibration": self.calibration(way), "out": self.work / f"{way}-{part}"}
        with contextlib.redirect_stdout(sys.stderr):
            return su.evaluate(**self.model, **self.data(part), **options)

    def degrade(self, part: str) -> str:
        """Copy a part's scans, with each fault and strength in turn. Returns the name of the copy."""
        source, copy = self.data(part), self.data(name := f"{part}-degraded")
        if not copy["images"].exists():
            shutil.copytree(source["masks"], copy["masks"], dirs_exist_ok=True)
            (partial := copy["images"].with_name("partial")).mkdir(exist_ok=True)
            generator = np.random.default_rng(PARTS.index(part))
            cases = itertools.cycle(itertools.product(STRENGTHS[::-1], FAULTS))
            for path, (strength, fault) in zip(sorted(source["images"].iterdir()), cases, strict=False):
                scan = nibabel.load(path)
                values = fault(scan.get_fdata(), strength, generator).astype(np.float32)
                nibabel.save(nibabel.Nifti1Image(values, scan.affine), partial / path.name)
            partial.rename(copy["images"])
        return name

    def agreement(self, part: str) -> dict[str, float]:
        """Each scan's pairwise Dice, by its name in the results."""
        checkpoint = su.load_checkpoint(self.model["checkpoint"], network(len(self.recipe["classes"])))
        evaluator, found = su.EpistemicEvaluator(checkpoint.model, samples=SAMPLES, size_multiple=4), {}
        for path in self.data(part)["images"].iterdir():
            scan = checkpoint.preprocess(nibabel.load(path).get_fdata(dtype=np.float32))
            labels = torch.cat([chunk[:, 0].max(dim=1).indices for chunk in evaluator.sample(scan)])
            found[path.name.partition(".")[0]] = pairwise_dice(labels)
        return found


def pairwise_dice(labels: torch.Tensor) -> float:
    """Of `(T, *spatial)` labels: the mean over the pairs of samples, and over their classes but the first."""
    dice = []
    for channel in range(1, int(labels.max()) + 1):
        inside = (labels == channel).flatten(1).double()
        sizes = inside.sum(dim=1)
        dice.append(2 * inside @ inside.T / (sizes + sizes[:, None]))
    first, second = torch.triu_indices(len(labels), len(labels), 1)
    # Samples that find nothing at all get no credit for agreeing.
    return float(torch.stack(dice)[:, first, second].nanmean(dim=0).nan_to_num().mean()) if dice else 0.0


def spearman(pairs: np.ndarray) -> float:
    return stats.spearmanr(*pairs.reshape(-1, 2).T).statistic


def opinion_row(study: FieldStudy) -> list[str]:
    alone, advised = (study.results(way).metrics for way in ("alone", "opinion"))
    found = [(alone, "confidence"), (alone, "error_probability"), (advised, "error_probability")]
    held_out = re.search(r"AP ([\d.]+) with it, and ([\d.]+) without", study.calibrate("opinion"))
    suggested = advised.get("suggestions")
    return [
        f"`{study.name}`",
        f"{100 * alone['miou']:.1f}",
        *(f"{metrics['error_detection'][name]['ap']:.3f}" for metrics, name in found),
        f"{held_out[2]}, {held_out[1]}" if held_out else "untested",
        "kept" if suggested else "left out",
        f"{100 * suggested['miou']:.1f}" if suggested else "",
    ]


def dice_rows(study: FieldStudy) -> list[list[str]]:
    """Each score against the true Dice of the labels that it judges, on the test scans and their copies."""
    parts, rows = ("test", study.degrade("test")), []

    def add(title: str, images: list[list[dict]], score: str, sign: int = 1) -> None:
        by_name = [sorted(part, key=lambda image: image["name"]) for part in images]
        # Parts, scans, and the score beside the truth.
        pairs = np.array([[(sign * image[score], image["dice"]) for image in part] for part in by_name])
        # A scan is drawn together with its copy.
        draws = np.random.default_rng(0).integers(pairs.shape[1], size=(1000, pairs.shape[1]))
        low, high = np.quantile([spearman(pairs[:, draw]) for draw in draws], [0.05, 0.95])
        both = f"{spearman(pairs):.2f} ({low:.2f} to {high:.2f})"
        rows.append([title, both, *(f"{spearman(part):.2f}" for part in pairs)])

    sampled = [study.results("sampled", part).images for part in parts]
    for part, images in zip(parts, sampled, strict=True):
        agreement = study.agreement(part)
        for image in images:
            image["pairwise_dice"] = agreement[image["name"]]
    add(f"`predicted_dice`, {SAMPLES} samples", sampled, "predicted_dice")
    add("`predicted_dice`, one pass", [study.results("alone", p).images for p in parts], "predicted_dice")
    if "suggestions" in study.results("opinion").metrics:
        advised = [study.results("opinion", part).images for part in parts]
        add("`predicted_dice`, one pass and the second opinion", advised, "predicted_dice")
    add(f"Mean entropy, negated, {SAMPLES} samples", sampled, "mean_entropy", -1)
    add(f"Mean error probability, negated, {SAMPLES} samples", sampled, "mean_error_probability", -1)
    add(f"Pairwise Dice, {SAMPLES} samples", sampled, "pairwise_dice")
    return rows


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("work", type=Path, metavar="WORK")
    parser.add_argument("--sets", nargs="+", choices=RECIPES, default=list(RECIPES), metavar="NAME")


def run(options: argparse.Namespace) -> None:
    studies = {name: FieldStudy(options.data / name, options.work / name) for name in options.sets}
    with remembered_features(options.work / "features"):
        for study in studies.values():
            study.train()
        titles = "Set; mIoU; Confidence; Error map; With a second opinion; Held out; Verdict; Suggestions"
        table(titles.split("; "), [opinion_row(study) for study in studies.values()])
        if "hippocampus" in studies:
            table(["Score", "All", "Clean", "Degraded"], dice_rows(studies["hippocampus"]))
