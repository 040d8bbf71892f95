"""What a file declares reaches the results: its scale and offset, its position, and its resolution."""

import json

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import seg_uncertainty as su
from seg_uncertainty.core.errors import InputError
from tests.data.reading import write_raster
from tests.data.slides import GLASS, write_svs

rasterio = pytest.importorskip("rasterio")
TRUTH = (np.arange(16 * 24).reshape(16, 24) % 7 < 3).astype(np.uint8)
REFLECTANCE = np.where(TRUTH, 0.55, 0.45)


def bright(channels=1):
    """The second class is where the mean of the channels is above a half."""
    layer = nn.Conv2d(channels, 2, 1)
    layer.weight.data = torch.tensor([0.0, 20 / channels]).repeat(channels, 1).T.reshape(2, channels, 1, 1)
    layer.bias.data = torch.tensor([0.0, -10])
    return layer


def predict(folder, channels=1, **options):
    options = {
        "model": bright(channels),
        "classes": 2,
        "normalization": "unit",
        "out": folder / "out",
    } | options
    return su.predict(images=folder / "images", one_pass=True, **options)


@pytest.fixture
def scenes(tmp_path):
    """The same ground, as Sentinel-2 stores it without and with an offset, and as Landsat does."""
    (tmp_path / "images").mkdir()
    for name, scale, offset in (("early", 1e-4, 0), ("late", 1e-4, -0.1), ("landsat", 2.75e-5, -0.2)):
        stored = ((REFLECTANCE - offset) / scale).round().astype(np.uint16)
        with rasterio.open(write_raster(tmp_path / "images" / f"{name}.tif", stored[None]), "r+") as file:
            file.scales, file.offsets = [scale], [offset]
    return tmp_path


def test_scenes_that_store_the_same_ground_differently_get_the_same_labels(scenes):
    results = predict(scenes)
    for name in ("early", "late", "landsat"):
        np.testing.assert_array_equal(results.labels(name), TRUTH)


def test_an_exported_tile_declares_the_scale_of_its_scene(tmp_path):
    (tmp_path / "images").mkdir()
    stored = np.tile(np.where(TRUTH, 6500, 5500).astype(np.uint16), (1, 4, 8))
    with rasterio.open(write_raster(tmp_path / "images" / "a.tif", stored), "r+") as file:
        file.scales, file.offsets = [1e-4], [-0.1]
    su.select(predict(tmp_path).path, count=1, tile=64, to="cvat", out=tmp_path / "next")
    [tile] = (tmp_path / "next" / "tiles").iterdir()
    with rasterio.open(tile) as file:
        assert np.unique(file.read(1) * file.scales[0] + file.offsets[0]) == pytest.approx([0.45, 0.55])


def test_a_range_that_fits_only_the_stored_numbers_needs_the_flag(scenes):
    with pytest.raises(InputError, match=r"scale and offset.*--stored-values"):
        predict(scenes, max_value=10000)
    results = predict(scenes, max_value=10000, stored_values=True)
    np.testing.assert_array_equal(results.labels("early"), TRUTH)
    assert results.labels("late").all()


def test_a_network_that_takes_raw_values_must_be_told_which(scenes):
    with pytest.raises(InputError, match=r"raw values.*--stored-values.*--no-stored-values"):
        predict(scenes, normalization="none")
    np.testing.assert_array_equal(
        predict(scenes, normalization="none", stored_values=False).labels("late"), TRUTH
    )
    assert predict(scenes, normalization="none", stored_values=True, out=scenes / "b").labels("late").all()


@pytest.mark.slow
def test_a_network_trained_here_on_raw_values_needs_no_flag(scenes):
    (scenes / "masks").mkdir()
    for name in ("early", "late", "landsat"):
        Image.fromarray(TRUTH).save(scenes / "masks" / f"{name}.png")
    data = {"images": scenes / "images", "masks": scenes / "masks", "classes": 2, "model": bright()}
    su.train(**data, normalization="none", steps=1, batch_size=2, crop=16, dropout=0, out=scenes / "run")
    results = predict(scenes, checkpoint=scenes / "run", normalization=None)
    np.testing.assert_array_equal(results.labels("late"), TRUTH)


def test_a_checkpoint_keeps_the_reading_that_it_was_trained_with(scenes):
    path = scenes / "old.safetensors"
    su.save_checkpoint(bright(), path, classes=2, normalization={"mean": 0, "std": 1, "max_value": 10000})
    with safe_open(path, "pt") as file:
        [(key, text)] = file.metadata().items()
    stored = json.loads(text) | {"format_version": 2}
    del stored["stored_values"]
    save_file(load_file(path), path.with_stem("older"), {key: json.dumps(stored)})
    results = predict(
        scenes, checkpoint=path.with_stem("older"), normalization=None, image_pattern="ear*.tif"
    )
    np.testing.assert_array_equal(results.labels("early"), TRUTH)


@pytest.mark.slow
@pytest.mark.parametrize(("stored_values", "peak"), [(None, 0.55), (True, 6500)])
def test_training_reads_scenes_as_prediction_does(scenes, stored_values, peak):
    (scenes / "masks").mkdir()
    for name in ("early", "late", "landsat"):
        Image.fromarray(TRUTH).save(scenes / "masks" / f"{name}.png")
    data = {"images": scenes / "images", "masks": scenes / "masks", "classes": 2}
    su.train(**data, steps=1, batch_size=2, crop=16, stored_values=stored_values, out=scenes / "run")
    spec = su.load_checkpoint(scenes / "run").spec
    assert (spec.stored_values, spec.peak) == (stored_values, pytest.approx(peak, rel=1e-3))


def test_a_plain_tiff_declares_a_scale_for_each_band(tmp_path):
    (tmp_path / "images").mkdir()
    items = (
        f'<Item name="SCALE" sample="{n}" role="scale">{scale}</Item>' for n, scale in enumerate((0.01, 1e-3))
    )
    tag = (42112, "s", 0, f"<GDALMetadata>{''.join(items)}</GDALMetadata>", True)
    stored = (REFLECTANCE[..., None] * [100, 1000]).round().astype(np.uint16)
    tifffile.imwrite(tmp_path / "images" / "a.tif", stored, planarconfig="contig", extratags=[tag])
    np.testing.assert_array_equal(predict(tmp_path, 2).labels("a"), TRUTH)


@pytest.mark.parametrize("copies", [1, pytest.param(90, marks=pytest.mark.slow)])
def test_the_results_of_a_picture_with_a_world_file_lie_on_the_map(tmp_path, copies):
    (tmp_path / "images").mkdir()
    truth = np.tile(TRUTH, (1, copies))
    Image.fromarray(truth * 255).save(tmp_path / "images" / "a.png")
    (tmp_path / "images" / "a.pgw").write_text("2\n0\n0\n-2\n500001\n3999999\n")
    (tmp_path / "images" / "a.prj").write_text(rasterio.CRS.from_epsg(32633).to_wkt())
    results = predict(tmp_path)
    with rasterio.open(results.path / "labels" / "a.tif") as file:
        assert (file.crs.to_epsg(), file.transform.to_gdal()) == (32633, (500000, 2, 0, 4000000, 0, -2))
        np.testing.assert_array_equal(file.read(1), truth)
    assert (results.areas[1]["area"], results.areas[1]["unit"]) == (4 * truth.sum(), "m²")


def test_a_slide_that_is_all_glass_needs_the_flag(tmp_path, capsys):
    (tmp_path / "images").mkdir()
    write_svs(tmp_path / "images" / "a.svs", np.full((64, 64, 3), GLASS, np.uint8))
    with pytest.raises(su.SegUncertaintyError, match="1 of 1 image failed"):
        predict(tmp_path, 3)
    assert "give --keep-glass" in capsys.readouterr().err
    for folder in ("masks", "probs"):
        (tmp_path / folder).mkdir()
    Image.fromarray(np.eye(64, dtype=np.uint8)).save(tmp_path / "masks" / "a.png")
    np.save(tmp_path / "probs" / "a.npy", np.full((64, 64), 0.7, np.float32))
    with pytest.raises(su.SegUncertaintyError, match="1 of 1 image failed"):
        su.predict(probabilities=tmp_path / "probs", images=tmp_path / "images", out=tmp_path / "saved")
    assert "give --keep-glass" in capsys.readouterr().err
    data = {"images": tmp_path / "images", "masks": tmp_path / "masks", "classes": 2}
    with pytest.raises(su.SegUncertaintyError, match="give --keep-glass"):
        su.train(model=bright(3), **data, out=tmp_path / "run")
    assert (predict(tmp_path, 3, keep_glass=True, overwrite=True).labels("a") == 1).all()
