"""labelme, COCO, CVAT and Label Studio, against other libraries' filling and closed forms."""

import base64
import io
import json
import tracemalloc
import zipfile

import numpy as np
import pytest
from matplotlib.path import Path as Outline
from PIL import Image, ImageDraw

from seg_uncertainty.core.errors import InputError, SegUncertaintyWarning
from seg_uncertainty.core.options.data import MaskOptions
from seg_uncertainty.core.windows import grid
from seg_uncertainty.data.annotations import source
from tests.data.reading import decide, mask_of, user_ids

pytestmark = pytest.mark.filterwarnings("error::seg_uncertainty.SegUncertaintyWarning")

HEIGHT, WIDTH = SHAPE = (40, 50)
Y, X = np.indices(SHAPE) + 0.5
SPECKS = np.random.default_rng(0).random(SHAPE) > 0.6


@pytest.fixture
def filled(tmp_path):
    """The ids and class names that a file gives to `a b.png`. Windows must agree with the whole."""

    def fill(content, name="a b.json", shape=SHAPE, **options):
        Image.new("L", shape[::-1]).save(image := tmp_path / "a b.png")
        (path := tmp_path / name).unlink(missing_ok=True)
        content = json.dumps(content) if isinstance(content, dict | list) else content
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        (item,), decoder = decide(MaskOptions(images=image, masks=path, **options))
        with item.open() as opened, decoder.open_for(item, opened) as mask:
            whole = mask.read()
            assert all((mask.read(window) == whole[window]).all() for window in grid(shape, (17, 23)))
        fill.names = decoder.classes.names
        return user_ids(decoder, item)

    return fill


def labelme(*shapes):
    shapes = [{"label": "cat", **shape} for shape in shapes]
    return {"imagePath": "old.png", "imageHeight": HEIGHT, "imageWidth": WIDTH, "shapes": shapes}


def coco(*objects, name="cat"):
    return {
        "images": [{"id": 0, "file_name": "JPEGImages/a b.jpg", "height": HEIGHT, "width": WIDTH}],
        "categories": [{"id": 90, "name": "dog"}, {"id": 7, "name": name}],
        "annotations": [{"image_id": 0, "category_id": 7, **each} for each in objects],
    }


def cvat(shapes):
    labels = "<label><name>cat</name></label><label><name>day</name><type>tag</type></label>"
    image = f'<image name="a b.png" subset="default" width="{WIDTH}" height="{HEIGHT}">{shapes}</image>'
    return f"<annotations><meta><job><labels>{labels}</labels></job></meta>{image}</annotations>"


def region(value, shape=SHAPE, **more):
    return {"original_height": shape[0], "original_width": shape[1], "value": value, **more}


def task(*regions, image="/data/upload/3/0a1b2c3d-a%20b.png"):
    return {
        "data": {"image": image},
        "annotations": [{"result": [*regions, {"value": {"choices": ["day"]}}]}],
    }


def runs(inside):
    edges = np.flatnonzero(np.diff(np.r_[False, inside.ravel()]))
    return np.diff([0, *edges, inside.size]).tolist()


def zipped(members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return buffer.getvalue()


@pytest.mark.parametrize("seed", range(8))
def test_polygons_that_cross_themselves_and_the_edge(filled, seed):
    points = np.random.default_rng(seed).uniform(-15, 65, (3 + 2 * seed, 2))
    expected = Outline(points).contains_points(np.c_[X.ravel(), Y.ravel()]).reshape(SHAPE)
    assert 0 < expected.mean() < 1
    text = ";".join(f"{x},{y}" for x, y in points)
    percent = {"points": (100 * points / (WIDTH, HEIGHT)).tolist(), "polygonlabels": ["cat"]}
    assert (filled(coco({"segmentation": [points.ravel().tolist()]})) == expected).all()
    assert (filled(cvat(f'<polygon label="cat" points="{text}"/>'), "a.xml") == expected).all()
    assert (filled([task(region(percent))]) == expected).all()
    # labelme's own export draws with Pillow.
    ImageDraw.Draw(picture := Image.new("L", (WIDTH, HEIGHT))).polygon(points.ravel().tolist(), 1, 1)
    assert (filled(labelme({"points": points.tolist()})) == picture).all()


def test_labelme_shapes(filled):
    Image.fromarray(SPECKS[:5, :6]).save(png := io.BytesIO(), "PNG")
    shapes = {
        "rectangle": [[9.7, 8.2], [2, 3]],
        "circle": [[40, 10], [43, 14]],
        "linestrip": [[5, 30], [25, 30]],
        "point": [[40, 33]],
        "mask": [[20, 2], [25, 6]],
    }
    mask = base64.b64encode(png.getvalue()).decode()
    draw = ImageDraw.Draw(picture := Image.new("L", (WIDTH, HEIGHT)))
    draw.rectangle((2, 3, 9, 8), 1)
    draw.ellipse((35, 5, 45, 15), 1)
    draw.line((5, 30, 25, 30), 1, 10)
    draw.ellipse((35, 28, 45, 38), 1)
    expected = np.array(picture)
    expected[2:7, 20:26] = SPECKS[:5, :6]
    file = labelme(*({"shape_type": kind, "points": at, "mask": mask} for kind, at in shapes.items()))
    assert (filled(file) == expected).all()


def test_coco_parts_order_and_boxes(filled):
    parts = {"segmentation": [[1, 1, 9, 1, 9, 5, 1, 5], [5, 3, 20, 3, 20, 8, 5, 8], []]}
    expected = np.zeros(SHAPE, int)
    expected[1:5, 1:9] = expected[3:8, 5:20] = 1
    expected[4:6, 2:12] = 2
    document = coco(parts, {"category_id": 90, "bbox": [2, 4, 10, 2]})
    with pytest.raises(InputError, match=r"'dog' with a box and no outline.*--fill-boxes"):
        filled(document)
    assert (filled(document, fill_boxes=True) == expected).all()
    assert filled.names == ("background", "cat", "dog")
    cats = filled(document, classes="background,cat", label_map="dog=0")
    assert cats.sum() == 4 * 8 + 5 * 15 - 2 * 4


def test_empty_frames_of_a_coco_export_from_cvat_may_be_unfinished(filled):
    document = coco({"image_id": 1, "segmentation": [[0, 0, 9, 0, 9, 9]], "attributes": {"occluded": False}})
    document["images"].append({"id": 1, "file_name": "other.png"})
    with pytest.raises(InputError, match="--empty-frames"):
        filled(document)
    with pytest.warns(SegUncertaintyWarning, match="without any shape"):
        assert not filled(document, empty_frames="background").any()


@pytest.mark.filterwarnings("ignore:__array__:DeprecationWarning")
def test_coco_runs(filled):
    assert (filled(coco({"segmentation": {"size": SHAPE, "counts": runs(SPECKS.T)}})) == SPECKS).all()
    counts = pytest.importorskip("pycocotools.mask").encode(np.asfortranarray(SPECKS))["counts"].decode()
    file = coco({"segmentation": {"size": SHAPE, "counts": counts}})
    assert (filled(file) == SPECKS).all()
    for damaged in (counts + "n", counts + "99", [5, 5], [-1, 2001]):
        with pytest.raises(InputError, match="damaged"):
            filled(coco({"segmentation": {"size": SHAPE, "counts": damaged}}))


@pytest.mark.filterwarnings("ignore:__array__:DeprecationWarning")
@pytest.mark.parametrize("box", [np.s_[:1, :1], np.s_[39:, 49:], np.s_[:, 7:9], np.s_[5:30, 20:48], np.s_[:]])
def test_compressed_runs_of_any_length(filled, box):
    inside = np.zeros(SHAPE, bool)
    inside[box] = True
    inside[20:22, 30:] = False
    counts = pytest.importorskip("pycocotools.mask").encode(np.asfortranarray(inside))["counts"].decode()
    assert (filled(coco({"segmentation": {"size": SHAPE, "counts": counts}})) == inside).all()


def test_a_mask_far_larger_than_its_image_takes_no_memory(filled):
    side = 2**20
    rle = f"{2 * side + 3}, 4, {side * side - 2 * side - 7}"
    tracemalloc.start()
    ids = filled(
        cvat(f'<mask label="cat" rle="{rle}" left="-1" top="0" width="{side}" height="{side}"/>'), "a.xml"
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.argwhere(ids).tolist() == [[2, 2], [2, 3], [2, 4], [2, 5]] and peak < 2**24


@pytest.mark.parametrize("mode", ["RGBA", "LA", "L"])
def test_label_studio_bitmasks(filled, mode):
    channels = {"RGBA": [0 * SPECKS] * 3 + [SPECKS], "LA": [SPECKS | True, SPECKS], "L": [SPECKS]}[mode]
    Image.fromarray(255 * np.dstack(channels).astype(np.uint8).squeeze()).save(png := io.BytesIO(), "PNG")
    address = "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
    assert (filled([task(region({"imageDataURL": address, "bitmasklabels": ["cat"]}))]) == SPECKS).all()


@pytest.mark.parametrize("degrees", [90, 180, 270])
def test_a_turned_view_in_label_studio_moves_no_region(filled, degrees):
    box = {"x": 0, "y": 0, "width": 20, "height": 50, "labels": ["cat"]}
    assert (filled([task(region(box, image_rotation=degrees))]) == (X < 10) & (Y < 20)).all()


def test_a_region_without_a_label_is_void(filled):
    left = {"x": 0, "y": 0, "width": 20, "height": 100}
    regions = region(left, id="a"), region(left | {"x": 80, "labels": ["cat"]}, id="b")
    with pytest.warns(SegUncertaintyWarning, match="without a class are void"):
        assert (filled([task(*regions)]) == np.select([X < 10, X > 40], [-1, 1])).all()


def test_cvat_masks_lie_by_their_z_order_and_come_in_a_zip(filled):
    rle = str(runs(part := SPECKS[:9, :12]))[1:-1]
    text = cvat(
        f'<mask label="cat" rle="{rle}" left="42" top="3" width="12" height="9" z_order="1"/>'
        '<box label="dog" xtl="30" ytl="0" xbr="50" ybr="6" z_order="0"/><tag label="day"/>'
        '<box label="doubtful region" xtl="0" ytl="0" xbr="50" ybr="40" z_order="2"/>'
    )
    expected = np.zeros(SHAPE, int)
    expected[:6, 30:] = 2
    expected[3:12, 42:][part[:, :8]] = 1
    assert (filled(zipped({"images/a b.png": "", "annotations.xml": text}), "job.zip") == expected).all()
    assert filled.names == ("background", "cat", "dog")


def test_turned_boxes_and_ellipses(filled):
    # At 30° clockwise on the screen, a shape's first axis points right and down.
    along, across = (X - 25) * 0.75**0.5 + (Y - 20) / 2, (Y - 20) * 0.75**0.5 - (X - 25) / 2
    oval = (along / 15) ** 2 + (across / 6) ** 2 < 1
    text = '<ellipse label="cat" cx="25" cy="20" rx="15" ry="6" rotation="30"/>'
    assert (filled(cvat(text), "a.xml") == oval).all()
    text = '<box label="cat" xtl="10" ytl="14" xbr="40" ybr="26" rotation="30"/>'
    assert (filled(cvat(text), "a.xml") == (abs(along) < 15) & (abs(across) < 6)).all()
    value = {"x": 50, "y": 50, "rotation": 30, "labels": ["cat"]}
    assert (filled([task(region(value | {"radiusX": 30, "radiusY": 15}))]) == oval).all()
    from_corner = (along > 0) & (along < 15) & (across > 0) & (across < 6)
    assert (filled([task(region(value | {"width": 30, "height": 15}))]) == from_corner).all()


def test_label_studio_brushes(filled):
    expected = np.zeros((6, 8), int)
    expected[1:4, 2:7] = expected[5, 0] = 1
    expected[2, 3] = 0
    # From mask2rle in label-studio-sdk 2.1.
    packed = bytes.fromhex("000000c0391bfe2700c27ff6c023ff8c02dffdb00c27ff88c023ffc36000")
    brush = region({"rle": [*packed], "brushlabels": ["cat"]}, (6, 8))
    assert (filled([task(brush)], shape=(6, 8)) == expected).all()
    # The editor keeps its colour, so bytes come as they are: here two pixels, of which the second is painted.
    bits = f"{8:032b}{7:05b}{0x237F:016b}0" + "00111" + f"{0xFF000000_0000FFFF:064b}" + "0" * 5
    brush = region({"rle": [*int(bits, 2).to_bytes(16)], "brushlabels": ["cat"]}, (1, 2))
    assert filled([task(brush)], shape=(1, 2)).tolist() == [[0, 1]]


def test_label_studio_takes_the_last_submitted_annotation(filled):
    def half(x, **more):
        box = {"x": x, "y": 0, "width": 50, "height": 100}
        return {"result": [region(box, id="r"), region(box | {"labels": ["cat"]}, id="r")], **more}

    versions = [half(50, updated_at="2025"), half(0, updated_at="2024"), half(0, was_cancelled=True)]
    done = {"data": {"id": 1, "photo": "/data/local-files/?d=set/a%20b.png"}, "annotations": versions}
    waiting = {"data": {"image": "a b.png"}, "annotations": [], "predictions": [half(0)]}
    assert (filled([waiting, done]) == (X > 25)).all()
    with pytest.raises(InputError, match=r"no task in .* has an annotation"):
        filled([waiting])


def test_names_stay_text(filled):
    filled(coco({"segmentation": [[0, 0, 9, 0, 9, 9]]}, name='<b>&"../x\x1b[31m'))
    assert filled.names[1] == '<b>&"../x'
    filled(cvat('<polygon label="&lt;b&gt;&amp;&quot;../é" points="0,0;9,0;9,9"/>'), "a.xml")
    assert filled.names[2] == '<b>&"../é'


def test_shapes_without_an_area_are_named(filled):
    text = cvat('<polyline label="cat" points="0,0;9,9"/><box label="cat" xtl="0" ytl="0" xbr="2" ybr="3"/>')
    with pytest.warns(SegUncertaintyWarning, match="'polyline' are passed over"):
        assert filled(text, "a.xml", skip_lines=True).sum() == 6
        assert filled(text.replace('polyline label="cat"', 'polyline label="axis"'), "a.xml").sum() == 6
        with pytest.raises(InputError, match=r"lines of 'cat'.*--skip-lines"):
            filled(text, "a.xml")


TRIANGLE = {"points": [[0, 0], [9, 0], [9, 9]]}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", labelme(TRIANGLE) | {"imageHeight": 50, "imageWidth": 40}, "40×50 pixels.*50×40.*EXIF"),
        ("a.json", labelme({"points": [[0, 0], [1e300, 0], [float("nan"), 9]]}), "out of range"),
        ("a.json", coco({"category_id": 3}), "no category 3"),
        ("a.json", coco() | {"categories": [{"id": 1, "name": n} for n in "ab"]}, "id 1 to two categories"),
        ("a.json", coco({"segmentation": [[0.1, 0.1, 0.9, 0.1, 0.5, 1]]}), "not as shares of the image"),
        ("a.json", [task({"value": TRIANGLE | {"labels": ["cat"]}})], "give each its original_width"),
        ("a.json", coco({"segments_info": []}), "panoptic"),
        ("a.json", coco() | {"images": [{"id": 1, "file_name": "b.png"}]}, "no image has a mask"),
        ("a.json", [task(), task()], "lists 'a b.png' twice"),
        ("a.json", [task(region({"vertices": [], "closed": True}, type="vector"))], "kind 'vector'"),
        ("a.json", labelme(TRIANGLE | {"shape_type": "spline"}), "kind 'spline'"),
        ("a.json", "[" * 100_000, "damaged"),
        ("a.json", {"classes": []}, "no annotations that we read.*labelme, COCO"),
        ("a.xml", '<!DOCTYPE a [<!ENTITY b "c">]><annotations>&b;</annotations>', "DOCTYPE"),
        ("a.xml", "<annotations><track/></annotations>", "CVAT for images"),
        ("a.zip", zipped({"annotations.xml": cvat(" " * 2**21)}), "above the limit of 1 MiB"),
        ("a.zip", zipped({"a.txt": ""}), "no annotations that we read"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_faults_are_named(filled, monkeypatch, name, content, message):
    monkeypatch.setattr(source, "MAX_ANNOTATION_BYTES", 2**20)
    with pytest.raises(InputError, match=message):
        filled(content, name)


@pytest.mark.realdata
@pytest.mark.parametrize(("masks", "least"), [("labelme", 0.995), ("coco/annotations.json", 0.99)])
def test_the_published_polygons_give_the_published_masks(data, masks, least):
    table = str(data / "voc/class_names.txt") if masks == "labelme" else None
    settings = MaskOptions(images=data / "voc/JPEGImages", masks=data / "polygons" / masks, classes=table)
    items, decoder = decide(settings)
    assert len(items) == 3 and len(decoder.classes) == 21
    for item in items:
        truth = np.asarray(Image.open(data / f"voc/SegmentationClass/{item.name}.png"))
        same = user_ids(decoder, item) % 256 == truth
        assert same.mean(where=(truth != 255) | (masks == "labelme")) >= least


def test_a_coco_file_that_a_script_merged(tmp_path):
    Image.new("L", (8, 6)).save(tmp_path / "a.png")
    objects = [{"segmentation": [[1, 2, 4, 2, 4, 5, 1, 5]]}, {"segmentation": [], "bbox": []}]
    document = {
        "images": [{"id": 7, "file_name": "C:\\Photos\\A.PNG", "width": 8, "height": 6}],
        "categories": [{"id": 1, "name": "cat"}],
        "annotations": [{"image_id": "7", "category_id": 1} | each for each in objects],
    }
    (path := tmp_path / "all.json").write_text(json.dumps(document), "utf-8-sig")
    with pytest.warns(SegUncertaintyWarning, match="without an outline or a box are passed over"):
        assert np.array_equal(mask_of(tmp_path / "a.png", path), np.pad(np.ones((3, 3)), [(2, 1), (1, 4)]))


def test_coco_as_scripts_write_it(filled):
    pairs, expected = [[0, 0], [9, 0], [9, 5], [0, 5]], (X < 9) & (Y < 5)
    for ids in ({"category_id": "7"}, {"category_id": 7.0, "image_id": 0.0}):
        assert (filled(coco({"segmentation": pairs} | ids)) == expected).all()
    with pytest.warns(SegUncertaintyWarning, match="images that it does not list"):
        assert (filled(coco({"segmentation": [pairs]}, {"image_id": 1})) == expected).all()


def test_label_studio_regions_without_a_size_or_with_two_labels(filled):
    left = {"x": 0, "y": 0, "width": 50, "height": 100, "labels": ["cat", "pet"]}
    content = [task(region(left), {"value": left | {"x": 50, "labels": ["dog"]}})]
    assert (filled(content) == 1 + (X > 25)).all()
    assert filled.names == ("background", "cat", "dog", "pet")


def test_only_label_studio_renames_what_is_uploaded(tmp_path):
    Image.new("L", SHAPE[::-1]).save(image := tmp_path / "é b (1).png")
    box = region({"x": 0, "y": 0, "width": 50, "height": 100, "labels": ["cat"]})
    (path := tmp_path / "all.json").write_text(
        json.dumps([task(box, image="/data/upload/3/0a1b2c3d-é_b_1.png")])
    )
    assert (mask_of(image, path) == (X < 25)).all()
    path.write_text(json.dumps(coco() | {"images": [{"id": 0, "file_name": "é_b_1.png"}]}))
    with pytest.raises(InputError, match="no image has a mask"):
        mask_of(image, path)


def test_a_cvat_frame_that_nobody_may_have_opened_is_not_taken_for_background(tmp_path):
    frames = {"drawn": '<box label="cat" xtl="0" ytl="0" xbr="2" ybr="3"/>', "tagged": '<tag label="day"/>'}
    frames["untouched"] = ""
    for name in frames:
        Image.new("L", SHAPE[::-1]).save(tmp_path / f"{name}.png")
    images = "".join(f'<image name="{name}.png">{shapes}</image>' for name, shapes in frames.items())
    (masks := tmp_path / "job.xml").write_text(f"<annotations>{images}</annotations>")

    def areas(**options):
        items, decoder = decide(MaskOptions(images=tmp_path, masks=masks, **options))
        return {item.name: user_ids(decoder, item).sum() for item in items}

    with pytest.raises(InputError, match=r"no shape or tag on untouched\.png,.*--empty-frames skip"):
        areas()
    with pytest.warns(SegUncertaintyWarning, match=r"left out .*untouched|without any shape.*tagged"):
        assert areas(empty_frames="skip") == {"drawn": 6, "tagged": 0}
    with pytest.warns(SegUncertaintyWarning, match="2 images without any shape"):
        assert areas(empty_frames="background") == {"drawn": 6, "tagged": 0, "untouched": 0}
