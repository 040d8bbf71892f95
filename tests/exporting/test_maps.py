"""The restated maps, run by torch, against the package's own."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from seg_uncertainty.calibration.calibration import Calibration, apply_calibration
from seg_uncertainty.calibration.error_model import NUM_FEATURES, ErrorModel
from seg_uncertainty.core.prediction import derive_prediction, tensors_of
from seg_uncertainty.exporting.maps import prediction_from


@given(
    classes=st.integers(2, 19),
    spatial=st.tuples(st.integers(1, 90), st.integers(1, 30)) | st.tuples(*[st.integers(1, 6)] * 3),
    sampled=st.booleans(),
    seed=st.integers(0, 99),
)
def test_every_field_equals_the_package_s(classes, spatial, sampled, seed):
    generator = torch.Generator().manual_seed(seed)

    def draw(*shape):
        return torch.randn(shape, generator=generator)

    shapes = (NUM_FEATURES, 8), (8,), (2, classes, 8), (8,), ()
    model = ErrorModel(draw(NUM_FEATURES), 3 + draw(NUM_FEATURES).abs(), *(draw(*s) / 3 for s in shapes))
    calibration = Calibration(0.7, 0.1, 0.2, None, model, None)
    logits = 2 * draw(2, classes, *spatial)
    maps = {name: draw(2, *spatial).abs() / 99 for name in ("variance", "mutual_information") * sampled}
    expected = apply_calibration(calibration, derive_prediction(logits.softmax(dim=1), **maps))
    expected = replace(expected, expected_entropy=None)
    found = prediction_from(logits, maps, calibration)
    torch.testing.assert_close(tensors_of(found), tensors_of(expected), atol=1e-4, rtol=0)


def test_a_class_that_is_ruled_out_adds_no_entropy():
    logits = torch.tensor([0.0, -torch.inf, 0.0]).view(1, 3, 1, 1)
    assert prediction_from(logits, {}, None).entropy.item() == pytest.approx(0.693147)
