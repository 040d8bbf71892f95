import json

import numpy as np
import pytest
import torch
from sklearn.metrics import jaccard_score, roc_auc_score
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import seg_uncertainty as su
from tests.inference.nets import batches_for, noise, noisy_labels, pointwise


def evaluator_for(model, **options):
    return su.EpistemicEvaluator(model, **{"samples": 5, "backend": "einsum", **options})


@pytest.fixture(scope="module")
def calibration():
    model = pointwise()
    return evaluator_for(model).calibrate(batches_for(model), risk=0.3)


@pytest.mark.parametrize("options", [{}, {"plan": False}, {"flips": True}, {"tile": 8, "overlap": 3}])
def test_predict_reduces_what_sample_yields(options):
    evaluator, images = evaluator_for(pointwise(), **options), noise(2, 2, 13, 17)
    samples, found = torch.cat(list(evaluator.sample(images))).double(), evaluator.predict(images)
    torch.testing.assert_close(found.probs, samples.mean(0).float())
    torch.testing.assert_close(found.variance, samples.var(0, correction=0).sum(1).float())


@pytest.mark.parametrize("tile", [None, 16])
def test_evaluate_pools_every_labelled_pixel_of_every_batch(tile):
    model, images = pointwise(), noise(7, 2, 24, 20)
    masks = noisy_labels(model, images)
    masks[0], masks[3, :5] = 255, 255
    evaluator = evaluator_for(model, tile=tile)
    metrics = evaluator.evaluate(DataLoader(TensorDataset(images, masks), batch_size=3))
    found, known = evaluator.predict(images), masks != 255
    wrong = (found.labels != masks)[known]
    assert (metrics["images"], metrics["pixels"]) == (7, known.sum())
    assert metrics["miou"] == pytest.approx(jaccard_score(masks[known], found.labels[known], average="macro"))
    one_pass = model(images).detach().softmax(1).amax(1)
    for name, score in (("variance", found.variance), ("single_pass", -one_pass)):
        expected = roc_auc_score(wrong, score[known])
        assert metrics["error_detection"][name]["auroc"] == pytest.approx(expected, abs=0.002)


@pytest.mark.parametrize(
    "save",
    [
        lambda masks: masks[:, None],
        lambda masks: masks.to(torch.uint8),
        lambda masks: masks.to(torch.uint16),
        lambda masks: masks[:, None].float(),
        lambda masks: masks.bool(),
        lambda masks: masks.numpy().astype(np.int16),
    ],
)
def test_masks_of_any_whole_type_give_the_same_metrics(save):
    model = pointwise(classes=2)
    evaluator, [(images, masks)] = evaluator_for(model), batches_for(model, 1)
    assert evaluator.evaluate([(images, save(masks))]) == evaluator.evaluate([(images, masks)])


@pytest.mark.parametrize("method", ["evaluate", "calibrate"])
@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (lambda images, masks: (images, masks + 1), "hold 3, but the network's classes are 0 to 2"),
        (lambda images, masks: (images, masks - 1), "hold -1"),
        (lambda images, masks: (images, masks / 255), "not whole numbers"),
        (lambda images, masks: (images, masks * torch.nan), "not whole numbers"),
        (lambda images, masks: (images, masks[:, 1:]), r"\(4, 23, 20\); its images need \(4, 24, 20\)"),
        (lambda images, masks: (images, ["a.png"]), "not a tensor"),
        (lambda images, masks: (images.byte(), masks), "float tensor"),
        (lambda images, masks: (images[0], masks[0]), r"images\[None\]"),
        (lambda images, masks: images, "pairs"),
        (lambda images, masks: {"image": images, "mask": masks}, "pairs"),
    ],
)
def test_bad_batches_are_refused_with_their_cause(method, batch, message):
    model = pointwise()
    with pytest.raises(su.SegUncertaintyError, match=message):
        getattr(evaluator_for(model), method)([batch(*batches_for(model, 1)[0])])


def test_an_empty_loader_and_a_path_as_calibration_are_refused():
    with pytest.raises(su.SegUncertaintyError, match="loader is empty"):
        evaluator_for(pointwise()).evaluate([])
    with pytest.raises(su.SegUncertaintyError, match="load_calibration"):
        evaluator_for(pointwise(), calibration="calibration.json")


def test_255_is_void_only_where_it_cannot_be_the_foreground():
    model = pointwise(classes=2)
    evaluator, [(images, masks)] = evaluator_for(model), batches_for(model, 1)
    for ignore_index in (255, None):
        with pytest.raises(su.SegUncertaintyError, match="255 and never 1"):
            evaluator.evaluate([(images, masks * 255)], ignore_index=ignore_index)
    background = int((masks == 0).sum())
    assert (
        evaluator.evaluate([(images, masks * 255), (images, masks)])["pixels"] == background + masks.numel()
    )
    assert evaluator.evaluate([(images, -masks)], ignore_index=-1)["pixels"] == background


@pytest.mark.parametrize("tile", [None, 16])
def test_nan_pixels_are_void_and_do_not_spread(tile):
    model = pointwise()
    model.insert(0, nn.AvgPool2d(3, stride=1, padding=1))
    evaluator, batches = evaluator_for(model, tile=tile), batches_for(model)
    images, masks = batches[0]
    images[1, 0, 5:9, 3:18] = images[2] = torch.nan
    before, void = images.clone(), images.isnan().any(dim=1)
    calibrated = evaluator_for(model, tile=tile, calibration=evaluator.calibrate(batches))
    found, filled = calibrated.predict(images), evaluator.predict(images.masked_fill(void[:, None], 0))
    assert torch.equal(found.labels, filled.labels.masked_fill(void, -1))
    torch.testing.assert_close(found.variance, filled.variance.masked_fill(void, torch.nan), equal_nan=True)
    assert torch.equal(found.error_probability.isnan(), void)
    assert torch.equal(next(evaluator.sample(images))[0, :, 0].isnan(), void)
    metrics = calibrated.evaluate([(images, masks)])
    assert metrics["pixels"] == (~void).sum()
    assert json.loads(json.dumps(metrics, allow_nan=False))["nll"] > 0
    torch.testing.assert_close(images, before, equal_nan=True)


def test_a_calibration_adds_maps_and_leaves_the_raw_ones(calibration):
    model, images = pointwise(), noise(2, 2, 24, 20)
    raw, found = (evaluator_for(model, calibration=given).predict(images) for given in (None, calibration))
    assert raw.error_probability is raw.calibrated_probs is raw.label_sets is None
    assert torch.equal(found.labels, raw.labels) and torch.equal(found.variance, raw.variance)
    assert found.label_sets.gather(1, found.labels[:, None]).all()
    expected = (raw.probs.log() / calibration.temperature).softmax(dim=1)
    torch.testing.assert_close(found.calibrated_probs, expected)


def test_a_calibration_is_checked_against_the_weights_at_each_call(calibration):
    model, images = pointwise(), noise(1, 2, 8, 8)
    evaluator = evaluator_for(model, calibration=calibration, seed=3)
    evaluator.predict(images)
    model[0].weight.data += 0.1
    with pytest.raises(su.SegUncertaintyError, match="weights"):
        evaluator.predict(images)
    with pytest.raises(su.SegUncertaintyError, match="weights"):
        evaluator.evaluate(batches_for(model, 1))
    refitted = evaluator.calibrate(batches_for(model))
    assert evaluator_for(model, calibration=refitted).predict(images).error_probability.shape == (1, 8, 8)


def test_evaluating_leaves_the_global_random_state():
    model = pointwise()
    batches, state = batches_for(model), torch.get_rng_state()
    evaluator_for(model).evaluate(batches)
    evaluator_for(model).calibrate(batches)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.cuda
def test_tiles_masks_and_calibration_work_on_cuda(calibration):
    model = pointwise()
    [(images, masks)] = batches_for(model, 1)
    images[0, 0, :3] = torch.nan
    evaluator = evaluator_for(model, device="cuda", tile=16, calibration=calibration)
    assert evaluator.predict(images).error_probability.is_cuda
    assert evaluator.evaluate([(images, masks)])["pixels"] == masks.numel() - 3 * 20


def test_tiles_and_batch_sizes_do_not_change_the_risk_of_the_label_sets(calibration):
    model = pointwise()
    [(images, masks)] = batches_for(model, 1)
    masks[1, 4:] = 255
    single = evaluator_for(model, calibration=calibration).evaluate(
        zip(images[:, None], masks[:, None], strict=True)
    )
    tiled = evaluator_for(model, calibration=calibration, tile=16).evaluate([(images, masks)])
    assert single["label_sets"]["risk"] > 0
    assert tiled["label_sets"] == pytest.approx(single["label_sets"])


def test_an_output_for_the_void_label_is_left_out_of_the_means():
    model = pointwise()
    evaluator, [(images, masks)] = evaluator_for(model), batches_for(model, count=1)
    truth, predicted = masks[masks != 0], evaluator.predict(images).labels[masks != 0]
    assert (predicted == 0).any()
    metrics = evaluator.evaluate([(images, masks)], ignore_index=0)
    assert metrics["iou"]["0"] is None
    assert metrics["miou"] == pytest.approx(jaccard_score(truth, predicted, labels=[1, 2], average="macro"))
