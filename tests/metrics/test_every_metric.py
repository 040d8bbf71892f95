"""The laws that every metric obeys. A new metric needs one line in METRICS, and its oracle."""

import json
from functools import partial
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import confusion_matrix

from seg_uncertainty.core.classes import VOID
from seg_uncertainty.core.prediction import map_tensors
from seg_uncertainty.metrics.detection import ErrorDetection
from seg_uncertainty.metrics.metric import Metric, ScoredBatch
from seg_uncertainty.metrics.overlap import Confusion, Overlap
from seg_uncertainty.metrics.probability import ProbabilityQuality, SetQuality
from tests.metrics import oracles
from tests.metrics.oracles import assert_same
from tests.predictions import part, synthetic, with_calibrated_fields, without_data

CLASSES = 4
SCORES = ("variance", "entropy", "mutual_information", "confidence", "error_probability", "set_size")


def confusion(batch):
    labelled = batch.target >= 0
    pairs = batch.target[labelled], batch.prediction.labels[labelled]
    return {"confusion": confusion_matrix(*pairs, labels=range(CLASSES)).tolist()}


# How to make the metric, its independent answer, and how far the two may differ.
METRICS = {
    "overlap": (partial(Overlap, CLASSES), oracles.overlap, 1e-12),
    "confusion": (partial(Confusion, CLASSES), confusion, 0),
    "sets": (SetQuality, oracles.label_sets, 1e-12),
    **{
        field: (partial(ProbabilityQuality, field), partial(oracles.probability, field), 1e-6)
        for field in ("probs", "calibrated_probs")
    },
    **{
        score: (partial(ErrorDetection, score), partial(oracles.detection, score), 1e-3)
        for score in (*SCORES, "single_pass")
    },
}


@pytest.fixture(scope="module", params=METRICS)
def metric(request):
    make, oracle, tolerance = METRICS[request.param]

    def count(*batches):
        counted = make()
        for batch in batches:
            counted.update(batch)
        return counted

    return SimpleNamespace(count=count, oracle=oracle, tolerance=tolerance)


def batch_of(**options):
    prediction, target, single_pass = synthetic(classes=CLASSES, **options)
    return ScoredBatch(with_calibrated_fields(prediction), target, single_pass)


def piece(batch, images=slice(None), rows=slice(None), same_image=False):
    prediction = part(batch.prediction, images, (rows, slice(None)))
    return ScoredBatch(prediction, batch.target[images, rows], batch.single_pass[images, :, rows], same_image)


WHOLE = batch_of(images=6, shape=(12, 10))


def test_every_metric_is_listed():
    assert {type(make()) for make, *_ in METRICS.values()} == set(Metric.__subclasses__())


@pytest.mark.parametrize(
    "options",
    [
        {"shape": (48, 48)},
        {"shape": (12, 12, 16)},
        {"shape": (48, 48), "sharpness": 0.05},
        {"shape": (48, 48), "sharpness": 25.0, "temperature": 8.0},
    ],
    ids=["2d", "3d", "nearly uniform", "saturated"],
)
def test_equals_its_oracle(metric, options):
    batch = batch_of(**options)
    expected = metric.oracle(batch)
    figures = metric.count(batch).compute()
    assert_same({key: figures[key] for key in expected}, expected, metric.tolerance)


@given(cuts=st.lists(st.integers(0, 6), max_size=3))
def test_merged_shards_equal_the_whole(metric, cuts):
    edges = [0, *sorted(cuts), 6]
    merged = metric.count()
    for start, stop in reversed(list(pairwise(edges))):
        merged.merge(metric.count(*[piece(WHOLE, slice(start, stop))] * (stop > start)))
    assert_same(merged.sums, metric.count(WHOLE).sums)


def test_blocks_of_a_batch_equal_the_whole(metric):
    blocks = [piece(WHOLE, rows=slice(row, row + 5), same_image=row > 0) for row in (0, 5, 10)]
    assert_same(metric.count(*blocks).compute(), metric.count(WHOLE).compute())


def test_state_restores(metric):
    counted, restored = metric.count(WHOLE), metric.count()
    restored.restore(counted.state())
    assert restored.compute() == counted.compute()


def test_sums_are_wide_and_of_fixed_size(metric):
    empty, full = metric.count().sums, metric.count(WHOLE, WHOLE).sums
    assert {name: values.shape for name, values in empty.items()} == {n: v.shape for n, v in full.items()}
    assert all(values.dtype in (np.int64, np.float64) for values in full.values())


def test_what_lies_under_void_pixels_does_not_count(metric):
    labelled = WHOLE.target != VOID
    single_pass = WHOLE.single_pass.where(labelled[:, None], torch.nan)
    blanked = ScoredBatch(without_data(WHOLE.prediction, labelled), WHOLE.target, single_pass)
    assert metric.count(blanked).compute() == metric.count(WHOLE).compute()


def test_a_wholly_void_mask_counts_for_nothing(metric):
    void = ScoredBatch(WHOLE.prediction, torch.full_like(WHOLE.target, VOID), WHOLE.single_pass)
    assert metric.count(void).compute() == metric.count().compute()
    assert metric.count(void, WHOLE).compute() == metric.count(WHOLE).compute()


@pytest.mark.parametrize("shift", [0, 1, None], ids=["all right", "all wrong", "no pixel"])
def test_extremes_give_strict_json(metric, shift):
    labels = WHOLE.prediction.labels
    batches = (
        []
        if shift is None
        else [ScoredBatch(WHOLE.prediction, (labels + shift) % CLASSES, WHOLE.single_pass)]
    )
    figures = metric.count(*batches).compute()
    assert json.loads(json.dumps(figures, allow_nan=False)) == figures


def test_leaves_its_inputs_unchanged(metric):
    batch = batch_of(images=6, shape=(12, 10), void=0.0)
    untouched = batch_of(images=6, shape=(12, 10), void=0.0)
    metric.count(batch)
    torch.testing.assert_close(vars(batch.prediction), vars(untouched.prediction), rtol=0, atol=0)
    assert torch.equal(batch.target, untouched.target)


@pytest.mark.cuda
def test_cuda_equals_the_cpu(metric):
    moved = ScoredBatch(
        map_tensors(WHOLE.prediction, torch.Tensor.cuda), WHOLE.target.cuda(), WHOLE.single_pass.cuda()
    )
    assert_same(metric.count(moved).compute(), metric.count(WHOLE).compute(), 1e-3)
