"""`predict` does not write labels that added dropout has spoilt."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import seg_uncertainty as su


def needs_all_features():
    """Bright pixels are class 1, but only while all 16 copies of their value get through."""
    model = nn.Sequential(nn.Conv2d(1, 16, 1, bias=False), nn.Identity(), nn.Hardtanh(), nn.Conv2d(16, 1, 1))
    with torch.no_grad():
        model[0].weight.fill_(1)
        model[3].weight.fill_(4)
        model[3].bias.fill_(-48)
    return model


def test_a_rate_that_erases_a_class_is_refused_and_a_harmless_one_is_not(tmp_path):
    truth = np.indices((32, 32))[1] < 8
    (tmp_path / "images").mkdir()
    Image.fromarray(np.uint8(truth) * 255).save(tmp_path / "images" / "a.png")
    options = {"model": needs_all_features(), "normalization": "unit", "dropout_at": "1"}
    options |= {"images": tmp_path / "images", "out": tmp_path / "out"}
    with pytest.raises(su.SegUncertaintyError, match=r"spoils the labels.*lower --add-dropout"):
        su.predict(**options, add_dropout=0.5)
    assert not (tmp_path / "out").exists()
    np.testing.assert_array_equal(su.predict(**options, add_dropout=0.05).labels("a"), truth)
