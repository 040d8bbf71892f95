import numpy as np
import pytest
import torch
from scipy.special import expit, logit

from seg_uncertainty.calibration.objects import (
    CountedImage,
    ObjectCount,
    ObjectEvidence,
    UsualObjects,
    fit_object_model,
)
from seg_uncertainty.core.classes import VOID
from seg_uncertainty.core.prediction import derive_prediction
from seg_uncertainty.core.windows import whole
from seg_uncertainty.findings.objects import is_false, is_missed, object_layers, predicted_and_missed
from seg_uncertainty.results.full_fields import LayerStore


def test_what_only_the_second_opinion_sees_is_missed_and_void_judges_nothing(gpu):
    network, opinion = torch.full((2, 1, 12, 12), 0.1)
    network[0, :3, :3], network[0, 9:, :3] = 0.9, 0.6
    opinion[0, :4, :4], opinion[0, 8:, 8:] = 0.8, 0.7
    network, opinion = (torch.stack([1 - each, each], dim=1).to("cuda") for each in (network, opinion))
    prediction = derive_prediction(network, opinion_probs=opinion)
    target = np.zeros((12, 12), np.int16)
    target[:3, :3], target[9:, :3] = 1, VOID
    store = LayerStore((12, 12), None)
    store.add(
        whole((12, 12)),
        {"labels": prediction.labels[0].cpu().numpy(), "target": target} | object_layers(prediction),
    )
    found = predicted_and_missed(store.fields(), [0])
    assert found["start"].tolist() == [[0, 0], [9, 0], [8, 8]]
    assert is_missed(found).tolist() == [False, False, True]
    assert found["support"] / found["pixels"] == pytest.approx([0.8, 0.1, 0.7])
    np.testing.assert_array_equal(is_false(found), [0, np.nan, 1])


def example(rng):
    """Objects are real by a known chance, and a few real ones have no piece."""
    count = rng.poisson(8)
    confidence = rng.uniform(0.5, 0.99, count)
    real = rng.random(count) < expit(2 * logit(confidence) - 3)
    evidence = ObjectEvidence(
        np.zeros(count, int), np.zeros(count, bool), rng.integers(20, 200, count), confidence, confidence
    )
    return CountedImage(evidence, 1.0 - real, np.array([real.sum() + rng.poisson(0.5)]))


def test_a_calibration_gives_the_true_chance_and_intervals_that_hold_nine_times_in_ten():
    rng = np.random.default_rng(0)
    model = fit_object_model([example(rng) for _ in range(300)], UsualObjects(opinion=False))
    errors, covered = [], []
    for evidence, _, [true] in (example(rng) for _ in range(1000)):
        doubts = model.doubts(evidence)
        errors += [*(doubts - expit(3 - 2 * logit(evidence.confidence)))]
        low, high = model.estimate(evidence, doubts, 0).interval
        covered.append(low <= true <= high)
    assert np.abs(errors).mean() < 0.03 and 0.86 < np.mean(covered) < 0.95


def test_a_few_images_give_no_interval():
    rng = np.random.default_rng(0)
    model = fit_object_model([example(rng) for _ in range(19)], UsualObjects(opinion=False))
    evidence = example(rng).evidence
    assert model.estimate(evidence, model.doubts(evidence), 0).interval is None


@pytest.mark.parametrize(
    ("sure", "doubtful", "expected"),
    [
        ([90], 20, 1),
        ([90] * 4, 3, 4),
        ([90] * 20, 9, 22),
        ([90] * 20, 1, 21),
        ([90] * 8 + [400] * 2, 9, 12),
        ([], 2, 0),
    ],
)
def test_doubtful_objects_count_only_in_place_of_those_that_may_touch(sure, doubtful, expected):
    pixels, confidence = np.array(sure + [30] * doubtful), np.array([0.95] * len(sure) + [0.55] * doubtful)
    evidence = ObjectEvidence(
        np.ones_like(pixels), np.zeros(len(pixels), bool), pixels, confidence, confidence
    )
    judge = UsualObjects(opinion=False)
    assert judge.estimate(evidence, judge.doubts(evidence), 1) == ObjectCount(expected)
