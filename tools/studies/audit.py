"""Plant errors in a fifth of a set's masks, and see how well `audit` and cleanlab rank the spoilt images.

    python -m tools.studies audit DATA WORK [--sets NAME...] [--features DIR]

DATA holds camvid/ and hippocampus/. It prints the tables in docs/audit.md, and needs the extra `peers`.
WORK keeps the network, the masks and the audits, and a run that was cut off goes on from there.
"""

import argparse
import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

import nibabel
import numpy as np
from PIL import Image
from sklearn.metrics import roc_auc_score

import seg_uncertainty as su
from seg_uncertainty.auditing.suspicion import STANDS_OUT
from tools import table
from tools.studies.data import CAMVID_CLASSES, CAMVID_VOID, linked, read, split
from tools.studies.other_fields import FieldStudy
from tools.studies.planted_errors import KINDS, Planter
from tools.studies.runs import remembered_features

# The scans are few, so several plantings are pooled.
SCAN_SEEDS = range(5)


class Outcome(NamedTuple):
    """Of one image. `kind` is empty where its mask is as published."""

    kind: str
    audit: float
    cleanlab: float
    located: bool


def write(path: Path, mask: np.ndarray, original: Path) -> None:
    if mask.ndim == 2:
        Image.fromarray(mask).save(path)
    else:
        nibabel.save(nibabel.Nifti1Image(mask, nibabel.load(original).affine), path)


def cleanlab_score(mask: np.ndarray, probs: np.ndarray) -> float:
    """Its default, which takes each image alone. It knows no void, so it gets the other pixels as one row."""
    from cleanlab.segmentation.rank import get_label_quality_scores

    known = mask < len(probs)
    scores, _ = get_label_quality_scores(
        mask[known][None, None], probs[:, known][None, :, None], verbose=False
    )
    return -float(scores[0])


def is_located(row: dict[str, Any] | None, true: np.ndarray, given: np.ndarray) -> bool:
    """Whether its box holds planted pixels of its two classes, at least half as many as it counts."""
    if row is None:
        return False
    axes = (
        [("y", "height"), ("x", "width")]
        if true.ndim == 2
        else zip("xyz", ("width", "height", "depth"), strict=True)
    )
    box = tuple(slice(row[corner], row[corner] + row[extent]) for corner, extent in axes)
    return bool(
        2 * ((true[box] == row["class_id"]) & (given[box] == row["labelled_id"])).sum() >= row["pixels"]
    )


def trial(files: Sequence[Path], planter: Planter, work: Path, **options: Any) -> Iterator[Outcome]:
    masks = list(map(read, files))
    spoilt = planter.plant(masks)
    planted = [spoilt.get(index, ("", mask)) for index, mask in enumerate(masks)]
    (work / "masks").mkdir(parents=True, exist_ok=True)
    for file, (_, mask) in zip(files, planted, strict=True):
        if not (work / "masks" / file.name).exists():
            write(work / "masks" / file.name, mask, file)
    results = su.audit(**options, masks=work / "masks", classes=planter.classes, out=work / "audit")
    scores = {row["name"]: row["score"] for row in results.images}
    firsts = {row["name"]: row for row in reversed(results.label_errors)}
    folder = options.get("probabilities", results.path / "probabilities")
    for file, true, (kind, given) in zip(files, masks, planted, strict=True):
        name = file.name.partition(".")[0]
        probs = read(next(folder.glob(f"{name}.*")))
        yield Outcome(
            kind, scores[name], cleanlab_score(given, probs), is_located(firsts.get(name), true, given)
        )


def camvid(data: Path, work: Path) -> list[Outcome]:
    planter = Planter(CAMVID_CLASSES, None, np.random.default_rng(0))
    options = {"images": data / "train", "ignore": CAMVID_VOID, "save_probabilities": True}
    return list(trial(sorted(data.glob("trainannot/*.png")), planter, work, **options))


def hippocampus(data: Path, work: Path) -> list[Outcome]:
    """The network of the study `other-fields`, on the scans that it was not trained on."""
    study = FieldStudy(data, work)
    study.train()
    pairs = [pair for part in ("calibration", "test") for pair in split(data)[part]]
    images = linked(work / "unseen", [image for image, _ in pairs])
    saved = su.predict(
        **study.model, one_pass=True, images=images, save_probabilities=True, out=work / "saved"
    )
    files = [mask for _, mask in pairs]
    options = {"images": images, "probabilities": saved.path / "probabilities"}
    return [
        outcome
        for seed in SCAN_SEEDS
        for outcome in trial(
            files, Planter(3, 0, np.random.default_rng(seed)), work / f"seed{seed}", **options
        )
    ]


SETS = {"camvid": camvid, "hippocampus": hippocampus}


def rows_of(name: str, outcomes: Sequence[Outcome]) -> list[list[str]]:
    kinds, audit, cleanlab, located = map(np.array, zip(*outcomes, strict=True))
    clean, high = kinds == "", audit >= STANDS_OUT
    groups = [~clean, *(kinds == kind for kind in KINDS)]

    def aurocs(scores: np.ndarray) -> list[str]:
        return [f"{roc_auc_score(own[own | clean], scores[own | clean]):.3f}" for own in groups]

    return [
        [name, "Masks", *(str(own.sum()) for own in groups), str(clean.sum())],
        ["", "AUROC of `audit`", *aurocs(audit), ""],
        ["", "AUROC of cleanlab", *aurocs(cleanlab), ""],
        ["", "Stand out", *(f"{high[own].mean():.0%}" for own in (*groups, clean))],
        ["", "First patch is right", *(f"{located[own].mean():.0%}" for own in groups), ""],
    ]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("work", type=Path, metavar="WORK")
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument(
        "--features", type=Path, metavar="DIR", help="keeps the encoder's (default WORK/features)"
    )


def run(options: argparse.Namespace) -> None:
    with remembered_features(options.features or options.work / "features"), redirect_stdout(sys.stderr):
        found = {name: SETS[name](options.data / name, options.work / name) for name in options.sets}
    titles = ["Set", "", "All", *map(str.capitalize, KINDS), "Unspoilt"]
    table(titles, [cells for name, outcomes in found.items() for cells in rows_of(name, outcomes)])
