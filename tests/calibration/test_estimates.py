from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
from scipy.stats import spearmanr
from sklearn.metrics import f1_score, jaccard_score

from seg_uncertainty.calibration.calibration import apply_calibration
from seg_uncertainty.calibration.estimates import Estimator, FolderCounts, hidden_range
from seg_uncertainty.calibration.expected import chances_of, expected_counts, true_class_chances, true_counts
from seg_uncertainty.calibration.held_out import HeldOut
from seg_uncertainty.calibration.samples import PixelSample
from seg_uncertainty.metrics.counts import error_rate, folder_figures, mean_dice, rank_correlation
from tests.calibration.fits import fit
from tests.predictions import synthetic, with_calibrated_fields, without_data


def counts(areas, wrong):
    """So many pixels predicted as each class, and these shares of them wrong. The first is for the last."""
    areas = np.asarray(areas, float)
    lost = areas * wrong
    return np.stack([areas, areas - lost, areas - lost + lost[..., ::-1]], axis=-2)


def images(count, seed, bias=1.0):
    """Expected and true counts, whose errors differ from image to image by more than was expected."""
    generator = np.random.default_rng(seed)
    areas, wrong = generator.uniform(200, 800, (count, 2)), generator.uniform(0.02, 0.2, (count, 2))
    return counts(areas, wrong), counts(areas, bias * wrong * generator.lognormal(0, 0.3, (count, 1)))


def estimator(expected, true, background=None):
    return Estimator(HeldOut(torch.from_numpy(expected), torch.from_numpy(true)), background)


def folder_estimate(fitted, expected, unfamiliar=0):
    """Of these images, the first few of which are unfamiliar."""
    folder = FolderCounts(expected.shape[-1])
    for index, each in enumerate(expected):
        fitted.add(folder, each, index < unfamiliar)
    return fitted.folder(folder)


def holds(interval, value):
    return interval.low <= value <= interval.high


def test_true_counts_give_scikit_learns_figures():
    prediction, target, _ = synthetic()
    found = true_counts(prediction.labels, target, 4).numpy()
    truth, labels = target[target >= 0], prediction.labels[target >= 0]
    scores = [score(truth, labels, average="macro") for score in (jaccard_score, f1_score)]
    np.testing.assert_allclose(folder_figures(found), [(truth == labels).double().mean(), *scores])
    assert mean_dice(found, [0]) == pytest.approx(f1_score(truth, labels, labels=[1, 2, 3], average="macro"))


def test_with_honest_probabilities_the_expected_counts_are_their_sums():
    prediction = with_calibrated_fields(synthetic()[0], temperature=1)
    valid = torch.rand(prediction.labels.shape, generator=torch.Generator().manual_seed(0)) < 0.8
    found = expected_counts(chances_of(blank := without_data(prediction, valid)), blank.labels)
    probs, labels = prediction.probs.movedim(1, -1)[valid].double(), prediction.labels[valid]
    chosen = torch.eye(4).double()[labels]
    np.testing.assert_allclose(found, torch.stack([chosen, chosen * probs, probs]).sum(dim=1), rtol=1e-5)


def test_a_sure_networks_error_goes_to_the_class_that_the_second_opinion_sees():
    probs, opinion = torch.tensor([[1.0, 0, 0]]), torch.tensor([[0.2, 0.2, 0.6]])
    for advice, expected in ((None, [0.6, 0.2, 0.2]), (opinion, [0.6, 0.1, 0.3])):
        found = true_class_chances(probs, torch.tensor([0]), torch.tensor([0.4]), advice)
        assert found[0].tolist() == pytest.approx(expected)


def test_a_weighted_sample_in_blocks_estimates_a_sum_without_bias():
    generator, totals = torch.Generator().manual_seed(0), []
    values = torch.rand(2, 3000, generator=generator) ** 8
    for _ in range(100):
        sample = PixelSample()
        for block in values:
            sample.offer(block >= 0, lambda at, block=block: [block[at]], 400, generator, block.sqrt() + 0.02)
        sample.shrink(200)
        totals.append(float(sample.stands_for() @ sample.fields[0]))
    assert np.mean(totals) == pytest.approx(float(values.sum()), rel=0.02)


def test_the_intervals_cover_nine_in_ten_also_of_biased_estimates():
    covered = {"error": [], "dice": [], "area": [], "folder": []}
    widths = []
    for seed in range(60):
        fitted, (expected, true) = estimator(*images(40, seed, 1.4)), images(20, 1000 + seed, 1.4)
        for ours, theirs in zip(expected, true, strict=True):
            covered["error"] += [holds(fitted.error_rate(ours, False), error_rate(theirs))]
            covered["dice"] += [holds(fitted.dice(ours, False), mean_dice(theirs))]
            covered["area"] += [holds(fitted.areas(ours, ours[2], False)[0], theirs[2, 0])]
        miou = folder_estimate(fitted, expected)["miou"]
        covered["folder"] += [miou["low"] <= folder_figures(true.sum(axis=0))[1] <= miou["high"]]
        widths.append(miou["high"] - miou["low"])
    assert np.mean(covered.pop("folder")) >= 0.87 and np.mean(widths) < 0.12
    assert [np.mean(each) for each in covered.values()] == pytest.approx([0.9] * 3, abs=0.04)


def place(generator, frames, motion):
    """A clip of six classes. Its frames differ `motion` times as much as places do, and look as easy."""

    def varied(spread, count):
        own = generator.lognormal(0, spread, count)
        return own * generator.lognormal(0, spread * motion, (frames, count))

    areas = 500 * varied(0.4, 6)
    return counts(areas, 0.1), counts(areas, 0.1 * varied(0.3, 6))


def folder_interval(calibration, folder):
    """Whether it is trusted, whether it holds the true mIoU, and its width."""
    found = folder_estimate(estimator(*calibration), folder[0])
    low, high = found["miou"]["low"], found["miou"]["high"]
    return found["trusted"], low <= folder_figures(folder[1].sum(axis=0))[1] <= high, high - low


@pytest.mark.parametrize("motion", [0.25, 1])
def test_a_calibration_on_one_clip_covers_another_place_and_stays_narrow_at_its_own(motion):
    generator, same, other = np.random.default_rng(0), [], []
    for _ in range(50):
        clip = np.array(place(generator, 112, motion))
        same.append(folder_interval(clip[:, :12], clip[:, 12:]))
        other.append(folder_interval(clip[:, :12], place(generator, 100, motion)))
    trusted = [each for each in other if each[0]]
    (_, covered, width), (*at_home, narrow) = np.mean(trusted, axis=0), np.mean(same, axis=0)
    assert len(trusted) >= 45 and min(covered, *at_home) >= 0.8
    assert width < 0.15 and narrow < 0.04 * motion


def test_copies_of_one_frame_speak_only_for_that_frame():
    generator = np.random.default_rng(0)
    still, other = (place(generator, 12, 0) for _ in range(2))
    assert folder_interval(still, still)[0] and folder_interval(still, other) == (False, True, 1)


def test_an_interval_widens_beyond_what_the_calibration_saw():
    alike = counts(np.full((20, 2), 500), 0.1)
    inside, beyond = (
        estimator(alike, alike).error_rate(counts([500, 500], rate), False) for rate in (0.1, 0.3)
    )
    assert inside.high == pytest.approx(0.1)
    assert beyond.low < 0.2 and beyond.high > 0.4


def test_the_intervals_of_single_images_hold_at_another_place_than_the_calibrations():
    generator, at_home, away = np.random.default_rng(0), [], []
    for _ in range(40):
        clip = np.array(place(generator, 60, 0.25))
        fitted = estimator(*clip[:, :40])
        for found, frames in ((at_home, clip[:, 40:]), (away, place(generator, 20, 0.25))):
            for ours, theirs in zip(*frames, strict=True):
                found.append(holds(fitted.error_rate(ours, False), error_rate(theirs)))
    assert np.mean(at_home) == pytest.approx(0.9, abs=0.04) and np.mean(away) > 0.8


def test_nothing_is_promised_of_unfamiliar_images_or_from_too_few():
    expected, true = images(30, 0)
    for fitted, strange, reason in (
        (estimator(expected[:8], true[:8]), 0, "8 distinct images"),
        (estimator(expected, true), 7, "7 of 30"),
    ):
        assert fitted.dice(expected[0], bool(strange))[1:] == (0, 1)
        folder = folder_estimate(fitted, expected, strange)
        assert not folder["trusted"] and reason in folder["reason"]
        assert folder["miou"] == {"value": None, "low": 0, "high": 1}
    assert folder_estimate(fitted, expected, 6)["trusted"]


@pytest.mark.parametrize("void", [None, 2])
def test_the_hidden_range_is_that_of_every_truth_that_a_few_pixels_could_have(void):
    known, labels = np.array([[30, 8, 2], [26, 5, 1], [29, 7, 4]], float), [0, 0, 0, 0, 1, 1]
    figures = []
    for truth in map(np.array, product(range(3), repeat=len(labels))):
        more = [np.bincount(each, minlength=3) for each in (labels, truth[truth == labels], truth)]
        figures.append(folder_figures(known + more, void, background=0))
    worst, best = hidden_range(known, np.bincount(labels, minlength=3), void, background=0)
    np.testing.assert_allclose(best, np.max(figures, axis=0))
    # The bound may share one pixel out among several classes.
    assert (worst <= np.min(figures, axis=0) + 1e-9).all()
    np.testing.assert_allclose(worst, np.min(figures, axis=0), atol=0.003)


@pytest.mark.parametrize(("wrong", "size"), [(0, 1), (1, 1), (1, 20)], ids=["right", "wrong", "large"])
def test_a_folders_interval_holds_whatever_its_unfamiliar_images_hide(wrong, size):
    fitted, (expected, true) = estimator(*images(60, 0)), images(20, 1)
    clear = folder_estimate(fitted, expected)["miou"]
    expected[:3] *= size
    true[:3] = counts(expected[:3, 0], wrong)
    found = folder_estimate(fitted, expected, unfamiliar=3)
    for name, value in zip(("pixel_accuracy", "miou", "mean_dice"), folder_figures(true.sum(0)), strict=True):
        assert found["trusted"] and found[name]["low"] <= value <= found[name]["high"]
    assert clear["high"] - clear["low"] < 0.1


def test_the_foregrounds_dice_is_estimated_where_there_is_a_background_and_a_foreground():
    calibration, (expected, true) = images(40, 0, 1.4), images(20, 1, 1.4)
    assert "foreground_dice" not in folder_estimate(estimator(*calibration), expected)
    fitted = estimator(*calibration, background=0)
    predicted, right, labelled = true.sum(axis=0)[:, 1]
    dice = folder_estimate(fitted, expected)["foreground_dice"]
    assert dice["low"] < 2 * right / (predicted + labelled) < dice["high"] < dice["low"] + 0.1
    blank = counts(np.tile([1000, 0], (20, 1)), 0.0)
    mostly_blank = [np.concatenate([each[:10], blank]) for each in calibration]
    assert folder_estimate(estimator(*mostly_blank, background=0), blank)["foreground_dice"]["value"] is None


def test_errors_that_are_expected_of_an_absent_class_count_in_the_error_rate():
    blank = counts(np.tile([1000, 0], (20, 1)), 0.01)
    fitted = estimator(blank, np.where([[0], [1], [0]], blank, blank[:, :1]))
    assert fitted.error_rate(counts([1000, 0], 0.02), False).value == pytest.approx(0.02)


@pytest.mark.parametrize("wrong", [0, 0.99])
def test_a_calibration_that_saw_one_outcome_only_is_not_trusted(wrong):
    alike = counts(np.full((20, 2), 500), wrong)
    assert "almost all" in folder_estimate(estimator(alike, alike), alike)["reason"]


def test_a_missed_structure_has_a_low_dice_and_an_absent_one_none():
    nothing, suspected = counts([1000, 0], 0.001), counts([1000, 0], 0.4)
    always, _ = images(20, 0)
    sometimes = np.concatenate([always[:10], [counts([1000, 0], 0)] * 10])
    assert estimator(always, always, 0).dice(nothing, False).value == 0
    assert np.isnan(estimator(sometimes, sometimes, 0).dice(nothing, False).value)
    assert estimator(sometimes, sometimes, 0).dice(suspected, False).value == 0


def test_dice_is_the_order_for_small_structures_only():
    generator = np.random.default_rng(0)
    small = counts(
        np.c_[np.full(40, 1e4), generator.uniform(10, 900, 40)], generator.uniform(0, 0.004, (40, 2))
    )
    assert estimator(small, small, 0).prefers_dice() and not estimator(small, small).prefers_dice()
    few = small[:4]
    assert estimator(few, few, 0).prefers_dice() and not estimator(few, few, 1).prefers_dice()


def test_the_rank_correlation_is_spearmans_with_ties_and_gaps():
    first, second = np.random.default_rng(0).integers(0, 6, (2, 50)).astype(float)
    first[:3] = np.nan
    assert rank_correlation(first, second) == pytest.approx(spearmanr(first[3:], second[3:]).statistic)


def test_an_image_is_judged_by_a_fit_that_saw_neither_it_nor_its_neighbours():
    prediction, target, _ = synthetic(images=8, void=0)
    target[:2] = (prediction.labels[:2] + 1) % 4
    held_out = fit(prediction, target).held_out
    expected, true = error_rate(held_out.expected.numpy()), error_rate(held_out.true.numpy())
    assert true[:2].tolist() == [1, 1] and expected[:2].mean() == pytest.approx(true[2:].mean(), abs=0.04)


def test_the_error_model_is_blind_to_boxes_that_hold_most_of_an_image():
    prediction = synthetic(images=1, shape=(60, 60))[0]
    flipped = replace(prediction, probs=prediction.probs.clone(), labels=prediction.labels.clone())
    flipped.probs[..., 10:, :] = flipped.probs[..., 10:, :].flip(1)
    for side, same in ((24, True), (60, False)):
        fitted = fit(*synthetic(shape=(side, side))[:2])
        one, other = (
            apply_calibration(fitted, each).error_probability[0, :5] for each in (prediction, flipped)
        )
        assert torch.equal(one, other) == same


def test_an_image_without_data_has_no_figures():
    fitted, nothing = estimator(*images(20, 0), 0), np.zeros((3, 2))
    assert np.isnan([fitted.error_rate(nothing, False), fitted.dice(nothing, False)]).all()
