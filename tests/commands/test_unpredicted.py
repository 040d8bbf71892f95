"""Saved outputs that say nothing of some pixels, and masks that are several files."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import seg_uncertainty as su
from seg_uncertainty.core.binding import SAVED_PROBABILITIES, Binding
from seg_uncertainty.core.errors import RequirementError
from tests.calibration.fits import fit
from tests.predictions import synthetic

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::seg_uncertainty.SegUncertaintyWarning")]

TRUTH = np.tile(np.arange(12) // 4, (10, 1)).astype(np.uint8)


@pytest.fixture
def data(tmp_path):
    """Right in the first 5 rows, and without a prediction in the others. The last 2 are transparent."""
    for folder in ("images", "masks", "probabilities"):
        (tmp_path / folder).mkdir()
    picture = np.dstack([80 * TRUTH] * 3 + [np.full_like(TRUTH, 255)])
    picture[8:, :, 3] = 0
    Image.fromarray(picture).save(tmp_path / "images/a.png")
    probs = np.eye(3, dtype=np.float32)[TRUTH] * 0.7 + 0.1
    probs[5:] = np.nan
    np.save(tmp_path / "probabilities/a.npy", probs)
    return {name: tmp_path / name for name in ("images", "probabilities", "out")}


@pytest.mark.parametrize("tile", [None, 8])
def test_they_are_wrong_except_where_the_image_has_no_data(data, tmp_path, tile):
    Image.fromarray(TRUTH).save(tmp_path / "masks/a.png")
    results = su.evaluate(**data, masks=tmp_path / "masks", **({"tile": tile} if tile else {}))
    assert (results.metrics["pixels"], results.metrics["unpredicted_pixels"]) == (8 * 12, 3 * 12)
    assert results.metrics["miou"] == results.metrics["pixel_accuracy"] == pytest.approx(5 / 8)
    assert results.images[0]["error_rate"] == pytest.approx(3 / 8)


def test_an_estimate_of_the_rest_meets_no_requirement_also_when_resumed(data, capsys):
    binding = Binding(SAVED_PROBABILITIES, "", 1, "independent", "none")
    prediction, target, _ = synthetic(classes=3, images=12)
    calibration = replace(fit(su.Prediction.from_probs(prediction.probs), target), binding=binding)
    for _ in range(2):
        with pytest.raises(RequirementError):
            su.predict(**data, calibration=calibration, require="miou>=0")
        assert "no prediction in 1 image" in capsys.readouterr().out


def test_a_change_to_any_file_of_a_mask_is_noticed(data, tmp_path):
    (folder := tmp_path / "masks/a").mkdir()
    Image.fromarray(TRUTH == 1).save(folder / "bus.png")
    for columns in (4, 2):
        Image.fromarray((TRUTH == 2) & (np.arange(12) < 8 + columns)).save(folder / "car.png")
        results = su.evaluate(**data, masks=tmp_path / "masks", classes="background,bus,car")
        assert results.metrics["classes"][2]["pixels"] == 8 * columns
