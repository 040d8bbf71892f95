import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import seg_uncertainty as su
from tests.commands.runs import reference


def samples(*shape, seed=0):
    return (3 * torch.randn(shape, generator=torch.Generator().manual_seed(seed))).softmax(dim=2)


@given(st.integers(2, 9), st.integers(1, 3), st.integers(2, 5), st.integers(2, 3), st.integers(1, 9))
def test_from_samples_gives_the_maps_of_the_definitions(count, batch, classes, dims, chunk):
    given = samples(count, batch, classes, *(3, 5, 2)[:dims])
    before = given.clone()
    for prediction in map(su.Prediction.from_samples, (given, given.double().numpy(), given.split(chunk))):
        for image in range(batch):
            labels, maps = reference(given[:, image])
            np.testing.assert_array_equal(prediction.labels[image], labels)
            assert prediction.maps.keys() == maps.keys()
            for name, values in maps.items():
                np.testing.assert_allclose(prediction.maps[name][image], values, atol=1e-5)
    assert torch.equal(given, before)


def test_from_probs_has_no_map_that_needs_samples():
    probs = samples(1, 2, 4, 3, 5)[0]
    prediction = su.Prediction.from_probs(probs.half().numpy()[..., ::-1])
    assert (prediction.variance, prediction.class_variance, prediction.mutual_information) == (None,) * 3
    expected = torch.special.entr(probs.double()).sum(dim=1).flip(-1)
    torch.testing.assert_close(prediction.maps["entropy"].double(), expected, atol=2e-3, rtol=0)
    assert list(prediction.maps) == ["entropy", "confidence"]


def test_a_nan_makes_its_pixel_void():
    given = samples(3, 2, 4, 3, 5)
    given[1, 0, 2, 1, 1] = torch.nan
    for prediction in (su.Prediction.from_samples(given), su.Prediction.from_probs(given[1])):
        assert (prediction.labels == -1).nonzero().tolist() == [[0, 1, 1]]
        assert all(
            torch.equal(values.isnan(), prediction.labels == -1) for values in prediction.maps.values()
        )


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (samples(3, 1, 4, 3, 5).log(), "softmax"),
        (samples(3, 1, 4, 3, 5).movedim(2, -1), "axis 2"),
        (samples(1, 1, 4, 3, 5), "from_probs"),
        (samples(3, 1, 4, 3, 5)[:, 0], "must have the shape"),
        (torch.ones(3, 1, 1, 3, 5), "1 - p"),
        ([samples(2, 1, 4, 3, 5), samples(2, 1, 4, 3, 4)], "differ in shape"),
        ([], "at least two"),
        (None, "NoneType"),
    ],
)
def test_what_is_not_samples_is_refused(given, message):
    with pytest.raises(su.SegUncertaintyError, match=message):
        su.Prediction.from_samples(given)
