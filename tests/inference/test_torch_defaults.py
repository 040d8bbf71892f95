"""The caller's default device, default dtype and tensor classes do not reach the results."""

import pytest
import torch

import seg_uncertainty as su
from tests.inference.nets import batches_for, noise, pointwise


def evaluator(model, **options):
    return su.EpistemicEvaluator(model, samples=4, size_multiple=1, **options)


def test_calibrating_ignores_the_default_device():
    model = pointwise()
    batches = batches_for(model, count=2)

    def errors():
        calibration = evaluator(model).calibrate(batches, risk=0.3)
        return evaluator(model, calibration=calibration, tile=16).predict(batches[0][0]).error_probability

    expected = errors()
    with torch.device("meta"):
        found = errors()
    assert torch.equal(found, expected)


@pytest.mark.parametrize("void", [slice(6, 14), slice(6, None)])
def test_void_tiles_ignore_the_default_dtype(void):
    model, images = pointwise(), noise(1, 2, 26, 26)
    images[..., void] = torch.nan
    expected = evaluator(model).predict(images)
    torch.set_default_dtype(torch.float64)
    try:
        found = evaluator(model, tile=8, overlap=2).predict(images)
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(found.probs, expected.probs, equal_nan=True)


def test_a_tensor_subclass_gives_plain_tensors():
    class Tagged(torch.Tensor):
        pass

    sampler, images = evaluator(pointwise()), noise(1, 2, 6, 5)
    samples = torch.cat(list(sampler.sample(images)))
    for variance in (
        sampler.predict(images.as_subclass(Tagged)).variance,
        su.predictive_variance(samples.as_subclass(Tagged)),
    ):
        assert type(variance) is torch.Tensor
        torch.testing.assert_close(variance, samples.var(0, correction=0).sum(1))
