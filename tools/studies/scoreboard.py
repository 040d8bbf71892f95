"""Score each way of finding a network's errors, on data sets from several fields.

    python -m tools.studies scoreboard DATA WORK [--sets SET ...] [--parts PART ...] [--unet CHECKPOINT]

DATA holds camvid/, wounds/, cells/ and ultrasound/ with their saved outputs, hippocampus/, for which a small
network is trained, and the road anomaly sets. --unet is a network trained on CamVid. WORK keeps the runs, the
figures and the encoder's features, and the same command goes on from there. To try an idea, delete all of it
but features/. Choose settings on the first halves, by name, and leave the second ones to check them.
"""

import argparse
import json
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
from scipy import ndimage, stats

import seg_uncertainty as su
from seg_uncertainty.core.atomic import write_text
from tools import table
from tools.studies.data import frames, linked, read
from tools.studies.runs import remembered_features
from tools.studies.sets import SAVED, DataSet, load_set, name_of, quick_arithmetic

ANOMALIES = ("road_anomaly_more", "road_anomaly21")
# For each size of a small folder, how many are tried.
SMALL_FOLDERS = {1: 10, 3: 15, 10: 3}
PARTS_OF_SET = ("first half", "second half", "whole")
ANSWERS = 300
MAPS = ("confidence", "entropy", "variance", "disagreement", "error_probability")

Row = dict[str, Any]


class Precision:
    """Average precision over many images, from a histogram of their scores in half precision."""

    def __init__(self) -> None:
        self._counts = np.zeros((2**15, 2), np.int64)

    def add(self, scores: np.ndarray, wanted: np.ndarray) -> None:
        bins = np.abs(scores.clip(0)).astype(np.float16).view(np.uint16).astype(np.int64)
        self._counts += np.bincount((2 * bins + wanted).ravel(), minlength=2**16).reshape(-1, 2)

    def mean(self) -> float:
        """Of the scores."""
        [bins] = self._counts.any(axis=1).nonzero()
        scores = bins.astype(np.uint16).view(np.float16).astype(float)
        return float(np.average(scores, weights=self._counts[bins].sum(axis=1)))

    def average(self) -> float:
        others, wanted = self._counts[::-1].T
        precision = wanted.cumsum() / np.maximum((wanted + others).cumsum(), 1)
        return float(wanted @ precision / wanted.sum()) if wanted.any() else np.nan


def nearness_to_outline(labels: np.ndarray) -> np.ndarray:
    inside = ndimage.maximum_filter(labels, 3) == ndimage.minimum_filter(labels, 3)
    return np.zeros(labels.shape) if inside.all() else 1 / (1 + ndimage.distance_transform_edt(inside))


def soft_dice(doubt: np.ndarray, labels: np.ndarray) -> float:
    """The foreground's Dice if `doubt` were each label's chance of error (Borges et al., 2402.10665)."""
    predicted, false, missed = (labels > 0).sum(), doubt[labels > 0].sum(), doubt[labels == 0].sum()
    return 2 * (predicted - false) / (2 * predicted - false + missed) if predicted else 0.0


def ious(confusion: np.ndarray) -> np.ndarray:
    """NaN for a class that is neither true nor predicted."""
    union = confusion.sum(axis=0) + confusion.sum(axis=1) - confusion.diagonal()
    return confusion.diagonal() / np.where(union, union, np.nan)


class Tally:
    """Each method's figures, over the images that are added."""

    def __init__(self) -> None:
        self.pixels: dict[str, Precision] = defaultdict(Precision)
        self.images: dict[str, list[float]] = defaultdict(list)
        self.confusions: dict[str, Any] = defaultdict(int)

    def gain(self) -> float | None:
        """Of the suggestions over the labels, in points of mIoU."""
        miou = {name: 100 * np.nanmean(ious(confusion)) for name, confusion in self.confusions.items()}
        return miou["suggestions"] - miou["labels"] if "suggestions" in miou else None


def tallied(data: DataSet, results: su.Results, *groups: Sequence[Path]) -> list[Tally]:
    """One for each group of the results' images."""
    tallies, classes = [Tally() for _ in groups], len(results.classes)
    ranks = {row["name"]: row["rank"] for row in results.images}
    for image in sorted({image for group in groups for image in group}):
        name = name_of(image)
        truth, labels = read(next(data.masks.glob(f"{name}.*"))).astype(int), results.labels(name)
        known = truth != data.void
        doubts = {map: results.map(name, map) for map in MAPS if map in results.run_record.maps}
        if "confidence" in doubts:
            doubts["confidence"] = 1 - doubts["confidence"]
        doubts["outline"] = nearness_to_outline(labels)
        answers = {"labels": labels}
        if results.has_suggestions:
            answers["suggestions"] = read(next(results.path.glob(f"suggestions/{name}.*")))
        confusions = {
            key: np.bincount((truth * classes + said)[known], minlength=classes**2).reshape(classes, -1)
            for key, said in answers.items()
        }

        has_background = results.run_record.background is not None
        overlaps = ious(confusions["labels"])[int(has_background) :]
        figures = {
            "error rate": (truth != labels)[known].mean(),
            "Dice lost": 0.0 if np.isnan(overlaps).all() else 1 - np.nanmean(2 * overlaps / (1 + overlaps)),
            **{f"mean {map}": doubt.mean() for map, doubt in doubts.items()},
            "images.csv": -ranks[name],
        }
        for map in ("confidence", "disagreement"):
            if has_background and map in doubts:
                figures[f"soft Dice of {map}"] = 1 - soft_dice(doubts[map], labels)
        if has_background and {"confidence", "disagreement"} <= doubts.keys():
            both = (doubts["confidence"] + doubts["disagreement"]) / 2
            figures["soft Dice of both"] = 1 - soft_dice(both, labels)
        for tally in (tally for tally, group in zip(tallies, groups, strict=True) if image in group):
            for map, doubt in doubts.items():
                tally.pixels[map].add(doubt[known], (truth != labels)[known])
            for key, value in figures.items():
                tally.images[key].append(value)
            for key, confusion in confusions.items():
                tally.confusions[key] += confusion
    return tallies


def precisions(tally: Tally) -> Row:
    return {map: found.average() for map, found in tally.pixels.items()}


def pixels(data: DataSet) -> Iterator[Row]:
    """AP at finding wrong pixels with no labels, and the suggestions' gain in points of mIoU."""
    tallies = tallied(data, data.self_taught(), *data.halves, data.images)
    for part, tally in zip(PARTS_OF_SET, tallies, strict=True):
        yield {"images": part, **precisions(tally), "suggestions": tally.gain()}


def images(data: DataSet) -> Iterator[Row]:
    """Spearman correlation of each order of the images with their true error rate, and with their Dice."""
    tallies = tallied(data, data.self_taught(), *data.halves, data.images)
    agreement = data.agreement()
    for part, tally, group in zip(PARTS_OF_SET, tallies, (*data.halves, data.images), strict=True):
        if agreement:
            tally.images["pairwise Dice"] = [1 - agreement[name_of(image)] for image in group]
        truths = {name: tally.images.pop(name) for name in ("error rate", "Dice lost")}
        for name, truth in truths.items():
            orders = {key: stats.spearmanr(scores, truth).statistic for key, scores in tally.images.items()}
            yield {"images": part, "against": name, **orders}


def small_folders(data: DataSet) -> Iterator[Row]:
    """The AP of disagreement less that of confidence, in folders of a few images of the second half."""
    unseen = data.halves[1]
    for size, count in SMALL_FOLDERS.items():
        gains = []
        for number in range(count):
            chosen = np.random.default_rng([size, number]).permutation(len(unseen))[:size]
            results = data.evaluate(f"{size}-{number}", [unseen[n] for n in chosen], second_opinion=True)
            found = results.metrics["error_detection"]
            if found["confidence"]["ap"] is not None:
                gains.append(found["disagreement"]["ap"] - found["confidence"]["ap"])
        yield {"images": size, "folders": len(gains), "mean gain": np.mean(gains), "least gain": min(gains)}


def labels_alone(data: DataSet) -> Iterator[Row]:
    """AP on the whole set from the labels alone, with no probabilities."""
    whole = data.self_taught()
    changes = dict.fromkeys(data.source) | {"labels": whole.path / "labels", "ignore": data.void}
    results = data.evaluate(
        "labels", data.images, **changes | {"classes": len(whole.classes), "second_opinion": True}
    )
    [tally] = tallied(data, results, data.images)
    yield {**precisions(tally), "suggestions": tally.gain()}


def answered(data: DataSet) -> Iterator[Row]:
    """AP on the whole set once the masks have answered a spot check, and its mean beside the error rate."""
    check = data.work / "check"
    if not (check / "answers.csv").exists():
        su.ask(data.self_taught().path, count=ANSWERS, out=check)
        su.assess(check, masks=data.masks)
    results = data.evaluate("answers", data.images, second_opinion=True, answers=check / "answers.csv")
    [tally] = tallied(data, results, data.images)
    found = precisions(tally)
    yield {
        **{map: found[map] for map in ("disagreement", "error_probability")},
        "its mean": tally.pixels["error_probability"].mean(),
        "error rate": 1 - results.metrics["pixel_accuracy"],
        "suggestions": tally.gain(),
    }


def calibrated(data: DataSet) -> Iterator[Row]:
    """AP on the second half, of a calibration with the masks of the first."""
    first, second = data.halves
    row = {}
    for name, opinion in (("calibrate", False), ("calibrate --second-opinion", True)):
        path = data.work / f"{'opinion' if opinion else 'alone'}.safetensors"
        if not path.exists():
            su.calibrate(**data.options("first", first), second_opinion=opinion, out=path)
        [tally] = tallied(data, data.evaluate(path.stem, second, calibration=path), second)
        row |= {name: precisions(tally)["error_probability"], "its suggestions": tally.gain()}
    yield row


def unknown_objects(folder: Path, options: argparse.Namespace) -> Iterator[Row]:
    """AP at finding the pixels of unknown objects. These sets only score: never tune on them."""
    camvid = options.data / "camvid"
    source = {"checkpoint": options.unet, "one_pass": True, **quick_arithmetic()}
    if not (calibration := options.work / "roads.safetensors").exists():
        references = {"reference_images": camvid / "train", "reference_masks": camvid / "trainannot"}
        # Novelty rests on the references alone, so a few frames do for the rest of the calibration.
        some = linked(options.work / "roads", frames(camvid, "val")[::5])
        data = {"images": some, "masks": camvid / "valannot"}
        su.calibrate(**source, **data, **references, second_opinion=True, out=calibration)
    out = options.work / folder.name / "results"
    results = su.predict(**source, calibration=calibration, images=folder / "images", out=out)
    tally = Tally()
    for name in (row["name"] for row in results.images):
        mask = read(folder / "masks" / f"{name}.png")
        for map in ("entropy", "novelty"):
            tally.pixels[map].add(results.map(name, map)[mask != 255], mask[mask != 255] == 1)
    yield precisions(tally)


PARTS: dict[str, Callable[[DataSet], Iterator[Row]]] = {
    "pixels": pixels,
    "images": images,
    "small-folders": small_folders,
    "labels-alone": labels_alone,
    "answers": answered,
    "calibrate": calibrated,
}


def kept(path: Path, rows: Iterator[Row]) -> list[Row]:
    """The rows, which are worked out only once. The seconds count the encoder only for new pictures."""
    if not path.exists():
        start = time.monotonic()
        with redirect_stdout(sys.stderr):
            found = list(rows)
        found[-1]["seconds"] = round(time.monotonic() - start)
        write_text(path, json.dumps(found, default=float))
    return json.loads(path.read_text())


def show(title: str | None, rows_of_sets: dict[str, list[Row]]) -> None:
    rows = [{"set": name, **row} for name, own in rows_of_sets.items() for row in own]
    columns = list(dict.fromkeys(key for row in rows for key in row))

    def cell(value: object) -> object:
        return f"{value:.3f}" if isinstance(value, float) else "" if value is None else value

    if rows:
        print(f"\n{title}")
        table(columns, ([cell(row.get(column)) for column in columns] for row in rows))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", type=Path, help="the folder of the data sets")
    parser.add_argument("work", type=Path, help="the folder for the runs")
    sets = [*SAVED, "hippocampus", "camvid-unet", *ANOMALIES]
    parser.add_argument("--sets", nargs="+", choices=sets, help="default: all that can be run")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS), help="default: all")
    parser.add_argument("--unet", type=Path, metavar="CHECKPOINT", help="for camvid-unet and the anomalies")


def run(options: argparse.Namespace) -> None:
    names = options.sets or [*SAVED, "hippocampus", *(("camvid-unet", *ANOMALIES) if options.unet else ())]
    anomalies = [name for name in names if name in ANOMALIES]
    if anomalies and options.unet is None:
        raise SystemExit(f"{anomalies[0]} needs a network that was trained on CamVid; give it as --unet")
    with redirect_stdout(sys.stderr):
        sets = {name: load_set(name, options) for name in names if name not in ANOMALIES}
    with remembered_features(options.work / "features"):
        for part in options.parts:
            measure = PARTS[part]
            rows = {name: kept(data.work / f"{part}.json", measure(data)) for name, data in sets.items()}
            show(measure.__doc__, rows)
        rows = {
            name: kept(options.work / name / "unknown.json", unknown_objects(options.data / name, options))
            for name in anomalies
        }
        show(unknown_objects.__doc__, rows)
