import numpy as np
import pytest
import torch
from matplotlib import colormaps, colors
from PIL import Image

import seg_uncertainty as su
from seg_uncertainty.core.maps import MAPS
from seg_uncertainty.drawing.overlay import backdrop
from seg_uncertainty.drawing.scales import NO_DATA, TOP, Scale, color_bar, fitted_scale

IMAGE = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
HEAT = np.geomspace(1e-5, 0.5, 48, dtype=np.float32).reshape(6, 8)


@pytest.mark.parametrize("map", MAPS)
def test_levels_follow_matplotlibs_norms(map):
    scale = Scale.of(map)
    values = np.geomspace(1e-6, 20, 300)
    place = (colors.LogNorm if scale.log else colors.Normalize)(scale.low, scale.high)(values).clip(0, 1)
    assert np.abs(scale.levels(values) - TOP * (1 - place if scale.reversed else place)).max() <= 0.501
    ends = [TOP, TOP, 0] if scale.reversed else [0, 0, TOP]
    assert scale.levels(np.array([-1, 0, np.inf, np.nan])).tolist() == [*ends, NO_DATA]


@pytest.mark.parametrize(("map", "doubt"), [("variance", -1), ("confidence", 0)])
def test_the_bar_shows_the_colormap_with_doubt_at_its_bright_end(map, doubt):
    bar = color_bar(Scale.of(map), "inferno", 480)
    ramp = bar[24, 24:-24]
    assert tuple(ramp[doubt]) == colormaps["inferno"](1.0, bytes=True)[:3]
    assert tuple(ramp[-1 - doubt]) == colormaps["inferno"](0.0, bytes=True)[:3]
    assert bar[:18].min() < 64 and bar[35:].min() < 64  # the title, and the ticks' labels


def test_a_fitted_scale_pools_its_blocks():
    values = np.random.default_rng(0).gamma(2, 0.2, 9000).astype(np.float32)
    scale = fitted_scale(Scale.of("entropy"), [values[:10], np.array([np.nan]), values[10:]])
    assert [scale.low, scale.high] == pytest.approx(np.percentile(values, [0.5, 99.5]), rel=0.02)
    for degenerate in ([], [np.zeros(4)], [np.full(4, -0.0)], [np.full(4, np.nan)]):
        assert fitted_scale(Scale.of("variance"), degenerate) == Scale.of("variance")


def test_the_scale_is_fixed_and_red_stays_red():
    red = np.full((6, 8, 3), (255, 0, 0), np.uint8)
    assert su.overlay(red, np.zeros((6, 8)))[0, 0].tolist() == pytest.approx([204, 0, 0], abs=1)
    top = np.multiply(colormaps["inferno"](1.0)[:3], 255)
    assert su.overlay(red, np.ones((6, 8)))[0, 0] == pytest.approx(0.5 * top + 0.5 * red[0, 0], abs=2)
    np.testing.assert_array_equal(su.overlay(IMAGE, HEAT)[:2], su.overlay(IMAGE[:2], HEAT[:2]))
    np.testing.assert_array_equal(su.overlay(IMAGE, HEAT * np.nan), IMAGE)


@pytest.mark.parametrize("classes", [2, 3, 4, 5, 150])
def test_a_pure_guess_gets_the_doubtful_end_and_certainty_the_other(classes):
    guess = su.Prediction.from_samples(torch.eye(classes).view(classes, 1, classes, 1, 1)).maps
    sure = su.Prediction.from_samples(torch.eye(classes)[[0, 0]].view(2, 1, classes, 1, 1)).maps
    guess |= {"error_probability": 1 - guess["confidence"], "set_size": torch.tensor([float(classes)])}
    sure |= {"error_probability": torch.zeros(1), "set_size": torch.ones(1)}
    for map in guess:
        values = np.array([sure[map].item(), guess[map].item()])
        assert Scale.of(map, classes).levels(values).tolist() == [0, TOP], map


def test_the_opacity_runs_from_the_image_to_the_colours():
    doubt, top = np.ones((6, 8)), colormaps["inferno"](1.0, bytes=True)[:3]
    np.testing.assert_array_equal(su.overlay(IMAGE, doubt, opacity=0), IMAGE)
    assert (su.overlay(IMAGE, doubt, opacity=1) == top).all()
    with pytest.raises(su.SegUncertaintyError, match="from 0 to 1"):
        su.overlay(IMAGE, doubt, opacity=50)


def test_limits_move_the_scale():
    linear = su.overlay(IMAGE, HEAT, "variance", (0, 0.5))
    np.testing.assert_array_equal(linear, su.overlay(IMAGE, HEAT * 2, "error_probability"))
    assert su.overlay(IMAGE, HEAT / 1e4, limits="auto").mean() > su.overlay(IMAGE, HEAT / 1e4).mean()


@pytest.mark.parametrize(
    "image",
    [
        Image.fromarray(IMAGE),
        Image.fromarray(IMAGE).convert("RGBA"),
        IMAGE / 255,
        np.asfortranarray(IMAGE),
        torch.tensor(IMAGE).permute(2, 0, 1),
        (torch.tensor(IMAGE).permute(2, 0, 1)[None] / 255).requires_grad_(),
    ],
)
def test_every_form_of_an_image_gives_one_overlay(image):
    heat = HEAT.copy()
    result = su.overlay(image, torch.from_numpy(heat)[None])
    np.testing.assert_array_equal(result, su.overlay(IMAGE, HEAT), strict=True)
    np.testing.assert_array_equal(heat, HEAT)


@pytest.mark.cuda
def test_tensors_on_a_gpu_are_drawn():
    result = su.overlay(torch.tensor(IMAGE).cuda(), torch.tensor(HEAT).cuda())
    np.testing.assert_array_equal(result, su.overlay(IMAGE, HEAT))


def test_deep_pixels_are_stretched_without_their_no_data():
    pixels = np.linspace(1000, 3000, 400).astype(np.uint16).reshape(20, 20, 1)
    valid = np.arange(400).reshape(20, 20) >= 100
    shown = backdrop(np.where(valid[..., None], pixels, 65535), valid)
    np.testing.assert_array_equal(shown[5:], backdrop(pixels[5:]))
    assert (shown[5:].min(), shown[5:].max()) == (0, pytest.approx(255, abs=1))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((IMAGE, HEAT.T), "one height and width"),
        ((IMAGE, np.stack([HEAT, HEAT])), "pick one image"),
        (("photo.png", HEAT), "not a str"),
        ((IMAGE, HEAT, "varianse"), "choose from variance"),
        ((IMAGE, HEAT, "variance", (1, 1)), "lower first"),
        ((IMAGE, HEAT, "variance", "12"), "two numbers"),
    ],
)
def test_bad_arguments_are_explained(arguments, message):
    with pytest.raises(su.SegUncertaintyError, match=message):
        su.overlay(*arguments)


def test_a_cts_padding_is_shown_as_air():
    plain = np.linspace(-1024, 1000, 400).reshape(20, 20, 1)
    plain[:4] = -1024
    padded = np.where(plain == -1024, -3024, plain)
    np.testing.assert_array_equal(backdrop(padded, stretch=True), backdrop(plain, stretch=True))
    np.testing.assert_allclose(backdrop(4 * plain, stretch=True), backdrop(plain, stretch=True), atol=1)
