"""What `select` is worth on CamVid: the errors in what it picks, and a small labelling experiment.

python -m tools.studies selection label CAMVID WORK     # goes on from WORK after a stop
python -m tools.studies selection pick CAMVID RESULTS   # a result folder of the test frames
"""

import argparse
import json
import shutil
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image
from pycocotools.coco import COCO

import seg_uncertainty as su
from seg_uncertainty.core.errors import RequirementError
from seg_uncertainty.handoff.choice import candidates
from tools import header, row
from tools.studies.data import CAMVID_CLASSES, CAMVID_VOID, frames, labelled_frames, linked, read
from tools.studies.runs import remembered_features

SEEDS, START, ADDED = (0, 1, 2, 3, 4), 10, 20
ARMS = ("start", "random", "select", "varied", "adapt")
# Assumed: ten outlines of ten corners. One answer is one key press.
CLICKS_FOR_A_MASK = 100
RECIPE = {"model": "unet", "encoder": "tu-resnet18", "pretrained": True, "steps": 250, "crop": 96}
RECIPE |= {"flips": "horizontal", "match_areas": False}


def halved(camvid: Path, work: Path) -> Path:
    """The training and test frames at 240×180."""
    if not (folder := work / "half").exists():
        for part in ("train", "trainannot", "test", "testannot"):
            (partial := work / "halving" / part).mkdir(parents=True, exist_ok=True)
            how = Image.Resampling.NEAREST if part.endswith("annot") else Image.Resampling.BOX
            for path in frames(camvid, part):
                Image.open(path).resize((240, 180), how).save(partial / f"{path.stem}.png", compress_level=1)
        (work / "halving").rename(folder)
    return folder


def scores(checkpoint: su.Checkpoint, half: Path) -> dict[str, float]:
    """Of one pass, pooled over the labelled pixels of the test frames."""
    batches = ((checkpoint.preprocess(pixels), mask) for pixels, mask in labelled_frames(half, "test"))
    figures = su.EpistemicEvaluator(checkpoint.model, one_pass=True).evaluate(batches, ignore_index=-1)
    return {name: 100 * figures[name] for name in ("miou", "pixel_accuracy")}


def arm(half: Path, work: Path, seed: int, name: str) -> dict[str, float]:
    """Spend this arm's clicks, and score the network. All arms of a seed share the first frames."""
    folder = work / f"{name}-{seed}"
    if (done := folder / "scores.json").exists():
        return json.loads(done.read_text())
    began = time.process_time()
    order = np.random.default_rng(seed).permutation([path.stem for path in frames(half, "train")]).tolist()
    names, pool = order[:START], order[START:]

    def links(to: Path, part: str, stems: Sequence[str]) -> Path:
        return linked(to, (half / part / f"{stem}.png" for stem in stems))

    start = work / f"start-{seed}"
    mapped = {"checkpoint": start / "run", "images": links(start / "pool", "train", pool)}
    if name == "random":
        names += pool[:ADDED]
    elif name == "select":
        results = su.predict(**mapped, one_pass=True, keep_maps="confidence", out=start / "alone")
        names += [entry["name"] for entry in su.select(results, count=ADDED, out=folder)]
    elif name != "start":
        results = su.predict(**mapped, one_pass=True, second_opinion=True, out=start / "judged")
        if name == "varied":
            names += [entry["name"] for entry in su.select(results, count=ADDED, varied=True, out=folder)]
    images, masks = links(folder / "images", "train", names), links(folder / "masks", "trainannot", names)
    if name == "adapt":
        if not (answers := folder / "check/answers.csv").exists():
            shutil.rmtree(answers.parent, ignore_errors=True)
            su.ask(results, count=ADDED * CLICKS_FOR_A_MASK, seed=seed, out=answers.parent)
            su.assess(answers.parent, masks=half / "trainannot")
        references = {"reference_images": images, "reference_masks": masks}
        with suppress(RequirementError):  # a loss is a result too
            su.adapt(**mapped, **references, answers=answers, seed=seed, out=folder / "run")
    else:
        labelled = {"images": images, "masks": masks, "classes": CAMVID_CLASSES, "ignore": CAMVID_VOID}
        su.train(**labelled, **RECIPE, seed=seed, out=folder / "run")
    figures = scores(su.load_checkpoint(folder / "run"), half) | {"cpu_seconds": time.process_time() - began}
    done.write_text(json.dumps(figures))
    return figures


def label(camvid: Path, work: Path) -> None:
    half = halved(camvid, work)
    with remembered_features(work / "features"):
        figures = [{name: arm(half, work, seed, name) for name in ARMS} for seed in SEEDS]
    for figure in ("miou", "pixel_accuracy"):
        by_seed = np.array([[arms[name][figure] for name in ARMS] for arms in figures])
        header(figure, *ARMS)
        for seed, values in zip([*SEEDS, "mean"], [*by_seed, by_seed.mean(axis=0)], strict=True):
            row([seed, *(f"{value:.1f}" for value in values)])


def pick(camvid: Path, folder: Path) -> None:
    """Everything is counted from the masks, the folder's labels, and the COCO file that `select` writes."""
    results = su.open_results(folder)
    scored = sorted(entry["name"] for entry in results.images)

    def truth(name: str) -> np.ndarray:
        return read(camvid / "testannot" / f"{name}.png")

    errors = {
        name: np.count_nonzero(((mask := truth(name)) != CAMVID_VOID) & (mask != results.labels(name)))
        for name in scored
    }
    count = round(len(scored) / 10)
    with tempfile.TemporaryDirectory() as out:
        chosen = [entry["name"] for entry in su.select(results, count=count, to="coco", out=out)]
        coco = COCO(Path(out, "coco.json"))
    found = candidates(results, list(results.records()), {}, side=1024, count=count)
    by_worth = sorted(found, key=lambda each: -each.worth)
    choices = {
        "select": chosen,
        "most worth, near copies and all": [each.name for each in by_worth[:count]],
        "top of images.csv": [entry["name"] for entry in results.images[:count]],
        "best possible": sorted(scored, key=errors.__getitem__)[-count:],
    }
    for title, names in choices.items():
        gain = np.mean([errors[name] for name in names]) / np.mean(list(errors.values()))
        neighbours = np.count_nonzero(np.diff(sorted(map(scored.index, names))) == 1)
        print(f"{title}: {gain:.3f} times the errors of a random tenth; {neighbours} pairs of neighbours")
    sums = np.zeros(4)
    for id, name in enumerate(chosen, 1):
        mask = truth(name)
        marked, start = np.zeros(mask.shape, bool), np.full(mask.shape, CAMVID_VOID)
        for shape in coco.imgToAnns[id]:
            inside = coco.annToMask(shape) > 0
            if "score" in shape:
                marked |= inside & (mask != CAMVID_VOID)
            else:
                start[inside] = shape["category_id"]
        wrong = results.labels(name) != mask
        sums += [marked.sum(), (marked & wrong).sum(), (marked & (start != mask)).sum(), errors[name]]
    print(f"marked pixels that the network has wrong: {sums[1] / sums[0]:.1%}")
    print(f"marked pixels that are wrong as exported: {sums[2] / sums[0]:.1%}")
    print(f"the network's errors that are marked: {sums[1] / sums[3]:.1%}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("what", choices=("label", "pick"))
    parser.add_argument("camvid", type=Path)
    parser.add_argument("folder", type=Path)


def run(options: argparse.Namespace) -> None:
    {"label": label, "pick": pick}[options.what](options.camvid, options.folder)
