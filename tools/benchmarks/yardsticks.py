"""What a command is timed against: the least that its job needs, and other libraries.

Each takes the command's keywords, does its own imports and loading, and returns the work to time.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.nn import functional as F

import seg_uncertainty as su
from seg_uncertainty.second_opinion.encoder import DEFAULT_ENCODER, Encoder, PatchScale

Keywords = dict[str, Any]
Work = Callable[[], object]
Yardstick = Callable[[Keywords], Work]


def reading(options: Keywords) -> Work:
    """Decoding each input once."""
    folders = [options[name] for name in ("images", "masks", "probabilities") if name in options]
    return lambda: [_read(path).shape for folder in folders for path in _files(folder)]


def passes(options: Keywords) -> Work:
    """The network's bare passes, one for each sample, over images that are already in memory."""
    checkpoint = su.load_checkpoint(options["checkpoint"])
    model = checkpoint.model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    images = [checkpoint.preprocess(_read(path)) for path in _files(options["images"])]
    images = [F.pad(each, (0, -each.shape[3] % 32, 0, -each.shape[2] % 32)) for each in images]
    if tile := options.get("tile"):
        images = [part for each in images for rows in each.split(tile, 2) for part in rows.split(tile, 3)]
    images = [each.contiguous(memory_format=torch.channels_last) for each in images]

    @torch.no_grad()
    def run() -> None:
        for image in images * options.get("samples", 1):
            model(image)

    return run


def encoding(options: Keywords) -> Work:
    """Our encoder's bare passes."""
    encoder = Encoder(DEFAULT_ENCODER, torch.device("cpu"))
    pictures = [torch.tensor(_read(path)).permute(2, 0, 1)[None] / 255 for path in _files(options["images"])]
    plane = pictures[0].shape[2:]
    [tile] = PatchScale.suited_to([plane], encoder.patch, resized=False, maps=False).tiles(plane)
    return lambda: [encoder.features(picture, tile.patches).shape for picture in pictures]


def torchmetrics_scores(options: Keywords) -> Work:
    """The mIoU, the ECE, and how well the entropy and the confidence find errors. It writes nothing."""
    from torchmetrics import AUROC, AveragePrecision, CalibrationError, JaccardIndex, MetricCollection

    def run() -> object:
        overlap, calibration = None, CalibrationError("binary")
        finders = [MetricCollection([AUROC("binary"), AveragePrecision("binary")]) for _ in range(2)]
        for mask, outputs in _with_masks(options):
            probs, target = torch.from_numpy(outputs).flatten(1), torch.from_numpy(mask).flatten()
            probs, target = probs[:, target < len(probs)], target[target < len(probs)]
            confidence, labels = probs.max(dim=0)
            overlap = overlap or JaccardIndex("multiclass", num_classes=len(probs))
            overlap.update(labels, target)
            calibration.update(confidence, labels == target)
            entropy = torch.special.entr(probs).sum(dim=0) / np.log(len(probs))
            for finder, doubt in zip(finders, (entropy.clamp(0, 1), 1 - confidence), strict=True):
                finder.update(doubt, (labels != target).int())
        return [metric.compute() for metric in (overlap, calibration, *finders) if metric is not None]

    return run


def cleanlab_issues(options: Keywords) -> Work:
    """The suspect pixels, and a score for each image. It writes nothing."""
    from cleanlab.segmentation.filter import find_label_issues
    from cleanlab.segmentation.rank import get_label_quality_scores

    def run() -> object:
        masks, probs = map(np.stack, zip(*_with_masks(options), strict=True))
        issues = find_label_issues(masks, probs, n_jobs=1, verbose=False)
        return issues, get_label_quality_scores(masks, probs, verbose=False)

    return run


def monai_scores(options: Keywords) -> Work:
    """Each class's Dice and HD95. It writes nothing."""
    from monai.metrics import compute_dice, compute_hausdorff_distance

    def run() -> None:
        for mask, probs in _with_masks(options):
            both = [torch.from_numpy(each) for each in (probs.argmax(axis=0), mask)]
            labels, target = (F.one_hot(each, len(probs)).movedim(-1, 0)[None] for each in both)
            compute_dice(labels, target)
            compute_hausdorff_distance(labels, target, include_background=True, percentile=95)

    return run


def monai_tiles(options: Keywords) -> Work:
    """The labels and two maps of blended tiles, held in memory. It writes nothing."""
    from monai.inferers import sliding_window_inference

    checkpoint = su.load_checkpoint(options["checkpoint"])

    @torch.no_grad()
    def run() -> None:
        for path in _files(options["images"]):
            image = checkpoint.preprocess(_read(path))
            logits: Any = sliding_window_inference(
                image, options["tile"], 1, checkpoint.model, 1 / 8, "gaussian"
            )
            probs = logits.softmax(dim=1)
            probs.max(dim=1)
            torch.special.entr(probs).sum(dim=1)

    return run


def _files(folder: Path) -> list[Path]:
    return sorted(folder.iterdir())


def _read(path: Path) -> np.ndarray:
    if path.suffix == ".npz":
        with np.load(path) as archive:
            return archive[archive.files[0]]
    if path.suffix == ".gz":
        import nibabel

        volume: Any = nibabel.load(path)
        return np.asarray(volume.dataobj)
    return np.array(Image.open(path))


def _with_masks(options: Keywords) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each int64 mask, and its float32 probabilities with the classes first."""
    for mask_file, outputs in zip(_files(options["masks"]), _files(options["probabilities"]), strict=True):
        mask, values = _read(mask_file).astype(np.int64), _read(outputs).astype(np.float32)
        if values.shape == mask.shape:
            values = np.stack([255 - values, values])
        elif values.shape[:-1] == mask.shape:
            values = np.moveaxis(values, -1, 0)
        yield mask, values / values.sum(axis=0)
