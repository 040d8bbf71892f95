"""Each export, read back by its program's own library."""

import json
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import nibabel
import numpy as np
import pyogrio.raw
import pytest
import rasterio
import shapely
import slicerio
import yaml
from PIL import Image
from pycocotools.coco import COCO

import seg_uncertainty as su
from seg_uncertainty.cli import main
from seg_uncertainty.core.classes import ClassTable
from seg_uncertainty.core.options.data import MaskOptions
from seg_uncertainty.data.items import Item
from seg_uncertainty.data.masks import decide_masks
from seg_uncertainty.data.pairing import find_items
from seg_uncertainty.handoff.annotation_tools import ANNOTATION_TOOLS
from seg_uncertainty.results.by_class import list_classes
from tests.data.reading import decide, mask_of, noise, read, user_ids, write_raster
from tests.data.slides import section, write_svs
from tests.handoff.made_up import blocks, picture, results_of
from tests.results.folders import geotiff

READERS = Path(__file__).parents[2] / ".venv-exports/bin/python"
CLASSES = ClassTable(("road", "background", '<a> & "b"/c'), (0, 5, 9))
DOUBTFUL = "doubtful region"
UTM = rasterio.Affine(0.5, 0.1, 5e5, 0.1, -0.5, 4e6)

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")


def labelling(seed, shape):
    """With holes, single pixels, and corners that touch."""
    specks = np.random.default_rng(seed).random(shape) < 0.02
    return ((3 * blocks(seed, shape, 5)).astype(int) + specks) % 3


def doubt(shape, *box):
    """One patch to mark, and a line that is too thin for that."""
    error = np.full(shape, 0.1)
    error[-2], error[box] = 0.9, 0.9
    return error


@pytest.fixture(scope="module")
def flat(tmp_path_factory):
    """A folder of two pictures and a raster, and the suggestions and patch of each picture in an export."""
    folder, box = tmp_path_factory.mktemp("flat"), np.s_[4:20, 10:30]
    wide, small, raster = labelling(0, (90, 400)), labelling(1, (30, 41)), labelling(2, (70, 250))
    wide[20:80] = 0  # longer than the longest run of a brush
    error = doubt(raster.shape, *np.s_[4:20, 135:155])
    error[30:40, 200:], raster[30:40, 200:] = np.nan, -1
    items = [
        picture(folder, "a/<x> & 'é'", blocks(0, wide.shape)),
        picture(folder, "b", blocks(1, small.shape), ".jpg"),
        geotiff(folder / "in", "map", raster.shape, crs="EPSG:32633", transform=UTM),
    ]
    errors = [doubt(wide.shape, *box), doubt(small.shape, *box), error]
    inputs = [(item, e, 0 * s, s) for item, e, s in zip(items, errors, (wide, small, raster), strict=True)]
    results = results_of(folder / "results", inputs, classes=CLASSES, identity={"second_opinion": "any"})
    names = ["a/<x> & 'é'.png", "b.jpg", "map_x0_y0.png", "map_x125_y0.png"]
    labels = dict(zip(names, (wide, small, raster[:, :125], raster[:, 125:]), strict=True))
    return results, labels, box


def export(flat, to, out):
    su.select(flat[0], count=4, tile=128, to=to, out=out)


def assert_read_back(shapes, flat, out):
    _, labels, box = flat
    marked = {name for name, label in shapes if label == DOUBTFUL}
    assert marked == labels.keys() - {"map_x0_y0.png"} and len(shapes) == 2 * len(labels) + len(marked)
    for name, expected in labels.items():
        assert Image.open(out / "images" / name).size == expected.shape[::-1]
        for channel in (0, 2):
            np.testing.assert_array_equal(shapes[name, CLASSES[channel]], expected == channel)
    for name in marked:
        # Smoothing takes the corners off.
        assert shapes[name, DOUBTFUL].sum() == shapes[name, DOUBTFUL][box].sum() == 16 * 20 - 4


@pytest.mark.slow
@pytest.mark.skipif(not READERS.exists(), reason="needs the libraries that `make test-exports` installs")
@pytest.mark.parametrize("to", ["cvat", "label-studio"])
def test_cvat_and_label_studio_read_the_suggestions_pixel_for_pixel(flat, tmp_path, to):
    export(flat, to, tmp_path)
    subprocess.run([READERS, "-I", Path(__file__).with_name("read_back.py"), to, tmp_path], check=True)
    with np.load(tmp_path / "read.npz") as found:
        assert_read_back({tuple(json.loads(key)): found[key] for key in found}, flat, tmp_path)


def test_yolo_is_read_back_pixel_for_pixel(flat, tmp_path):
    export(flat, "yolo", tmp_path)
    assert yaml.safe_load((tmp_path / "data.yaml").read_bytes())["names"] == {0: CLASSES[0], 1: CLASSES[2]}
    items, decoder = decide(
        MaskOptions(images=tmp_path / "images", masks=tmp_path / "labels", classes=CLASSES)
    )
    assert len(items) == len(flat[1])
    for item, expected in zip(items, flat[1].values(), strict=True):
        # Where the raster has no data, nothing is drawn.
        np.testing.assert_array_equal(user_ids(decoder, item), np.take([*CLASSES.ids, 5], expected))


def test_coco_is_read_pixel_for_pixel_and_tiles_keep_their_place(flat, tmp_path):
    export(flat, "coco", tmp_path)
    coco, shapes = COCO(tmp_path / "coco.json"), {}
    for shape in coco.anns.values():
        inside = coco.annToMask(shape) > 0
        shapes[coco.imgs[shape["image_id"]]["file_name"], coco.cats[shape["category_id"]]["name"]] = inside
        left, top, right, bottom = Image.fromarray(inside).getbbox()
        assert (shape["bbox"], shape["area"]) == ([left, top, right - left, bottom - top], inside.sum())
    assert_read_back(shapes, flat, tmp_path)
    with rasterio.open(tmp_path / "tiles/map_x125_y0.tif") as tile:
        assert (tile.crs, tile.shape, tile.read().max()) == ("EPSG:32633", (70, 125), 90)
        assert tile.xy(3, 4) == pytest.approx(rasterio.transform.xy(UTM, 3, 129), abs=1e-6)


def test_a_tile_keeps_every_band_and_its_gaps(tmp_path):
    bands = 1 + noise(5, 40, 120, dtype=np.int16) // 2
    bands[:, :9, 100:] = -9999
    item = Item("map", write_raster(tmp_path / "map.tif", bands, nodata=-9999))
    results = results_of(tmp_path / "results", [(item, doubt((40, 120), *np.s_[5:20, 70:90]))])
    su.select(results, count=1, tile=64, to="coco", out=tmp_path)
    pixels, valid = read(tmp_path / "tiles/map_x60_y0.tif")
    np.testing.assert_equal((np.moveaxis(pixels, -1, 0), valid), (bands[..., 60:], bands[0, :, 60:] > 0))


def features_on(path, shape, transform):
    """The layer's CRS, and each feature's class, score, and the pixels whose centres it holds."""
    meta, _, geometries, (names, scores, *_) = pyogrio.raw.read(path)
    centres = np.reshape(rasterio.transform.xy(transform, *np.indices(shape)), (2, *shape))
    polygons = shapely.from_wkb(geometries)
    inside = np.array([shapely.contains_xy(each, *centres) for each in polygons])
    assert shapely.is_valid(polygons).all()
    return meta["crs"], names, scores, inside


def test_geojson_lies_in_the_rasters_coordinates_with_class_and_score(flat, tmp_path):
    (marks := tmp_path / "marks.csv").write_text("name,mark\nmap,fix\nb,fix")
    su.select(flat[0], count=2, tile=128, marks=marks, to="geojson", out=tmp_path)
    crs, names, scores, inside = features_on(tmp_path / "geojson/map.geojson", (70, 250), UTM)
    expected = np.hstack([np.full((70, 125), -1), flat[1]["map_x125_y0.png"]])
    assert crs == "EPSG:32633"
    for name, pixels in (
        ("labelled area", expected >= 0),
        ("road", expected == 0),
        (CLASSES[2], expected == 2),
    ):
        np.testing.assert_array_equal(inside[names == name].sum(axis=0), pixels)
    error, scored = flat[0].map("map", "error_probability"), names != "labelled area"
    assert scores[scored] == pytest.approx([error[each].mean() for each in inside[scored]], abs=1e-3)
    assert scores[names == DOUBTFUL].tolist() == [0.9]
    _, names, _, inside = features_on(tmp_path / "geojson/b.geojson", (30, 41), rasterio.Affine.identity())
    np.testing.assert_array_equal(inside[names == "road"].any(axis=0), flat[1]["b.jpg"] == 0)


def trained_on(images, masks, class_property=None, **options):
    """The masks that `train` would take, as channels."""
    settings = MaskOptions(images=images, masks=masks, class_property=class_property, **options)
    decoder = decide_masks(items := find_items(settings), settings, CLASSES, 255)
    channels = {id: channel for channel, id in enumerate(CLASSES.ids)} | {-1: -1}
    return {item.name: np.vectorize(channels.get)(user_ids(decoder, item)) for item in items}


@pytest.mark.filterwarnings("ignore::seg_uncertainty.SegUncertaintyWarning")
@pytest.mark.parametrize(
    ("to", "file"), [("cvat", "cvat.zip"), ("label-studio", "tasks.json"), ("coco", "coco.json")]
)
def test_pictures_and_tiles_come_back_into_training_without_their_marks(flat, tmp_path, to, file):
    export(flat, to, tmp_path)
    if to == "label-studio":  # as when each task is submitted unchanged
        (tmp_path / file).write_text((tmp_path / file).read_text().replace('"predictions"', '"annotations"'))
    found = trained_on(flat[0].path.with_name("in"), tmp_path / file) | trained_on(
        tmp_path / "tiles", tmp_path / file
    )
    # Where a real image has no data, training leaves it out whatever its mask says.
    np.testing.assert_equal(found, {name[:-4]: np.abs(labels) for name, labels in flat[1].items()})


def test_pictures_keep_the_names_that_pair_them_and_none_replaces_another(tmp_path):
    labels = {
        name: labelling(seed, (32, 48)) for seed, name in enumerate(["9\u202fAM", "東\u3000京", "a", "a.png"])
    }
    inputs = [(picture(tmp_path, name, blocks(0)), 0.1, own) for name, own in labels.items()]
    results = results_of(tmp_path / "results", inputs, classes=CLASSES)
    su.select(results, count=4, to="cvat", out=tmp_path / "out")
    np.testing.assert_equal(trained_on(tmp_path / "in", tmp_path / "out/cvat.zip"), labels)
    inputs = [(picture(tmp_path, "b\x01", blocks(0)), 0.2)]
    with pytest.raises(su.SegUncertaintyError, match="a character that no export can hold"):
        su.select(results_of(tmp_path / "more", inputs), count=1, to="cvat", out=tmp_path / "next")


def namesakes(folder, to, endings):
    """A result folder of inputs that are all named a, and the labels of each. The last is worth least."""
    shape, inputs = (9, 12, 7) if to == "slicer" else (32, 48), []
    (folder / "in").mkdir()
    for seed, ending in enumerate(endings):
        path = folder / f"in/a{ending}"
        if to == "slicer":
            nibabel.save(nibabel.Nifti1Image(blocks(seed, shape, 2), np.eye(4)), path)
        else:
            picture(folder, "a", blocks(seed), ending)
        inputs.append((Item(path.name, path), 0.5 - seed / 10, labelling(seed, shape)))
    return results_of(folder / "results", inputs, classes=CLASSES), {i.name: own for i, _, own in inputs}


@pytest.mark.filterwarnings("ignore:images left out for want of a mask")
@pytest.mark.parametrize("left_out", [0, 1])
@pytest.mark.parametrize("to", ANNOTATION_TOOLS)
def test_inputs_that_differ_only_in_their_extension_each_get_their_own_labels_back(tmp_path, to, left_out):
    endings = (".nii", ".nii.gz") if to == "slicer" else (".tif", ".jpg", ".jpeg", ".png")
    results, labels = namesakes(tmp_path, to, endings)
    chosen = su.select(results, count=len(labels) - left_out, to=to, out=tmp_path / "out")
    file = tmp_path / "out" / ANNOTATION_TOOLS[to].files[0]
    if to == "label-studio":
        file.write_text(file.read_text().replace('"predictions"', '"annotations"'))
    found = trained_on(tmp_path / "in", file)
    np.testing.assert_equal(found, {row["name"]: labels[row["name"]] for row in chosen})


@pytest.mark.filterwarnings("ignore:images left out for want of a mask")
@pytest.mark.parametrize(("to", "endings"), [("geojson", (".jpg", ".png")), ("slicer", (".nii.gz", ".nii"))])
def test_an_old_mask_beside_its_image_does_not_come_back_as_an_image(tmp_path, to, endings):
    name, labels = next(iter(namesakes(tmp_path, to, endings)[1].items()))
    results = results_of(
        tmp_path / "one", [(Item("a", tmp_path / "in" / name), 0.1, labels)], classes=CLASSES
    )
    su.select(results, count=1, to=to, out=tmp_path / "out")
    found = trained_on(tmp_path / "in", tmp_path / "out" / to)
    np.testing.assert_equal(found, {name: labels})


@pytest.mark.filterwarnings("ignore:images left out for want of a mask")
def test_label_studios_tasks_come_back_to_subfolders_named_images(tmp_path):
    labels = {name: labelling(seed, (32, 48)) for seed, name in enumerate(["x/images/a", "y/images/a"])}
    inputs = [(picture(tmp_path, name, blocks(0)), 0.1, own) for name, own in labels.items()]
    results = results_of(tmp_path / "results", inputs, classes=CLASSES)
    su.select(results, count=2, to="label-studio", out=tmp_path / "out")
    file = tmp_path / "out/tasks.json"
    file.write_text(file.read_text().replace('"predictions"', '"annotations"'))
    np.testing.assert_equal(trained_on(tmp_path / "in", file), labels)


def test_a_moved_project_finds_its_images(tmp_path, monkeypatch):
    (tmp_path / "old").mkdir()
    monkeypatch.chdir(tmp_path / "old")
    results_of(Path("results"), [(picture(Path(), "a", blocks(0)), 0.1)])
    monkeypatch.chdir((tmp_path / "old").rename(tmp_path / "new"))
    su.select("results", count=1, to="coco", out="next")
    np.testing.assert_array_equal(Image.open("next/images/a.png"), Image.open("in/a.png"))


def test_an_export_says_what_it_leaves_out(scan, tmp_path):
    inputs = [(Item("head", scan[0].path.with_name("in") / "head.nii.gz"), 0.9)]
    inputs += [(picture(tmp_path, "a", blocks(0)), 0.1)]
    results = results_of(tmp_path / "results", inputs, identity={"output_index": 0})
    with pytest.warns(su.SegUncertaintyWarning) as heard:
        assert su.select(results, count=1, to="coco", out=tmp_path)[0]["name"] == "a"
    assert "takes no volumes, such as head, so they are left out" in str(heard[0].message)
    assert "as absent" in str(heard[1].message)


@pytest.mark.parametrize("crs", ["EPSG:32633", "EPSG:4326", "+proj=laea +lat_0=40 +lon_0=9 +ellps=WGS84"])
def test_a_rasters_tile_comes_back_in_any_crs_and_the_rest_is_void(tmp_path, crs):
    place = rasterio.Affine(1e-4, 0, 9, 0, -1e-4, 40) if "4326" in crs else UTM
    item, labels = geotiff(tmp_path, "map", (40, 120), crs=crs, transform=place), labelling(0, (40, 120))
    inputs = [(item, doubt(labels.shape, *np.s_[5:20, 70:90]), labels)]
    results = results_of(tmp_path / "results", inputs, classes=CLASSES)
    su.select(results, count=1, tile=64, to="geojson", out=tmp_path)
    labels[:, :60] = -1
    np.testing.assert_equal(trained_on(item.image, tmp_path / "geojson/map.geojson"), {"map": labels})
    assert pyogrio.read_info(tmp_path / "geojson/map.geojson")["crs"] == (crs if ":" in crs else "EPSG:4326")


def test_a_slides_tile_is_at_its_resolution_and_its_outlines_at_the_full_one(tmp_path):
    pixels, labels = section()[0], labelling(0, (128, 192))
    item = Item("slide", write_svs(tmp_path / "slide.svs", pixels), mpp=4.0)
    inputs = [(item, doubt(labels.shape, *np.s_[5:20, 70:90]), labels)]
    results = results_of(tmp_path / "results", inputs, classes=CLASSES, identity={"mpp": 4.0})
    for to in ("geojson", "coco"):
        su.select(results, count=1, tile=64, to=to, out=tmp_path / to)
    expected = np.full(labels.shape, -1)
    expected[:64, 64:128] = labels[:64, 64:128]
    found = trained_on(item.image, tmp_path / "geojson/geojson/slide.geojson")
    np.testing.assert_equal(found, {"slide": expected.repeat(2, 0).repeat(2, 1)})
    halved = pixels[:128, 128:256].reshape(64, 2, 64, 2, 3).mean(axis=(1, 3))
    np.testing.assert_allclose(Image.open(tmp_path / "coco/tiles/slide_x64_y0.tif"), halved, atol=1)
    with Item("tile", tmp_path / "coco/tiles/slide_x64_y0.tif", mpp=4.0).open() as tile:
        assert (tile.shape, tile.mpp) == ((64, 64), 4.0)
    su.select(results, count=1, to="coco", out=(whole := tmp_path / "whole"))
    np.testing.assert_equal(trained_on(whole / "tiles", whole / "coco.json"), {"slide_x0_y0": labels})


@pytest.fixture(scope="module")
def scan(tmp_path_factory):
    folder, labels = tmp_path_factory.mktemp("scan"), labelling(0, (14, 18, 11))
    affine = np.array([[0, -0.8, 0.3, 30], [1.2, 0, 0, -7], [0, 0.1, 2.4, 11], [0, 0, 0, 1]])
    (folder / "in").mkdir()
    nibabel.save(nibabel.Nifti1Image(labels.astype(np.int16), affine), path := folder / "in/head.nii.gz")
    inputs = [(Item("head", path), doubt(labels.shape, *np.s_[2:7, 9:14, 3:8]), labels)]
    return results_of(folder / "results", inputs, classes=CLASSES), labels, affine


def test_slicer_gets_the_labels_and_a_point_in_each_mark_where_the_patient_is(scan, tmp_path):
    results, labels, affine = scan
    su.select(results, count=1, to="slicer", out=tmp_path)
    saved, lps = slicerio.read_segmentation(str(tmp_path / "slicer/head.seg.nrrd")), np.diag([-1, -1, 1, 1])
    np.testing.assert_allclose(saved["ijkToLPS"], lps @ affine, atol=1e-5)
    for segment, channel in zip(saved["segments"], (0, 2), strict=True):
        assert segment["name"] == CLASSES[channel] and segment["labelValue"] > 0
        np.testing.assert_array_equal(saved["voxels"] == segment["labelValue"], labels == channel)
    (markup,) = json.loads((tmp_path / "slicer/head.mrk.json").read_text())["markups"]
    (point,) = markup["controlPoints"]
    assert point["position"] == pytest.approx((lps @ affine @ [4, 11, 5, 1])[:3], abs=1e-4)
    found = trained_on(results.path.with_name("in"), tmp_path / "slicer")
    np.testing.assert_equal(found, {"head": labels})


@pytest.mark.parametrize("mark", ["fine", "fix"])
def test_a_reviewed_region_is_unmarked_or_marked_whole(flat, tmp_path, mark):
    regions = [row for row in flat[0].regions if row["name"] == "b"]
    rows = "".join(f"b,{row['region']},{mark}\n" for row in regions)
    (marks := tmp_path / "marks.csv").write_text(f"name,region,mark\n{rows}b,,fix")
    su.select(flat[0], count=1, marks=marks, to="coco", out=tmp_path)
    shapes = json.loads((tmp_path / "coco.json").read_text())["annotations"]
    areas = {shape["area"] for shape in shapes if "score" in shape}
    assert regions
    assert areas >= {row["width"] * row["height"] for row in regions} if mark == "fix" else not areas


def test_a_refusal_leaves_nothing_half_written(flat, scan, tmp_path, capsys):
    def refusal(results, *more):
        assert main(["select", results.path, "--count", 2, "--out", tmp_path / "out", *more]) == 1
        assert not (tmp_path / "out").exists()
        return capsys.readouterr().err

    assert "give --to slicer" in refusal(scan[0], "--to", "cvat")
    assert "give --to cvat, label-studio, coco" in refusal(flat[0], "--to", "slicer")
    items = [picture(tmp_path, name, blocks(seed)) for seed, name in enumerate("ab")]
    results = results_of(tmp_path / "results", [(items[0], 0.5), (items[1], 0.2)])
    items[1].image.unlink()
    assert "b.png is gone" in refusal(results, "--to", "cvat")
    picture(tmp_path, "b", blocks(5, side=1))
    assert "has changed since its labels" in refusal(results, "--to", "label-studio")


@pytest.mark.parametrize("to", ["cvat", "label-studio", "coco", "yolo", "geojson"])
@pytest.mark.parametrize("given", [True, False])
def test_classes_with_the_names_that_marks_have_come_back(tmp_path, to, given):
    (tmp_path / "in").mkdir()
    classes = ClassTable.of(["background", "Doubtful region", "labelled area"])
    item, labels = (
        geotiff(tmp_path / "in", "map", (40, 60), crs="EPSG:32633", transform=UTM),
        labelling(0, (40, 60)),
    )
    inputs = [(item, doubt(labels.shape, *np.s_[5:20, 10:30]), labels)]
    su.select(results_of(tmp_path / "results", inputs, classes=classes), count=1, to=to, out=tmp_path / "out")
    file = tmp_path / "out" / ANNOTATION_TOOLS[to].files[0]
    if to == "label-studio":
        file.write_text(file.read_text().replace('"predictions"', '"annotations"'))
    options = MaskOptions(images=tmp_path / "in", masks=file, classes=",".join(classes) if given else None)
    (item,), decoder = decide(options)
    assert decoder.classes.names == classes.names
    np.testing.assert_array_equal(user_ids(decoder, item), labels)


def test_a_polygon_that_was_edited_or_added_wins_over_those_of_the_export(tmp_path):
    (tmp_path / "in").mkdir()
    labels = np.ones((40, 60), int)
    labels[5:15, 5:15], labels[5:10, 20:25], labels[25:30, 40:45], labels[35:38, 2:6] = 0, 2, 2, 2
    item = geotiff(tmp_path / "in", "map", labels.shape, crs="EPSG:32633", transform=UTM)
    su.select(
        results_of(tmp_path / "r", [(item, 0.1, labels)], classes=CLASSES),
        count=1,
        to="geojson",
        out=tmp_path,
    )
    layer = json.loads((path := tmp_path / "geojson/map.geojson").read_text())
    [road] = [each for each in layer["features"] if each["properties"]["class"] == "road"]

    def box(*edges):
        return shapely.affinity.affine_transform(shapely.box(*edges), UTM.to_shapely()).__geo_interface__

    road["geometry"] = box(5, 2, 30, 15)
    layer["features"].append(
        {"type": "Feature", "properties": {"class": "road"}, "geometry": box(38, 22, 50, 33)}
    )
    path.write_text(json.dumps(layer))
    labels[2:15, 5:30] = labels[22:33, 38:50] = 0
    np.testing.assert_equal(trained_on(tmp_path / "in", path), {"map": labels})
    first_of_another = next(each for each in layer["features"] if each["properties"]["class"] == CLASSES[2])
    first_of_another["geometry"] = box(25, 10, 35, 20)
    path.write_text(json.dumps(layer))
    labels[10:20, 25:35] = 2
    labels[10:15, 25:30] = -1
    with pytest.raises(su.SegUncertaintyError, match="were both edited"):
        trained_on(tmp_path / "in", path)
    np.testing.assert_equal(trained_on(tmp_path / "in", path, void_overlaps=True), {"map": labels})
    styled = ElementTree.parse(path.with_suffix(".qml")).findall("renderer-v2/categories/category")
    assert [each.get("value") for each in styled] == [*CLASSES, DOUBTFUL, "labelled area"]


def test_a_pictures_geojson_comes_back_with_only_what_qupath_keeps(flat, tmp_path):
    su.select(flat[0], count=4, tile=128, to="geojson", out=tmp_path)
    layer = json.loads((path := tmp_path / "geojson/b.geojson").read_text())
    for feature in layer["features"]:
        kept = ("objectType", "classification", "name", "measurements", "metadata")
        feature["properties"] = {key: value for key, value in feature["properties"].items() if key in kept}
    mark = layer["features"][-1]["properties"]
    assert (mark["name"], mark["measurements"]) == ("the network is likely wrong", {"score": 0.9})
    path.write_text(json.dumps(layer))
    np.testing.assert_equal(trained_on(flat[0].path.with_name("in") / "b.jpg", path), {"b": flat[1]["b.jpg"]})


@pytest.mark.parametrize(("to", "shape"), [("coco", (32, 48)), ("slicer", (9, 12, 7))])
def test_the_export_of_one_overlapping_class_has_the_others_too(tmp_path, to, shape):
    wanted = np.stack([blocks(seed, shape, 3) > 0.5 for seed in range(3)])
    if to == "slicer":
        nibabel.save(nibabel.Nifti1Image(blocks(0, shape), np.eye(4)), image := tmp_path / "a.nii")
    else:
        image = picture(tmp_path, "a", blocks(0)).image
    names = ["x", "y", "z"]
    list_classes(tmp_path / "r", ClassTable.of(names).overlapping(), overwrite=False)
    for index, name in enumerate(names):
        options = {"classes": ClassTable.of(["background", name]), "identity": {"output_index": index}}
        results_of(tmp_path / "r" / name, [(Item("a", image), 0.1, wanted[index].astype(int))], **options)
    su.select(tmp_path / "r/y", count=1, to=to, out=tmp_path / "out")
    if to == "slicer":
        saved = slicerio.read_segmentation(str(tmp_path / "out/slicer/a.seg.nrrd"))
        found = {s["name"]: saved["voxels"][s["layer"]] == s["labelValue"] for s in saved["segments"]}
    else:
        coco = COCO(tmp_path / "out/coco.json")
        found = {coco.cats[each["category_id"]]["name"]: coco.annToMask(each) for each in coco.anns.values()}
    np.testing.assert_equal(found, dict(zip(names, wanted, strict=True)))


@pytest.mark.parametrize("plant", ["plant", "Void"])
def test_an_audit_hands_out_the_spoilt_mask_itself_with_its_error_marked(tmp_path, plant):
    truth = np.zeros((40, 48), np.uint8)
    truth[5:20, 5:20] = truth[24:36, 28:44] = 1
    mask = truth.copy()
    mask[24:36, 28:44], mask[:2] = 0, 255
    for folder in ("masks", "saved"):
        (tmp_path / folder).mkdir()
    for seed, name in enumerate("abcdef"):
        picture(tmp_path, name, blocks(seed, truth.shape))
        Image.fromarray(mask if name == "d" else truth).save(tmp_path / f"masks/{name}.png")
        np.save(tmp_path / f"saved/{name}.npy", 0.01 + 0.98 * np.stack([truth == 0, truth == 1]))
    data = {"images": tmp_path / "in", "classes": ["soil", plant], "ignore": 255}
    results = su.audit(**data, masks=tmp_path / "masks", probabilities=tmp_path / "saved", out=tmp_path / "r")
    assert su.select(results, count=1, to="coco", out=tmp_path)[0]["name"] == "d"
    shapes = json.loads((tmp_path / "coco.json").read_text())["annotations"]
    assert [shape["bbox"] for shape in shapes if "score" in shape] == [[28, 24, 16, 12]]
    found = mask_of(tmp_path / "images/d.png", tmp_path / "coco.json", f"soil,{plant}")
    np.testing.assert_array_equal(found, mask.astype(np.int8))
    Image.fromarray(truth).save(tmp_path / "masks/d.png")
    with pytest.raises(su.SegUncertaintyError, match=r"d\.png has changed since the audit"):
        su.select(results, count=1, to="coco", out=tmp_path / "again")
