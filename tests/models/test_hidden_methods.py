"""Attributes that hide methods of nn.Module."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import seg_uncertainty as su
from tests.sampling.support import conv, images, samples_of

NAMES = ("modules", "children", "parameters", "buffers", "train", "eval", "to", "cpu", "apply", "type")
NAMES += ("state_dict", "load_state_dict", "zero_grad")


def network(hidden=()):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Sequential(conv(3, 8), nn.ReLU()), conv(8, 2))
    for name in hidden:
        setattr(model, name, [])
        setattr(model[0], name, [])
    return model


@pytest.mark.filterwarnings("error::seg_uncertainty.SegUncertaintyWarning")
@pytest.mark.parametrize("change", [su.add_dropout, su.make_bayesian])
def test_they_change_no_sample(change, tmp_path):
    model = su.add_noise_head(change(network(NAMES)))
    su.save_checkpoint(model, tmp_path / "model", classes=2, normalization="unit")
    loaded = su.load_checkpoint(tmp_path / "model", network(NAMES)).model
    expected = samples_of(su.add_noise_head(change(network())), images())
    torch.testing.assert_close(samples_of(loaded, images()), expected)
    assert all(getattr(part, name) == [] for part in (loaded, loaded[0]) for name in NAMES)


@pytest.mark.slow
def test_they_change_nothing_in_the_commands(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)
    for name, values in {"images": pixels, "masks": pixels[..., 0] // 128}.items():
        (tmp_path / name).mkdir()
        Image.fromarray(values).save(tmp_path / name / "a.png")
    data, maps = {"images": tmp_path / "images", "normalization": "unit"}, []
    for hidden in ((), NAMES):
        out = tmp_path / str(len(hidden))
        trained = su.train(
            model=network(hidden), **data, masks=tmp_path / "masks", classes=2, steps=2, out=out
        )
        maps.append(su.predict(model=trained.model, **data, out=out / "maps").map("a", "variance"))
    np.testing.assert_array_equal(*maps)
