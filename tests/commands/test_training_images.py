"""A checkpoint knows the images that trained it by their content, and `calibrate` does not count them."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import seg_uncertainty as su
from seg_uncertainty.data.content import are_among, content_ids
from seg_uncertainty.data.items import Item
from tests.training.toy import factory, write_pairs

NETWORK = {"model_factory": factory("network")}


def data(folder):
    return {"images": folder / "images", "masks": folder / "masks"}


def train(folder, **options):
    recipe = {"classes": 3, "steps": 2, "batch_size": 2, "crop": 16, "device": "cpu", "precision": "fp32"}
    return su.train(**NETWORK, **data(folder), **recipe, **options, out=folder / "run")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("trained")
    write_pairs(root / "first", count=3, seed=0)
    write_pairs(root / "val", count=2, seed=1)
    train(root / "first", val_images=root / "val/images", val_masks=root / "val/masks")
    return root


def test_copies_of_training_images_are_left_out_under_any_name_and_format(root, tmp_path, capsys):
    shutil.copytree(root / "val", tmp_path, dirs_exist_ok=True)
    for index, suffix in enumerate(("png", "tif", "bmp")):
        Image.open(root / f"first/images/{index}.png").save(tmp_path / f"images/new{index}.{suffix}")
        shutil.copy(root / f"first/masks/{index}.png", tmp_path / f"masks/new{index}.png")
    fitted = su.calibrate(checkpoint=root / "first/run", **NETWORK, **data(tmp_path), out=tmp_path / "fit")
    areas = [np.bincount(np.ravel(Image.open(root / f"val/masks/{n}.png"))).tolist() for n in range(2)]
    assert fitted.held_out.true[:, 2].tolist() == areas
    assert "was trained on them: 3 images" in capsys.readouterr().err


def test_a_fine_tuned_network_knows_the_images_of_both_trainings(root, tmp_path):
    write_pairs(tmp_path, count=2, seed=2)
    tuned = train(tmp_path, init=root / "first/run")
    for folder in (root / "first", tmp_path):
        with pytest.raises(su.SegUncertaintyError, match="was trained on every image"):
            su.calibrate(checkpoint=tuned, **data(folder), out=tmp_path / "fit")
    assert not (tmp_path / "fit").exists()


def test_a_lossy_copy_is_known_by_its_look_and_its_mask_together(tmp_path):
    coarse = np.random.default_rng(0).integers(0, 256, (2, 6, 6, 3), np.uint8)
    scene, other = (Image.fromarray(each).resize((64, 48)) for each in coarse)
    mask, items = np.tri(48, 64, dtype=np.uint8), []
    pairs = [(scene, mask), (scene, 0 * mask), (scene, 1 - mask), (other, mask)]
    for number, (picture, labels) in enumerate(pairs):
        picture.save(tmp_path / f"{number}.jpg")
        Image.fromarray(labels).save(tmp_path / f"{number}.png")
        items.append(Item(str(number), tmp_path / f"{number}.jpg", tmp_path / f"{number}.png"))
    scene.save(tmp_path / "scene.png")
    trained_on = content_ids([replace(item, image=tmp_path / "scene.png") for item in items[:2]])
    assert are_among(items, trained_on) == [True, False, False, False]
