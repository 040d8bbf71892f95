from dataclasses import fields, replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import seg_uncertainty as su
from tests.commands.runs import reference
from tests.promises.runs import FIELDS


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


def prediction_fields():
    torch.manual_seed(0)
    per_class = ("probs", "class_variance", "calibrated_probs", "label_sets")
    values = {name: torch.rand((2, 3, 4, 5) if name in per_class else (2, 4, 5)) for name in FIELDS}
    return values | {"labels": values["probs"].argmax(1), "label_sets": values["label_sets"] > 0.5}


def assert_has(prediction, values):
    for name in FIELDS:
        found = getattr(prediction, name)
        assert torch.equal(found, values[name]) if values.get(name) is not None else found is None, name


@pytest.mark.parametrize("count", [8, 9, 12])
def test_a_prediction_is_built_from_its_fields(count):
    values = dict(list(prediction_fields().items())[:count])
    prediction = su.Prediction(**values)
    assert_has(prediction, values)
    copy = su.Prediction(**{each.name: getattr(prediction, each.name) for each in fields(prediction)})
    assert_has(copy, values)
    assert set(FIELDS) <= {each.name for each in fields(prediction)}
    with pytest.raises(su.SegUncertaintyError, match="variance"):
        su.Prediction(**values | {"variance": torch.zeros(2, 4, 4)})


@pytest.mark.parametrize("name", FIELDS)
def test_replace_changes_one_field_of_a_prediction(name):
    values = prediction_fields()
    prediction, change = su.Prediction(**values), {name: values[name].flip(-1)}
    assert_has(replace(prediction, **change), values | change)
    assert_has(prediction, values)


def test_replace_crops_and_strips_an_evaluators_prediction():
    network = nn.Sequential(nn.Dropout(), nn.Conv2d(3, 2, 1))
    prediction = su.EpistemicEvaluator(network, samples=2, plan=False).predict(torch.rand(2, 3, 4, 5))
    values = {name: value for name in FIELDS if (value := getattr(prediction, name)) is not None}
    cropped = {name: value[:1, ..., :2] for name, value in values.items()}
    assert_has(replace(prediction, **cropped), cropped)
    assert_has(replace(replace(prediction, aleatoric=prediction.variance), aleatoric=None), values)
