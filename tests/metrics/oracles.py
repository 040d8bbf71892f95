"""The metrics by their definitions, from every pixel, in float64 or by scikit-learn."""

from itertools import pairwise

import numpy as np
import pytest
from sklearn import metrics


def assert_same(found, expected, tolerance=1e-9):
    """Compare nested figures."""
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        for key in expected:
            assert_same(found[key], expected[key], tolerance)
    elif isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair, tolerance)
    elif isinstance(expected, np.ndarray):
        assert np.abs(found - expected).max() <= tolerance
    else:
        assert found == pytest.approx(expected, abs=tolerance)


def labelled(batch, tensor):
    """`(N,)` or `(N, K)` at the labelled pixels."""
    values = tensor if tensor.ndim == batch.target.ndim else tensor.movedim(1, -1)
    values = values[batch.target >= 0]
    return (values.double() if values.is_floating_point() else values).numpy()


def overlap(batch):
    truth, labels = labelled(batch, batch.target), labelled(batch, batch.prediction.labels)
    variance = labelled(batch, batch.prediction.variance)
    precision, recall, dice, pixels = metrics.precision_recall_fscore_support(truth, labels)
    iou = metrics.jaccard_score(truth, labels, average=None)
    rows = [
        {
            "absent": False,
            "pixels": pixels[k],
            "predicted_pixels": (labels == k).sum(),
            "iou": iou[k],
            "dice": dice[k],
            "precision": precision[k],
            "recall": recall[k],
            "mean_variance": variance[truth == k].mean(),
        }
        for k in range(len(iou))
    ]
    return {
        "pixels": len(truth),
        "miou": iou.mean(),
        "mean_dice": dice.mean(),
        "pixel_accuracy": metrics.accuracy_score(truth, labels),
        "class_accuracy": metrics.balanced_accuracy_score(truth, labels),
        "classes": rows,
    }


def probability(field, batch):
    probs, truth = labelled(batch, getattr(batch.prediction, field)), labelled(batch, batch.target)
    confidence, right = probs.max(axis=1), labelled(batch, batch.prediction.labels) == truth
    edges = np.linspace(0, 1, 16)
    bins = [(low < confidence) & (confidence <= high) for low, high in pairwise(edges)]
    return {
        "nll": -np.log(probs[np.arange(len(truth)), truth].clip(min=2.0**-126)).mean(),
        "brier": np.square(probs - np.eye(probs.shape[1])[truth]).sum(axis=1).mean(),
        "ece": sum(b.mean() * abs(right[b].mean() - confidence[b].mean()) for b in bins if b.any()),
        "reliability": {
            "edges": edges.tolist(),
            "pixels": [b.sum() for b in bins],
            "confidence": [confidence[b].mean() if b.any() else None for b in bins],
            "accuracy": [right[b].mean() if b.any() else None for b in bins],
        },
    }


def risks(doubt, wrong):
    """The error rate of the k least doubtful pixels, for each k. Pixels that tie share their errors."""
    _, group, sizes = np.unique(doubt, return_inverse=True, return_counts=True)
    errors = np.repeat(np.bincount(group, wrong) / sizes, sizes)
    return errors.cumsum() / np.arange(1, len(errors) + 1)


def detection(score, batch):
    doubt = labelled(batch, batch.scores[score])
    if score in ("confidence", "single_pass"):
        probs = batch.prediction.probs if score == "confidence" else batch.single_pass
        doubt = labelled(batch, probs.double().sort(dim=1).values[:, :-1].sum(dim=1))
    wrong = labelled(batch, batch.prediction.labels != batch.target)
    return {
        "auroc": metrics.roc_auc_score(wrong, doubt),
        "ap": metrics.average_precision_score(wrong, doubt),
        "aurc": risks(doubt, wrong).mean(),
        "ause": (risks(doubt, wrong) - risks(wrong, wrong)).mean(),
    }


def label_sets(batch):
    sets = batch.prediction.label_sets.movedim(1, -1).numpy()
    missed = [
        1 - np.take_along_axis(image[truth >= 0], truth[truth >= 0][:, None], axis=1).mean()
        for image, truth in zip(sets, batch.target.numpy(), strict=True)
    ]
    return {"risk": np.mean(missed), "mean_size": labelled(batch, batch.prediction.label_sets).sum(1).mean()}
