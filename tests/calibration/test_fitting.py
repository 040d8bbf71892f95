from dataclasses import replace

import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch.nn import functional as F

from seg_uncertainty.calibration import fitting
from seg_uncertainty.calibration.calibration import apply_calibration, serialize
from seg_uncertainty.calibration.error_model import HALO
from seg_uncertainty.calibration.fitting import CalibrationFitter, check_risk, split_images
from seg_uncertainty.calibration.samples import PixelSample
from seg_uncertainty.core.classes import VOID
from seg_uncertainty.core.errors import InputError, SegUncertaintyWarning
from seg_uncertainty.core.prediction import Block, map_tensors, tensors_of
from seg_uncertainty.core.windows import grid, part_of
from seg_uncertainty.metrics.suite import MetricSuite
from tests.calibration.fits import BINDING, fit
from tests.predictions import part, synthetic, without_data


def test_on_new_images_the_calibrated_fields_are_honest(calibration):
    raw, target, _ = synthetic(seed=1, images=40, temperature=2.0)
    prediction, suite = apply_calibration(calibration, raw), MetricSuite(4)
    suite.update(prediction, target)
    figures = suite.compute()
    assert calibration.temperature == pytest.approx(2.0, rel=0.06)
    assert figures["calibrated"]["ece"] < 0.02 < 0.1 < figures["ece"]
    assert 0.04 < figures["label_sets"]["risk"] <= 0.1
    true_chance = 1 - (raw.probs.log() / 2).softmax(dim=1).amax(dim=1)
    assert (prediction.error_probability - true_chance).abs().mean() < 0.05
    assert prediction.label_sets.gather(1, raw.labels[:, None]).all()
    assert all(getattr(prediction, name) is tensor for name, tensor in tensors_of(raw).items())


def test_the_error_model_learns_from_the_class_and_the_neighbourhood():
    def scene(seed):
        """Pixels are wrong where they are of class 0, or alone in their class; confidence does not tell."""
        prediction = synthetic(seed, images=8, sharpness=6.0)[0]
        own = F.avg_pool2d(prediction.probs, 3, 1, 1, count_include_pad=False)
        wrong = (prediction.labels == 0) | (own.gather(1, prediction.labels[:, None])[:, 0] < 0.22)
        return prediction, (prediction.labels + wrong) % 4, wrong.flatten()

    prediction, _, wrong = scene(1)
    errors = apply_calibration(fit(*scene(0)[:2]), prediction).error_probability
    assert (
        roc_auc_score(wrong, errors.flatten())
        > 0.95
        > 0.7
        > roc_auc_score(wrong, -prediction.confidence.flatten())
    )


@pytest.mark.parametrize("shape", [(2 * HALO + 30, 9), (3, 2 * HALO + 30, 2)], ids=["2d", "3d"])
def test_a_window_with_its_halo_gives_the_result_of_the_whole(calibration, shape):
    prediction = synthetic(images=1, shape=shape)[0]
    whole = apply_calibration(calibration, prediction).error_probability
    window = part(prediction, window=(slice(10, 20 + 2 * HALO), slice(None)))
    inner = apply_calibration(calibration, window).error_probability[..., HALO:-HALO, :]
    torch.testing.assert_close(inner, whole[..., 10 + HALO : 20 + HALO, :])


def test_pixels_without_data_act_like_the_image_s_edge(calibration):
    prediction, target, _ = synthetic()
    valid = torch.ones_like(target, dtype=torch.bool)
    valid[:, 15:] = False
    cropped = apply_calibration(calibration, part(prediction, window=(slice(15), slice(None))))
    holed = without_data(prediction, valid)
    errors = apply_calibration(calibration, holed).error_probability
    torch.testing.assert_close(errors[:, :15], cropped.error_probability)
    top = part(prediction, window=(slice(15), slice(None)))
    assert serialize(fit(holed, target)) == serialize(fit(top, target[:, :15]))


def test_the_seed_alone_decides_the_fit():
    prediction, target, _ = synthetic()
    state = torch.get_rng_state()
    plain = serialize(fit(prediction, target, risk=0.3))
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        fitter = CalibrationFitter(risk=0.3)
        for image in range(4):
            fitter.add(part(prediction, [image]), target[[image]])
        assert serialize(fitter.finish(BINDING)) == plain
    assert serialize(fit(prediction, target, risk=0.3, seed=1)) != plain
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("options", "shift"),
    [
        ({"classes": 2, "shape": (1, 1)}, 0),
        ({"classes": 300}, 1),
        ({"sharpness": 200.0}, 0),
        ({"sharpness": 0.0}, 1),
    ],
    ids=["one pixel", "300 classes", "saturated", "constant"],
)
@pytest.mark.filterwarnings("ignore:the network is wrong on")
def test_images_that_are_all_right_or_all_wrong_fit(options, shift):
    prediction = synthetic(images=2, **options)[0]
    target = (prediction.labels + shift) % prediction.probs.shape[1]
    result = apply_calibration(fit(prediction, target, risk=0.5), prediction)
    assert all(tensor.isfinite().all() for tensor in tensors_of(result).values())
    assert (result.error_probability - shift).abs().quantile(0.99) < 0.2  # a tie stays doubtful


@pytest.mark.filterwarnings("ignore:the network is wrong on")
def test_a_calibration_without_errors_ranks_pixels_as_the_confidence_does():
    faultless = synthetic(images=4)[0]
    prediction, target, _ = synthetic(seed=1, images=4)
    errors = apply_calibration(fit(faultless, faultless.labels), prediction).error_probability
    wrong = (prediction.labels != target).flatten()
    expected = roc_auc_score(wrong, -prediction.confidence.flatten())
    assert roc_auc_score(wrong, errors.flatten()) == pytest.approx(expected, abs=1e-3)
    assert errors.mean() < 0.01


def test_blocks_belong_to_their_own_images():
    prediction, target, _ = synthetic(images=3)
    fitter = CalibrationFitter(risk=0.5)
    with fitter.adding((24, 24), None) as take:
        for window in grid((24, 24), (10, 24)):
            take(Block(window, part(prediction, window=window), part_of(target, window)))
    wrong = (target != VOID) & (target != prediction.labels)
    assert [image.wrong.seen for image in fitter.images] == wrong.sum(dim=(1, 2)).tolist()


def test_what_is_kept_does_not_grow_with_the_images(monkeypatch):
    monkeypatch.setattr(fitting, "_PIXELS", 1024)
    prediction, target, _ = synthetic(images=1)
    fitter = CalibrationFitter(risk=0.1)
    for _ in range(20):
        fitter.add(prediction, target)
        for kind in ("features", "labelled", "wrong"):
            assert sum(len(getattr(image, kind).fields[0]) for image in fitter.images) <= 1024


def test_a_sample_is_uniform_over_unequal_blocks():
    sample, generator = PixelSample(), torch.Generator().manual_seed(0)
    for start, size in ((0, 18_000), (18_000, 2000)):
        sample.offer(
            torch.ones(size, dtype=torch.bool), lambda at, start=start: [at + start], 4000, generator
        )
    sample.shrink(2000)
    (kept,) = sample.fields
    assert (sample.seen, len(kept.unique())) == (20_000, 2000)
    assert torch.bincount(kept // 2000).tolist() == pytest.approx([200] * 10, abs=50)


@pytest.mark.parametrize(("count", "sizes"), [(20, (1, 19)), (30, (11, 19)), (101, (51, 50))])
def test_the_images_of_the_label_sets_fit_nothing_else(count, sizes):
    models, sets = split_images(range(count), 0.05, torch.Generator())
    assert (len(models), len(sets)) == sizes
    assert sorted(models + sets) == list(range(count))


def test_too_few_labelled_images_are_refused():
    prediction, target, _ = synthetic(images=10)
    target[0] = VOID
    with pytest.raises(InputError, match=r"a risk of 0.1 needs at least 10 images with masks .* there are 9"):
        fit(prediction, target, risk=0.1)
    with pytest.raises(InputError, match="are all void"):
        fit(prediction, torch.full_like(target, VOID))


@pytest.mark.parametrize("risk", [0, 1, 5, -0.1, float("nan"), "0.05", True])
def test_a_risk_that_is_no_probability_is_refused(risk):
    with pytest.raises(InputError, match="between 0 and 1, such as"):
        check_risk(risk)


@pytest.mark.cuda
def test_cuda_equals_the_cpu(calibration):
    prediction, target, _ = synthetic()
    moved = map_tensors(prediction, torch.Tensor.cuda)
    expected, found = (
        replace(apply_calibration(calibration, each), label_sets=None) for each in (prediction, moved)
    )
    torch.testing.assert_close(vars(found), vars(expected), check_device=False, atol=1e-3, rtol=0)
    assert fit(moved, target).temperature == pytest.approx(fit(prediction, target).temperature, rel=1e-3)


@pytest.mark.parametrize(
    ("errors", "message"), [(0, "only 0 of"), (5, "only 5 of"), (2290, "99.4%"), (2304, "100")]
)
def test_a_fit_with_next_to_no_errors_or_nothing_else_is_not_trusted(errors, message):
    prediction = synthetic()[0]
    target = prediction.labels.clone()
    target.view(-1)[:errors] = (target.view(-1)[:errors] + 1) % 4
    with pytest.warns(SegUncertaintyWarning, match=f"{message}.*so it cannot (learn|be trusted)"):
        fit(prediction, target)
