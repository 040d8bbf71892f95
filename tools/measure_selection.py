"""What `select` is worth on CamVid: the errors in what it picks, and a small labelling experiment.

python tools/measure_selection.py label CAMVID WORK     # goes on from WORK after a stop
python tools/measure_selection.py pick CAMVID RESULTS   # a result folder of the test frames
"""

import argparse
import json
import shutil
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from pycocotools.coco import COCO

import seg_uncertainty as su
from seg_uncertainty.handoff.candidates import candidates

CLASSES = VOID_LABEL = 11
SEEDS, START, ADDED = (0, 1, 2), 10, 20
ARMS = ("start", "random", "select")
RECIPE = {"model": "unet", "encoder": "tu-resnet18", "pretrained": True, "steps": 250, "crop": 96}


def halved(camvid: Path, work: Path) -> Path:
    """The training and test frames at 240×180."""
    if not (folder := work / "half").exists():
        for part in ("train", "trainannot", "test", "testannot"):
            (partial := work / "halving" / part).mkdir(parents=True, exist_ok=True)
            how = Image.Resampling.NEAREST if part.endswith("annot") else Image.Resampling.BOX
            for path in (camvid / part).glob("*.[jp][pn]g"):
                Image.open(path).resize((240, 180), how).save(partial / f"{path.stem}.png", compress_level=1)
        (work / "halving").rename(folder)
    return folder


def linked(folder: Path, source: Path, names: Sequence[str]) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        if not (link := folder / f"{name}.png").exists():
            link.symlink_to(source.absolute() / link.name)
    return folder


def scores(checkpoint: su.Checkpoint, half: Path) -> dict[str, float]:
    """Of one pass, pooled over the labelled pixels of the test frames."""
    evaluator, counts = su.EpistemicEvaluator(checkpoint.model, one_pass=True), np.zeros(CLASSES**2)
    for path in sorted((half / "test").iterdir()):
        pixels = checkpoint.normalization.apply(np.asarray(Image.open(path)), None)
        labels = evaluator.predict(torch.from_numpy(pixels).permute(2, 0, 1)[None]).labels[0].cpu().numpy()
        truth = np.asarray(Image.open(half / "testannot" / path.name), int)
        counts += np.bincount((truth * CLASSES + labels)[truth != VOID_LABEL], minlength=CLASSES**2)
    table = counts.reshape(CLASSES, CLASSES)
    hits = table.diagonal()
    iou = hits / (table.sum(axis=0) + table.sum(axis=1) - hits)
    return {"miou": 100 * iou.mean(), "pixel_accuracy": 100 * hits.sum() / table.sum()}


def arm(half: Path, work: Path, seed: int, name: str) -> dict[str, float]:
    """Train on the seed's first frames and those that this arm adds. All arms of a seed share the rest."""
    folder = work / f"{name}-{seed}"
    if (done := folder / "scores.json").exists():
        return json.loads(done.read_text())
    began, frames = time.process_time(), sorted(path.stem for path in (half / "train").iterdir())
    frames = np.random.default_rng(seed).permutation(frames).tolist()
    names, pool = frames[:START], frames[START:]
    if name == "random":
        names += pool[:ADDED]
    elif name == "select":
        images, start = linked(folder / "pool", half / "train", pool), work / f"start-{seed}" / "run"
        results = su.predict(
            checkpoint=start, one_pass=True, images=images, keep_maps="confidence", out=folder / "results"
        )
        names += [row["name"] for row in su.select(results, count=ADDED, out=folder)]
    checkpoint = su.train(
        images=linked(folder / "images", half / "train", names),
        masks=linked(folder / "masks", half / "trainannot", names),
        classes=CLASSES,
        ignore=VOID_LABEL,
        seed=seed,
        out=folder / "run",
        **RECIPE,
    )
    figures = scores(checkpoint, half) | {"cpu_seconds": time.process_time() - began}
    done.write_text(json.dumps(figures))
    shutil.rmtree(folder / "results", ignore_errors=True)
    return figures


def label(camvid: Path, work: Path) -> None:
    half = halved(camvid, work)
    figures = [{name: arm(half, work, seed, name) for name in ARMS} for seed in SEEDS]
    for figure in ("miou", "pixel_accuracy"):
        table = np.array([[row[name][figure] for name in ARMS] for row in figures])
        print(f"\n| {figure} | {' | '.join(ARMS)} | select less random |")
        for seed, row in zip([*SEEDS, "mean"], [*table, table.mean(axis=0)], strict=True):
            print(f"| {seed} | {' | '.join(f'{value:.1f}' for value in row)} | {row[2] - row[1]:+.1f} |")


def pick(camvid: Path, folder: Path) -> None:
    """Everything is counted from the masks, the folder's labels, and the COCO file that `select` writes."""
    results = su.open_results(folder)
    frames = sorted(row["name"] for row in results.images)

    def truth(name: str) -> np.ndarray:
        return np.asarray(Image.open(camvid / "testannot" / f"{name}.png"))

    errors = {
        name: np.count_nonzero(((mask := truth(name)) != VOID_LABEL) & (mask != results.labels(name)))
        for name in frames
    }
    count = round(len(frames) / 10)
    with tempfile.TemporaryDirectory() as out:
        chosen = [row["name"] for row in su.select(results, count=count, to="coco", out=out)]
        coco = COCO(Path(out, "coco.json"))
    by_worth = sorted(candidates(results, {}, side=1024, count=count), key=lambda each: -each.worth)
    choices = {
        "select": chosen,
        "most worth, near copies and all": [each.name for each in by_worth[:count]],
        "top of images.csv": [row["name"] for row in results.images[:count]],
        "best possible": sorted(frames, key=errors.__getitem__)[-count:],
    }
    for title, names in choices.items():
        gain = np.mean([errors[name] for name in names]) / np.mean(list(errors.values()))
        neighbours = np.count_nonzero(np.diff(sorted(map(frames.index, names))) == 1)
        print(f"{title}: {gain:.3f} times the errors of a random tenth; {neighbours} pairs of neighbours")
    sums = np.zeros(4)
    for id, name in enumerate(chosen, 1):
        mask = truth(name)
        marked, start = np.zeros(mask.shape, bool), np.full(mask.shape, VOID_LABEL)
        for shape in coco.imgToAnns[id]:
            inside = coco.annToMask(shape) > 0
            if "score" in shape:
                marked |= inside & (mask != VOID_LABEL)
            else:
                start[inside] = shape["category_id"]
        wrong = results.labels(name) != mask
        sums += [marked.sum(), (marked & wrong).sum(), (marked & (start != mask)).sum(), errors[name]]
    print(f"marked pixels that the network has wrong: {sums[1] / sums[0]:.1%}")
    print(f"marked pixels that are wrong as exported: {sums[2] / sums[0]:.1%}")
    print(f"the network's errors that are marked: {sums[1] / sums[3]:.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=("label", "pick"))
    parser.add_argument("camvid", type=Path)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    {"label": label, "pick": pick}[arguments.what](arguments.camvid, arguments.folder)
