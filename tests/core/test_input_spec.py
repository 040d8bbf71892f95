"""Who decides how a network is fed: the user, then a calibration, then the file, then what is assumed."""

import json

import pytest

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.input_spec import InputSpec
from seg_uncertainty.core.normalization import PRESETS, Normalization

STORED = InputSpec(normalization=Normalization((9.0,), (2.0,), 1.0, bgr=True), peak=4000, resize=8, mpp=0.5)


def test_each_field_comes_from_the_first_that_states_it():
    calibrated = InputSpec(resize=16, output_key="seg", output="logits")
    assumed = InputSpec(normalization=PRESETS["unit"], in_channels=3, output="probabilities")
    spec = InputSpec(output_key=0, output="auto").over(calibrated, None, STORED, assumed)
    assert (spec.output_key, spec.output, spec.resize, spec.in_channels) == (0, "logits", (16,), 3)
    assert (spec.normalization, spec.peak, spec.mpp) == (STORED.normalization, 4000, 0.5)


def test_off_is_a_statement_too():
    spec = InputSpec(resize=0, mpp=0, bgr=False).over(STORED)
    assert (spec.resize, spec.mpp, spec.scaling.bgr, spec.peak) == ((), 0, False, 4000)


def test_a_range_amends_the_stored_normalisation_and_another_normalisation_keeps_the_channel_order():
    amended, replaced = InputSpec(max_value=4).over(STORED), InputSpec(normalization="unit").over(STORED)
    assert amended.normalization == Normalization((9.0,), (2.0,), 4, bgr=True)
    assert replaced.normalization == Normalization(bgr=True)
    assert amended.peak is replaced.peak is None


def test_it_survives_json():
    spec = InputSpec(orientation="ras", spacing=[(1, 2)] * 3, output_key=1).over(STORED)
    assert InputSpec.from_json(json.loads(json.dumps(spec.to_json()))) == spec


@pytest.mark.parametrize(
    "given", [{"peak": "a"}, {"spacing": [(2, 1)] * 3}, {"mpp": -1}, {"output": "x"}, {"output_key": 0.5}]
)
def test_values_that_mean_nothing_are_refused(given):
    with pytest.raises(InputError, match=next(iter(given))):
        InputSpec(**given)
