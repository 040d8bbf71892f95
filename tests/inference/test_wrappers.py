from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from seg_uncertainty import EpistemicEvaluator
from seg_uncertainty.core.input_spec import InputSpec
from seg_uncertainty.core.options.sampling import SamplingOptions
from seg_uncertainty.core.prediction import derive_prediction, tensors_of
from seg_uncertainty.inference import tiled as tiled_module
from seg_uncertainty.inference.predictor import Images, Predictor, WithSinglePass
from seg_uncertainty.inference.sampled import SampledPredictor
from seg_uncertainty.inference.stack import Calibrated, Resized, Slices
from seg_uncertainty.inference.tiled import AUTO_TILE, Tiled, TileLayout
from seg_uncertainty.models.noise import add_noise_head
from tests.inference.nets import batches_for, noise, pointwise


def predictor_for(model):
    return SampledPredictor(model, SamplingOptions(samples=5, size_multiple=1, backend="einsum"))


def wrapped(predictor, tile=None, overlap=None, calibration=None):
    tiled = Tiled(WithSinglePass(predictor), TileLayout(tile, overlap))
    return Slices(Calibrated(tiled, calibration) if calibration else tiled)


def assert_same(found, expected):
    torch.testing.assert_close(tensors_of(found), tensors_of(expected), atol=2e-5, rtol=1e-4, equal_nan=True)


@pytest.fixture(autouse=True, params=["tile by tile", "joined"])
def block_size(request, monkeypatch):
    if request.param == "tile by tile":
        monkeypatch.setattr(tiled_module, "_BLOCK_VALUES", 0)


@pytest.fixture(scope="module")
def calibration():
    model = pointwise()
    return EpistemicEvaluator(model, samples=5, backend="einsum").calibrate(batches_for(model), risk=0.3)


@pytest.mark.parametrize(
    ("shape", "tile", "overlap"),
    [
        ((37, 50), 16, None),
        ((37, 50), 16, 0),
        ((37, 50), 16, 8),
        ((3, 50), 16, None),
        ((17, 16), 16, None),
        ((21, 40), (8, 32), (1, 5)),
        ((11, 19, 9), 8, 2),
    ],
)
def test_a_pointwise_network_gives_the_same_maps_tiled_and_whole(shape, tile, overlap):
    predictor, images = predictor_for(pointwise(len(shape))), noise(2, 2, *shape)
    whole = wrapped(predictor).predict(images)
    assert whole.variance.mean() > 1e-3
    assert_same(wrapped(predictor, tile=tile, overlap=overlap).predict(images), whole)


def test_the_data_noise_map_is_blended_too():
    predictor, images = predictor_for(add_noise_head(pointwise())), noise(1, 2, 20, 30)
    whole = wrapped(predictor).predict(images)
    assert whole.aleatoric is not None
    assert_same(wrapped(predictor, tile=16).predict(images), whole)


@pytest.mark.parametrize(("shape", "tile"), [((45, 61), 24), ((14, 15), 4)])
def test_calibrated_blocks_equal_the_calibrated_whole(calibration, shape, tile):
    predictor, images = predictor_for(pointwise()), noise(1, 2, *shape)
    valid = noise(1, *shape, seed=1) > -1.5
    valid[:, shape[0] // 3 :, shape[1] // 2 :] = False
    whole = wrapped(predictor, calibration=calibration).predict(images.where(valid[:, None], torch.nan))
    assert whole.error_probability[valid].std() > 0.01
    assert_same(
        wrapped(predictor, tile=tile, calibration=calibration).predict(
            images.where(valid[:, None], torch.nan)
        ),
        whole,
    )


def test_tiles_that_disagree_make_no_false_variance():
    class SureOfAnotherClassEachTime(Predictor):
        calls = 0

        def predict(self, images):
            self.calls += 1
            probs = torch.zeros(1, 2, *images.shape[2:])
            probs[:, self.calls % 2] = 1
            return derive_prediction(probs, probs * 0, expected_entropy=probs[:, 0] * 0)

    found = wrapped(SureOfAnotherClassEachTime(), tile=16, overlap=4).predict(noise(1, 1, 40, 40))
    assert found.confidence.min() < 0.7
    assert found.variance.max() == found.mutual_information.max() == 0
    torch.testing.assert_close(found.probs.sum(dim=1), torch.ones(1, 40, 40))


def test_blocks_come_while_the_input_is_still_being_read(monkeypatch):
    predictor, images, windows = predictor_for(pointwise()), Images.of(noise(1, 2, 60, 60)), []
    predictor.describe(images)
    monkeypatch.setattr(predictor, "batch_size", lambda images: 5)
    monkeypatch.setattr(tiled_module, "_BLOCK_VALUES", 0)
    watched = Images(images.shape, lambda window: windows.append(window) or images.read(window))
    read_so_far = [len(windows) for _ in wrapped(predictor, tile=16).stream(watched)]
    assert read_so_far == [count for count in range(5, 26, 5) for _ in range(5)]
    assert {part.stop - part.start for window in windows for part in window} == {16}


@pytest.mark.parametrize("together", [1, 2])
def test_tiles_without_data_are_not_run(monkeypatch, together):
    predictor, calls = predictor_for(pointwise()), []
    predict = predictor.predict
    monkeypatch.setattr(predictor, "predict", lambda images: calls.append(len(images)) or predict(images))
    monkeypatch.setattr(predictor, "batch_size", lambda images: together)
    valid = torch.zeros(1, 48, 48, dtype=torch.bool)
    valid[:, 20:28, 20:28] = True
    found = wrapped(predictor, tile=16, overlap=0).predict(noise(1, 2, 48, 48).where(valid, torch.nan))
    assert calls == [together, 1]  # the first batch, which shows what the fields are, and the middle tile
    assert torch.equal(found.labels >= 0, valid)
    assert torch.equal(found.variance.isfinite(), valid)


@pytest.mark.parametrize("tile", [None, 8])
def test_a_2d_network_sees_each_slice_of_a_volume(tile):
    model = pointwise()
    model.insert(0, nn.AvgPool2d(3, stride=1, padding=1))
    predictor, volumes = predictor_for(model), noise(2, 2, 12, 10, 5)
    found = wrapped(predictor, tile=tile).predict(volumes)
    for index in range(5):
        expected = wrapped(predictor, tile=tile).predict(volumes[..., index])
        torch.testing.assert_close(found.variance[..., index], expected.variance)
        torch.testing.assert_close(found.single_pass_probs[..., index], expected.single_pass_probs)


@pytest.mark.parametrize("tile", [None, 8])
def test_each_slice_is_calibrated_as_a_picture(calibration, tile):
    predictor, volume = predictor_for(pointwise()), noise(1, 2, 12, 10, 3)
    found = wrapped(predictor, tile=tile, calibration=calibration).predict(volume)
    expected = wrapped(predictor, calibration=calibration).predict(volume[0].movedim(-1, 0))
    torch.testing.assert_close(found.error_probability[0].movedim(-1, 0), expected.error_probability)


@pytest.mark.parametrize(("shape", "size"), [((37, 50), (16,)), ((9, 7), (20, 12)), ((9, 12, 7), (4, 6, 14))])
def test_a_resized_input_gets_the_interpolated_fields_of_its_small_copy(shape, size, monkeypatch):
    monkeypatch.setitem(AUTO_TILE, len(shape), 8)
    predictor, images = predictor_for(pointwise(len(shape))), noise(2, 2, *shape)
    mode, sides = ("bilinear", "trilinear")[len(shape) - 2], size * (len(shape) // len(size))
    small = predictor.predict(F.interpolate(images, sides, mode=mode, antialias=len(shape) == 2))
    found = Resized(predictor, size).predict(images)
    for name in ("probs", "class_variance"):
        torch.testing.assert_close(
            getattr(found, name), F.interpolate(getattr(small, name), shape, mode=mode)
        )


def test_resized_blocks_are_calibrated_with_their_neighbours_and_keep_their_void(calibration, monkeypatch):
    resized, images = Resized(predictor_for(pointwise()), (16,)), noise(1, 2, 45, 61)
    predictor = Calibrated(
        resized, replace(calibration, binding=replace(calibration.binding, spec=InputSpec(resize=(16, 16))))
    )
    images[..., :9, 20:] = torch.nan
    whole = predictor.predict(images)
    monkeypatch.setitem(AUTO_TILE, 2, 24)
    assert_same(predictor.predict(images), whole)
    assert torch.equal(whole.error_probability.isnan(), images[:, 0].isnan())
