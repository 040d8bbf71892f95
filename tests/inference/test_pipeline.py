import pytest
import torch
from torch import nn

from seg_uncertainty import EpistemicEvaluator
from seg_uncertainty.core.prediction import derive_prediction, tensors_of
from seg_uncertainty.core.settings.sampling import SamplingOptions
from seg_uncertainty.inference.pipeline import Pipeline, reader
from seg_uncertainty.inference.sampled import SampledPredictor
from seg_uncertainty.models.noise import add_noise_head
from tests.inference.nets import batches_for, noise, pointwise


def predictor_for(model):
    return SampledPredictor(model, SamplingOptions(samples=5, size_multiple=1, backend="einsum"))


def assert_same(found, expected):
    torch.testing.assert_close(
        tensors_of(found.prediction), tensors_of(expected.prediction), atol=2e-5, rtol=1e-4, equal_nan=True
    )
    torch.testing.assert_close(found.single_pass, expected.single_pass)
    torch.testing.assert_close(found.valid, expected.valid)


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
    whole = Pipeline(predictor).predict(images, single_pass=True)
    assert whole.prediction.variance.mean() > 1e-3
    assert_same(Pipeline(predictor, tile=tile, overlap=overlap).predict(images, single_pass=True), whole)


def test_the_data_noise_map_is_blended_too():
    predictor, images = predictor_for(add_noise_head(pointwise())), noise(1, 2, 20, 30)
    whole = Pipeline(predictor).predict(images)
    assert whole.prediction.aleatoric is not None
    assert_same(Pipeline(predictor, tile=16).predict(images), whole)


@pytest.mark.parametrize(("shape", "tile"), [((45, 61), 24), ((14, 15), 4)])
def test_calibrated_blocks_equal_the_calibrated_whole(calibration, shape, tile):
    predictor, images = predictor_for(pointwise()), noise(1, 2, *shape)
    valid = noise(1, *shape, seed=1) > -1.5
    valid[:, shape[0] // 3 :, shape[1] // 2 :] = False
    whole = Pipeline(predictor, calibration=calibration).predict(images, valid)
    assert whole.prediction.error_probability[valid].std() > 0.01
    assert_same(Pipeline(predictor, tile=tile, calibration=calibration).predict(images, valid), whole)


def test_tiles_that_disagree_make_no_false_variance():
    class SureOfAnotherClassEachTime:
        calls = 0

        def predict(self, images):
            self.calls += 1
            probs = torch.zeros(1, 2, *images.shape[2:])
            probs[:, self.calls % 2] = 1
            return derive_prediction(probs, probs * 0, expected_entropy=probs[:, 0] * 0)

    found = Pipeline(SureOfAnotherClassEachTime(), tile=16, overlap=4).predict(noise(1, 1, 40, 40)).prediction
    assert found.confidence.min() < 0.7
    assert found.variance.max() == found.mutual_information.max() == 0
    torch.testing.assert_close(found.probs.sum(dim=1), torch.ones(1, 40, 40))


def test_blocks_come_while_the_input_is_still_being_read():
    images, windows = noise(1, 2, 60, 60), []

    def read(window):
        windows.append(window)
        return reader(images)(window)

    blocks = Pipeline(predictor_for(pointwise()), tile=16).blocks(read, (60, 60))
    assert [len(windows) for _ in blocks] == list(range(1, 26))
    assert {part.stop - part.start for window in windows for part in window} == {16}


def test_tiles_without_data_are_not_run(monkeypatch):
    predictor, calls = predictor_for(pointwise()), []
    predict = predictor.predict
    monkeypatch.setattr(predictor, "predict", lambda images: calls.append(1) or predict(images))
    valid = torch.zeros(1, 48, 48, dtype=torch.bool)
    valid[:, 20:28, 20:28] = True
    found = Pipeline(predictor, tile=16, overlap=0).predict(noise(1, 2, 48, 48), valid).prediction
    assert len(calls) == 2  # the first tile, which shows the number of classes, and the middle one
    assert torch.equal(found.labels >= 0, valid)
    assert torch.equal(found.variance.isfinite(), valid)


@pytest.mark.parametrize("tile", [None, 8])
def test_a_2d_network_sees_each_slice_of_a_volume(tile):
    model = pointwise()
    model.insert(0, nn.AvgPool2d(3, stride=1, padding=1))
    predictor, volumes = predictor_for(model), noise(2, 2, 12, 10, 5)
    found = Pipeline(predictor, tile=tile, slices=True).predict(volumes, single_pass=True)
    for index in range(5):
        expected = Pipeline(predictor, tile=tile).predict(volumes[..., index], single_pass=True)
        torch.testing.assert_close(found.prediction.variance[..., index], expected.prediction.variance)
        torch.testing.assert_close(found.single_pass[..., index], expected.single_pass)


@pytest.mark.parametrize("tile", [None, 8])
def test_each_slice_is_calibrated_as_a_picture(calibration, tile):
    predictor, volume = predictor_for(pointwise()), noise(1, 2, 12, 10, 3)
    found = Pipeline(predictor, tile=tile, calibration=calibration, slices=True).predict(volume).prediction
    expected = Pipeline(predictor, calibration=calibration).predict(volume[0].movedim(-1, 0)).prediction
    torch.testing.assert_close(found.error_probability[0].movedim(-1, 0), expected.error_probability)
