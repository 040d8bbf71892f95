"""A raster that is too long to be drawn, or searched, from one copy in memory."""

import base64
import json
import shutil
import zlib

import numpy as np
import pytest
import rasterio
from PIL import Image

import seg_uncertainty as su

SHAPE = (96, 4200)
# The first lies across the edge of a block.
ERASED, DOUBTFUL = np.s_[41:46, 1022:1027], np.s_[10:31, 3001:3022]
CORNER = (500_000, 4_000_000)


@pytest.fixture(scope="module")
def town(tmp_path_factory):
    root = tmp_path_factory.mktemp("town")
    built = np.zeros(SHAPE, np.uint8)
    built[ERASED] = built[DOUBTFUL] = 1
    probability, mask = np.where(built, 0.99, 0.01).astype(np.float32), built.copy()
    probability[DOUBTFUL], mask[ERASED] = 0.53, 0
    image = 1000 * built.astype(np.uint16) + 100
    place = {"crs": "EPSG:32616", "transform": rasterio.Affine(2, 0, CORNER[0], 0, -2, CORNER[1])}
    for folder, values in {"images": image, "masks": mask, "probabilities": probability}.items():
        (root / folder).mkdir()
        with rasterio.open(
            root / folder / "a.tif", "w", "GTiff", *SHAPE[::-1], 1, dtype=values.dtype, **place
        ) as file:
            file.write(values, 1)
    data = {name: root / name for name in ("images", "masks", "probabilities")}
    return data, su.evaluate(**data, out=root / "out")


def test_small_findings_have_their_exact_box_and_their_place_on_the_map(town):
    [error], [region] = town[1].label_errors, town[1].regions
    assert [error[key] for key in ("x", "y", "width", "height", "pixels")] == [1022, 41, 5, 5, 25]
    assert [region[key] for key in ("x", "y", "width", "height", "class_id")] == [3001, 10, 21, 21, 1]
    assert (error["map_x"], error["map_y"]) == (CORNER[0] + 2 * 1024.5, CORNER[1] - 2 * 43.5)
    # The zone's central meridian is 87° west, and a degree is 90 km long here.
    assert (error["longitude"], error["latitude"]) == pytest.approx((-87 + 2.049 / 90, 36.144), abs=1e-3)
    assert (town[1].images[0]["regions_unlisted"], town[1].images[0]["label_errors_unlisted"]) == (0, 0)


def test_a_crop_shows_the_input_its_labels_and_its_mask_pixel_for_pixel(town):
    folder, [error] = town[1].folder, town[1].record("a").label_errors
    built = np.zeros(SHAPE, bool)
    built[ERASED] = True
    built = built[tuple(map(slice, error.crop.start, error.crop.stop))]
    assert built.shape == (96, 128) and built.sum() == 25
    picture = np.asarray(Image.open(folder.crop_picture("a", error.crop.number)))
    np.testing.assert_array_equal(picture[..., 0] > 127, built)
    script = folder.crop_grids("a", error.crop.number).read_text()
    layers = json.loads(script.partition("=")[2].strip(" ;\n"))["layers"]
    labels, truth = (
        np.frombuffer(zlib.decompress(base64.b64decode(layers[name][0])), np.uint8) - 1
        for name in ("labels", "truth")
    )
    assert (labels == built.ravel()).all() and not truth.any()


@pytest.mark.slow
def test_another_order_finds_and_crops_again_and_starting_afresh_leaves_no_crop(town, tmp_path):
    data, out = town[0], shutil.copytree(town[1].path, tmp_path / "out")
    record = su.evaluate(**data, out=out, rank_by="entropy").record("a")
    [region] = record.regions
    assert record.regions_by == "entropy" and region.window == DOUBTFUL and region.coordinates
    assert record.label_errors == town[1].record("a").label_errors
    assert region.crop.number != record.label_errors[0].crop.number
    assert len(list(out.glob("previews/crops/*/a.*"))) == 4
    su.predict(images=data["images"], probabilities=data["probabilities"], out=out, overwrite=True)
    assert len(list(out.glob("previews/crops/*/a.*"))) == 2
