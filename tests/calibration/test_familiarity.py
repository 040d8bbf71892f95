import math
from dataclasses import replace

import pytest
import torch

from seg_uncertainty.calibration.familiarity import ImageSummary, fit_familiarity
from seg_uncertainty.core.prediction import derive_prediction
from tests.predictions import part, synthetic, without_data


def summary_of(*blocks):
    summary = ImageSummary()
    for block in blocks:
        summary.update(block)
    return summary


def scene(share=0.5, entropy=0.1):
    """An image with this share of class 1, and this entropy everywhere."""
    ones = (torch.arange(1000) < 1000 * share).float()[None]
    probs = torch.stack([1 - ones, ones], dim=1)
    prediction = derive_prediction(probs, probs * 0, mutual_information=ones * 0)
    return summary_of(replace(prediction, entropy=torch.full_like(ones, entropy)))


def test_the_score_by_hand():
    familiarity = fit_familiarity([scene()])
    hellinger = math.sqrt(1 - math.sqrt(0.5))
    assert familiarity.score(scene()) == 0
    expected = math.hypot(math.log(5) / 0.4, hellinger / 0.15)
    assert familiarity.score(scene(1.0, 0.5)) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("image", "flagged"),
    [((0.6, 0.13), False), ((0.5, 0.6), True), ((0.5, 0.001), True), ((0.0, 0.1), True)],
    ids=["much the same", "doubtful", "too sure", "another mix of classes"],
)
def test_what_is_flagged_beside_frames_that_barely_differ(image, flagged):
    familiarity = fit_familiarity([scene(0.5 + index / 1000) for index in range(10)])
    assert familiarity.is_unfamiliar(familiarity.score(scene(*image))) == flagged


def test_about_one_in_a_hundred_of_a_varied_set_is_flagged():
    generator = torch.Generator().manual_seed(0)
    draws = torch.rand(1200, generator=generator), (torch.randn(1200, generator=generator) - 4).exp()
    scenes = [scene(share, entropy) for share, entropy in torch.stack(draws, dim=1).tolist()]
    familiarity = fit_familiarity(scenes[:400])
    assert 1 <= sum(familiarity.is_unfamiliar(familiarity.score(image)) for image in scenes[400:]) <= 20


def test_blocks_equal_the_whole_and_pixels_without_data_are_left_out():
    prediction, target, _ = synthetic(images=1)
    top, bottom = (part(prediction, window=(rows, slice(None))) for rows in (slice(9), slice(9, None)))
    torch.testing.assert_close(summary_of(top, bottom).means(), summary_of(prediction).means())
    valid = torch.zeros_like(target, dtype=torch.bool)
    assert fit_familiarity([summary_of(top)]).score(summary_of(without_data(prediction, valid))) == 0
    valid[:, :9] = True
    torch.testing.assert_close(summary_of(without_data(prediction, valid)).means(), summary_of(top).means())


def test_a_small_structure_that_shrinks_or_is_missed_is_flagged():
    familiarity = fit_familiarity([scene(0.03 + index / 1000) for index in range(10)])
    flagged = [familiarity.is_unfamiliar(familiarity.score(scene(share))) for share in (0.04, 0.01, 0)]
    assert flagged == [False, True, True]
