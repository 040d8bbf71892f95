"""GeoJSON and GeoPackage, against GDAL's filling."""

import itertools
import json
import sys
import tracemalloc

import numpy as np
import pytest
from PIL import Image

from seg_uncertainty.core.errors import InputError, SegUncertaintyWarning
from seg_uncertainty.core.options.data import MaskOptions
from seg_uncertainty.core.windows import grid
from seg_uncertainty.data.annotations.map_layer import MapLayer
from tests.data.reading import decide, mask_of, user_ids, write_raster
from tests.data.slides import section, write_svs

rasterio, shapely = pytest.importorskip("rasterio"), pytest.importorskip("shapely")
features, warp = pytest.importorskip("rasterio.features"), pytest.importorskip("rasterio.warp")
pytestmark = pytest.mark.filterwarnings("error::seg_uncertainty.SegUncertaintyWarning")

SHAPE, UTM = (40, 50), "EPSG:32630"
TURNED = rasterio.Affine(9, 2, 5e5, 3, -10, 4e6)
RING = shapely.Point(12.2, 14.1).buffer(10).difference(shapely.Point(13, 14.3).buffer(5))
PARTS = shapely.MultiPolygon([shapely.box(44.2, -9, 70, 8.7), shapely.Point(12, 14).buffer(2.2)])
DRAWN = [
    (RING, "wall"),
    (PARTS, "roof"),
    (shapely.box(18, 10, 30, 13), "roof"),
    (shapely.box(90, 0, 99, 9), "wall"),
]


def on_map(shape, crs=UTM):
    moved = shapely.transform(
        shape, lambda points: np.c_[points, points[:, 0] * 0 + 1] @ np.reshape(TURNED, (3, 3))[:2].T
    )
    return warp.transform_geom(UTM, crs, moved)


def write_layer(path, drawn, crs=UTM, stated=True):
    shapes = [on_map(shape, crs) if crs else shape.__geo_interface__ for shape, _ in drawn]
    if path.suffix == ".gpkg":
        wkb = shapely.to_wkb([shapely.geometry.shape(shape) for shape in shapes])
        values = [np.array([name for _, name in drawn], object)]
        pytest.importorskip("pyogrio").raw.write(
            path, wkb, values, ["class"], crs=crs, geometry_type="Unknown"
        )
        return path
    rows = zip(shapes, drawn, strict=True)
    layer = [
        {"type": "Feature", "geometry": shape, "properties": {"class": name}} for shape, (_, name) in rows
    ]
    named = (
        {"crs": {"properties": {"name": f"urn:ogc:def:crs:{crs.replace(':', '::')}"}}}
        if crs and stated
        else {}
    )
    path.write_text(json.dumps({"type": "FeatureCollection", "features": layer, **named}))
    return path


def burnt(drawn, ids):
    return features.rasterize([(shape, ids[name]) for shape, name in drawn], SHAPE, dtype="int16")


@pytest.fixture
def raster(tmp_path):
    return write_raster(tmp_path / "scene.tif", np.ones((1, *SHAPE), np.uint8), transform=TURNED)


@pytest.mark.parametrize(
    ("name", "crs", "stated"),
    [
        ("a.geojson", UTM, True),
        ("a.json", UTM, False),
        ("a.geojson", "EPSG:4326", False),
        ("a.geojson", "EPSG:4326", True),
        ("a.geojson", "EPSG:3857", True),
        ("a.gpkg", UTM, True),
        ("a.gpkg", "EPSG:4326", True),
    ],
)
def test_holes_parts_and_edges_in_any_crs(raster, tmp_path, name, crs, stated):
    layer = write_layer(tmp_path / name, DRAWN, crs, stated)
    expected = burnt(DRAWN, {"roof": 1, "wall": 2})
    (item,), decoder = decide(MaskOptions(images=tmp_path, masks=layer, class_property="class"))
    assert decoder.classes.names == ("background", "roof", "wall") and expected[14, 8] == 0
    with item.open() as image, decoder.open_for(item, image) as mask:
        assert all((mask.read(window) == expected[window]).all() for window in grid(SHAPE, (13, 19)))
    assert (mask_of(raster, layer, None) == expected).all()
    assert (mask_of(raster, layer, None, class_property="none") == (expected > 0)).all()


def test_all_outside_the_labelled_areas_is_void(raster, tmp_path):
    marks = [(shapely.box(0, 0, 20, 16), "labelled area"), (shapely.box(0, 0, 50, 40), "doubtful region")]
    expected = np.full(SHAPE, -1)
    expected[:16, :20] = burnt(DRAWN[:1], {"wall": 1})[:16, :20]
    layer = write_layer(tmp_path / "a.geojson", [DRAWN[0], *marks])
    assert (mask_of(raster, layer, None) == expected).all()
    assert (mask_of(raster, layer, "soil,wall", class_property="class") == expected).all()


def test_numbers_are_ids_and_gaps_are_void(raster, tmp_path):
    drawn = [(RING, 7.0), (PARTS, None), (shapely.LineString([(0, 0), (9, 9)]), 7)]
    layer = write_layer(tmp_path / "a.geojson", drawn)
    with pytest.warns(SegUncertaintyWarning, match="lines and points are passed over|without a value"):
        ids = mask_of(raster, layer, None, class_property="class", skip_lines=True)
        for class_property in ("class", "none"):
            with pytest.raises(InputError, match="--skip-lines"):
                mask_of(raster, layer, None, class_property=class_property)
    assert (ids == burnt(drawn[:2], {7: 7, None: -1})).all()


def test_a_raster_that_no_shape_reaches_is_left_out(raster, tmp_path):
    write_raster(
        tmp_path / "far.tif", np.ones((1, 9, 9), np.uint8), transform=rasterio.Affine(9, 0, 6e5, 0, -9, 4e6)
    )
    layer = write_layer(tmp_path / "all.geojson", DRAWN[:1])
    with pytest.warns(SegUncertaintyWarning, match=r"images left out for want of a mask: far\.tif$"):
        assert [item.name for item in decide(MaskOptions(images=tmp_path, masks=layer))[0]] == ["scene"]
    with pytest.raises(InputError, match=r"no shape in .* lies on .*far\.tif; check the CRS"):
        mask_of(tmp_path / "far.tif", layer)
    with pytest.raises(InputError, match=r"all\.geojson.* lies on none of the images"):
        decide(MaskOptions(images=tmp_path, masks=layer, image_pattern="far*"))
    # A layer of its own name says that it is empty.
    write_layer(tmp_path / "far.geojson", [])
    layer.rename(tmp_path / "scene.geojson")
    with pytest.warns(SegUncertaintyWarning, match="1 image without any shape"):
        items, decoder = decide(MaskOptions(images=tmp_path, masks=tmp_path))
    assert [user_ids(decoder, item).any() for item in items] == [False, True]


def test_a_layer_that_ends_at_a_rasters_edge_is_not_its_mask(raster, tmp_path):
    layer = write_layer(tmp_path / "next.geojson", [(shapely.box(49.9, 0, 60, 9), "wall")])
    with pytest.raises(InputError, match="lies on none of the images"):
        decide(MaskOptions(images=tmp_path, masks=layer))


def test_over_a_picture_coordinates_are_pixels(tmp_path):
    Image.new("L", SHAPE[::-1]).save(image := tmp_path / "a.png")
    layer = write_layer(tmp_path / "a.geojson", [(shape, {"name": name}) for shape, name in DRAWN], None)
    layer.write_text(json.dumps(json.loads(layer.read_text())["features"]))  # as QuPath may
    assert (mask_of(image, layer, None, class_property="class") == burnt(DRAWN, {"roof": 1, "wall": 2})).all()
    with pytest.raises(InputError, match="has no CRS; give its raster"):
        mask_of(image, write_layer(tmp_path / "map.geojson", DRAWN[:1]))
    degrees = write_layer(tmp_path / "degrees.geojson", [(shapely.box(10.5, 30.5, 10.501, 30.501), "")], None)
    with pytest.raises(InputError, match="give its raster, or shapes in its pixels"):
        mask_of(image, degrees)


def test_a_slides_shapes_are_in_its_full_resolution(tmp_path):
    write_svs(slide := tmp_path / "a.svs", section()[0], mpp=2)
    layer = write_layer(tmp_path / "a.geojson", [(shapely.box(40, 8, 120, 100), "")], None)
    expected = np.zeros((64, 96), int)
    expected[2:25, 10:30] = 1
    assert (mask_of(slide, layer, mpp=8) == expected).all()


def test_faults_are_named(raster, tmp_path):
    with pytest.raises(InputError, match="no property 'kind', only class"):
        mask_of(raster, package := write_layer(tmp_path / "a.gpkg", DRAWN), class_property="kind")
    (tmp_path / "a.gpkg-wal").write_text("edits")
    with pytest.raises(InputError, match="is being edited"):
        mask_of(raster, package)
    with pytest.raises(InputError, match="only lines or points; buffer them"):
        mask_of(raster, write_layer(tmp_path / "roads.geojson", [(RING.exterior, "road")]))
    layer = write_layer(tmp_path / "a.geojson", DRAWN)
    layer.write_text(layer.read_text().replace("urn:ogc:def:crs:EPSG::32630", "scene.prj"))
    with pytest.raises(InputError, match="without an EPSG code"):
        mask_of(raster, layer)


@pytest.mark.parametrize(("name", "module"), [("a.geojson", "shapely"), ("a.gpkg", "pyogrio")])
def test_without_the_extra(raster, tmp_path, monkeypatch, name, module):
    layer = write_layer(tmp_path / name, DRAWN)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=rf"{name} is a map layer: {module} .*pip install '\.\[geo\]'"):
        mask_of(raster, layer)


def test_a_window_of_a_vast_raster_takes_only_its_own_memory(tmp_path):
    profile = {"crs": UTM, "transform": TURNED, "tiled": True, "sparse_ok": True, "dtype": "uint8"}
    rasterio.open(image := tmp_path / "vast.tif", "w", "GTiff", 50_000, 50_000, 1, **profile).close()
    layer = write_layer(tmp_path / "a.geojson", [(shapely.box(100, 100, 49_900, 49_900), "lake")])
    (item,), decoder = decide(MaskOptions(images=image, masks=layer))
    tracemalloc.start()
    with item.open() as source, decoder.open_for(item, source) as mask:
        labels = mask.read((slice(49_744, None), slice(256)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert labels.sum() == 156**2 and peak < 2**22


@pytest.mark.realdata
def test_the_published_buildings(data, tmp_path):
    image, layer = data / "buildings/sample_geotiff.tif", data / "buildings/geotiff_labels.geojson"
    outlines = [feature["geometry"] for feature in json.loads(layer.read_text())["features"]]
    with rasterio.open(image) as file:
        expected = features.rasterize(outlines, file.shape, transform=file.transform)
        degrees = warp.transform_geom(file.crs, "EPSG:4326", outlines)
    (converted := tmp_path / "degrees.geojson").write_text(json.dumps(degrees))
    assert expected.any() and all(
        (mask_of(image, each, None) == expected).all() for each in (layer, converted)
    )


def test_the_classes_that_files_state_are_kept(tmp_path):
    for name, kind in (("a", "Tumor"), ("b", "Stroma")):
        Image.new("L", SHAPE[::-1]).save(tmp_path / f"{name}.png")
        write_layer(tmp_path / f"{name}.geojson", [(RING, {"name": kind})], None)
    _, decoder = decide(MaskOptions(images=tmp_path, masks=tmp_path))
    assert decoder.classes.names == ("background", "Stroma", "Tumor")
    with pytest.raises(InputError, match="has shapes of 'Stroma'"):
        mask_of(tmp_path / "b.png", tmp_path / "b.geojson", "background,tumor")
    assert mask_of(tmp_path / "a.png", tmp_path / "a.geojson", "background,tumor").any()
    layer = write_layer(tmp_path / "c.geojson", [(RING, "Tumor"), (PARTS, None)], None)
    with pytest.raises(InputError, match=r"some have none.*--class-property class.*--class-property none"):
        mask_of(tmp_path / "a.png", layer)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_shapes_inside_others_stay_on_top_in_any_order(raster, tmp_path, order):
    # The innermost has the class of the outermost, and shares an edge with the one around it.
    nested = [
        (shapely.box(2, 2, 40, 30), "a"),
        (shapely.box(5, 5, 20, 20), "b"),
        (shapely.box(5, 8, 9, 12), "a"),
    ]
    layer = write_layer(tmp_path / "a.geojson", [nested[index] for index in order])
    assert (mask_of(raster, layer, None) == burnt(nested, {"a": 1, "b": 2})).all()


def test_a_polygon_without_a_score_covers_a_models(raster, tmp_path):
    drawn = [(shapely.box(5, 5, 9, 9), "roof"), (shapely.box(2, 2, 20, 20), "wall")]
    layer = json.loads((path := write_layer(tmp_path / "a.geojson", drawn)).read_text())
    for feature, score in zip(layer["features"], (0.0, None), strict=True):
        feature["properties"]["score"] = score
    path.write_text(json.dumps(layer))
    assert (mask_of(raster, path, None) == burnt(drawn, {"roof": 1, "wall": 2})).all()


def test_a_shape_in_a_hole_is_not_inside(raster, tmp_path):
    drawn = [(shapely.box(9, 10, 17, 21), "roof"), (RING, "wall")]
    layer = write_layer(tmp_path / "a.geojson", drawn)
    assert (mask_of(raster, layer, None) == burnt(drawn, {"roof": 1, "wall": 2})).all()


def test_names_as_people_and_qupath_write_them(tmp_path):
    Image.new("L", SHAPE[::-1]).save(image := tmp_path / "a.png")
    drawn = [(RING, "wall"), (shapely.box(0, 0, 12, 40), "Background"), (shapely.box(0, 0, 50, 9), "VOID")]
    layer = write_layer(tmp_path / "a.geojson", drawn, None)
    assert (mask_of(image, layer) == burnt(drawn, {"wall": 1, "Background": 0, "VOID": -1})).all()
    layer = write_layer(tmp_path / "b.geojson", [(RING, {"names": ["Tumor", "Positive"]})], None)
    assert (
        decide(MaskOptions(images=image, masks=layer, class_property="class"))[1].classes[1]
        == "Tumor: Positive"
    )
    (layer := tmp_path / "c.geojson").write_text("[]")
    with pytest.warns(SegUncertaintyWarning, match="without any shape"):
        assert not mask_of(image, layer).any()


@pytest.mark.parametrize(
    ("name", "content", "given", "message"),
    [
        ("a.shp", b"", "a.shp", "is a shapefile; save it as a GeoPackage"),
        ("DICOMDIR", b"", "DICOMDIR", "give --masks its folder"),
        ("scene.xml", b"<ASAP_Annotations/>", "", "scene.xml holds no annotations that we read"),
        ("a.geojson", '{"name": "Köln"}'.encode("cp1252"), "", "is not UTF-8 text"),
    ],
)
def test_files_that_we_do_not_read_say_so(raster, tmp_path, name, content, given, message):
    (masks := tmp_path / "masks").mkdir()
    (masks / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        mask_of(raster, masks / given)


def test_a_missing_extra_is_not_blamed_on_the_layer(raster, tmp_path, monkeypatch):
    layer = write_layer(tmp_path / "all.geojson", DRAWN[:1])
    monkeypatch.setitem(sys.modules, "rasterio", None)
    with pytest.raises(InputError, match="pip install"):
        decide(MaskOptions(images=tmp_path, masks=layer))


def test_a_crs_with_heights_and_features_without_a_shape(raster, tmp_path):
    layer = json.loads((path := write_layer(tmp_path / "a.geojson", DRAWN[1:3])).read_text())
    layer["crs"]["properties"]["name"] = "urn:ogc:def:crs,crs:EPSG::32630,crs:EPSG::5703"
    layer["features"] += [{"type": "Feature"}, {"type": "Feature", "geometry": None}]
    path.write_text(json.dumps(layer))
    assert (mask_of(raster, path, None) == burnt(DRAWN[1:3], {"roof": 1})).all()


@pytest.mark.parametrize("class_property", [None, "class"])
def test_qupaths_own_classes_are_no_tissue(tmp_path, class_property):
    Image.new("L", SHAPE[::-1]).save(image := tmp_path / "a.png")
    drawn = [(shapely.box(0, 0, 30, 30), "Region*"), (RING, "Tumor"), (shapely.box(0, 0, 9, 20), "Ignore*")]
    layer = write_layer(tmp_path / "a.geojson", [*drawn[1:], drawn[0]], None)
    expected = burnt(drawn, {"Region*": 1, "Tumor": 2, "Ignore*": 0}) - 1
    assert (mask_of(image, layer, None, class_property=class_property) == expected).all()


def test_a_raster_asks_only_the_layers_whose_bounds_reach_it(tmp_path, monkeypatch):
    for n in range(6):
        place = TURNED * rasterio.Affine.translation(100 * n, 0)
        write_raster(tmp_path / f"rgb{n}.tif", np.ones((1, *SHAPE), np.uint8), transform=place)
        house = shapely.box(100 * n + 2, 2, 100 * n + 9, 9)
        write_layer(tmp_path / f"houses{5 - n}.geojson", [(house, "")], [UTM, "EPSG:4326"][n % 2])
    asked, covers = [], MapLayer.covers
    monkeypatch.setattr(MapLayer, "covers", lambda layer, image: asked.append(layer) or covers(layer, image))
    items, _ = decide(MaskOptions(images=tmp_path, masks=tmp_path))
    assert [item.mask.stem for item in items] == [f"houses{5 - n}" for n in range(6)] and len(asked) == 6
