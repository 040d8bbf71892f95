import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from seg_uncertainty.core.classes import VOID
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.options.training import AugmentOptions
from seg_uncertainty.training.augment import Augmenter
from seg_uncertainty.training.examples import cover
from tests.training import toy

STILL = {"scale": (1.0, 1.0), "flips": "none", "brightness": 0.0, "balanced_crops": 0.0}


def test_no_two_workers_or_epochs_repeat_an_augmentation(tmp_path):
    toy.write_pairs(tmp_path, count=1)
    crops = toy.crops_of(toy.settings(tmp_path, rotate=20.0))
    threaded = [images for images, _ in crops.batches(range(12), workers=3)]
    assert len({crop.numpy().tobytes() for images in threaded for crop in images}) == 24
    for ahead, (plain, _) in zip(threaded, crops.batches(range(12), workers=0), strict=True):
        assert torch.equal(ahead, plain)
    other_seed = toy.crops_of(toy.settings(tmp_path, rotate=20.0, seed=1))
    assert not torch.equal(other_seed.batch(0)[0], threaded[0])


def test_padding_and_rotation_fill_masks_with_void(tmp_path):
    toy.save_pair(tmp_path, "a", np.full((10, 12, 3), 200, np.uint8), np.full((10, 12), 2, np.uint8))
    images, labels = toy.crops_of(toy.settings(tmp_path, crop=(24,), batch_size=16, rotate=180.0)).batch(0)
    assert labels.unique().tolist() == [VOID, 2]
    assert images[:, 0][labels == 2].min() > 0
    augmenter = Augmenter(AugmentOptions(rotate=90), (8, 40), np.random.default_rng(0))
    ones = (np.ones((8, 40, 1), np.float32), np.ones((8, 40), np.int16))
    assert set(np.unique([augmenter.warp(*ones)[1] for _ in range(10)])) == {VOID, 1}


@given(
    crop=st.lists(st.integers(1, 20), min_size=2, max_size=3),
    rotate=st.sampled_from([0, 30, 180]),
    seed=st.integers(0, 99),
)
def test_warping_invents_no_label(crop, rotate, seed):
    rng = np.random.default_rng(seed)
    augmenter = Augmenter(AugmentOptions(scale=(0.5, 2), rotate=rotate, flips="all"), crop, rng)
    labels = rng.choice(np.array([3, 300, 4000], np.int16), augmenter.draw_extent())
    image, warped = augmenter.warp(np.ones((*labels.shape, 2), np.float32), labels)
    assert (image.shape, warped.shape) == ((*crop, 2), tuple(crop))
    assert set(np.unique(warped)) <= {3, 300, 4000, VOID}


@pytest.mark.parametrize(("crop", "channels"), [((24, 32), 3), ((24, 24), 600), ((16, 16, 200), 3)])
def test_labels_stay_on_their_pixels(crop, channels):
    """Also with more bands or slices than OpenCV has channels."""
    rng = np.random.default_rng(0)
    augmenter = Augmenter(AugmentOptions(rotate=30, flips="all"), crop, rng)
    for _ in range(6):
        labels = toy.blocks(rng, augmenter.draw_extent()).astype(np.int16)
        image, labels = augmenter.warp(np.eye(channels, dtype=np.float32)[labels], labels)
        assert (image.argmax(-1) == labels)[labels != VOID].mean() > 0.93


def test_each_epoch_shows_every_image_once(tmp_path):
    for index in range(5):
        toy.save_pair(tmp_path, str(index), np.full((8, 8, 3), index, np.uint8), np.ones((8, 8), np.uint8))
    crops = toy.crops_of(toy.settings(tmp_path, crop=(8,), batch_size=5, **STILL))
    epochs = [tuple(crops.batch(step)[0][:, 0, 0, 0].tolist()) for step in range(4)]
    assert all(sorted(epoch) == [0, 1, 2, 3, 4] for epoch in epochs)
    assert len(set(epochs)) > 1


def test_the_two_flips_are_independent():
    augmenter = Augmenter(AugmentOptions(flips="all"), (2, 2), np.random.default_rng(0))
    labels = np.arange(4, dtype=np.int16).reshape(2, 2)
    corners = {augmenter.warp(np.zeros((2, 2, 1), np.float32), labels)[1][0, 0] for _ in range(40)}
    assert corners == {0, 1, 2, 3}


def test_balanced_crops_find_a_single_labelled_pixel(tmp_path):
    mask = np.full((200, 200), 255, np.uint8)
    mask[150, 20] = 1
    toy.save_pair(tmp_path, "a", np.zeros((200, 200, 3), np.uint8), mask)
    run = toy.settings(tmp_path, ignore=255, batch_size=8, **STILL | {"balanced_crops": 1.0})
    assert (toy.crops_of(run).batch(0)[1] == 1).sum(dim=(1, 2)).tolist() == [1] * 8


def test_the_default_crop_shrinks_to_small_images(tmp_path):
    toy.write_pairs(tmp_path, count=1, shape=(70, 300))
    assert toy.crops_of(toy.settings(tmp_path, crop=())).size == (96, 192)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"crop": (8, 8, 8)}, "the network is 2D"), ({"crop": (8192,), "batch_size": 64}, "the limit is")],
)
def test_impossible_crops_are_refused(tmp_path, changes, message):
    toy.write_pairs(tmp_path)
    with pytest.raises(InputError, match=message):
        toy.crops_of(toy.settings(tmp_path, **changes))


@given(st.lists(st.tuples(st.integers(1, 30), st.integers(1, 30)), min_size=2, max_size=3))
def test_windows_cover_each_pixel_once(axes):
    shape, sides = zip(*axes, strict=True)
    visits = np.zeros(shape, int)
    for window in cover(shape, sides):
        visits[window] += 1
        assert np.less_equal(visits[window].shape, sides).all()
    assert (visits == 1).all()


@pytest.mark.slow
def test_importing_albumentations_does_not_look_for_updates():
    script = """
import os, sys
def refuse(event, arguments):
    if event in ("urllib.Request", "socket.getaddrinfo", "socket.connect"):
        os._exit(7)
sys.addaudithook(refuse)
import seg_uncertainty.training.train
assert "albumentations" in sys.modules
"""
    environment = {name: value for name, value in os.environ.items() if name != "NO_ALBUMENTATIONS_UPDATE"}
    assert subprocess.run([sys.executable, "-c", script], env=environment).returncode == 0
