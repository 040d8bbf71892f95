"""Other programs' probabilities: each form is read rightly, or refused with the flag that settles it."""

import itertools
import os
import tempfile
import warnings
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from seg_uncertainty.core.errors import InputError, SegUncertaintyWarning
from seg_uncertainty.core.options.data import ImageOptions
from seg_uncertainty.core.options.run import PredictOptions
from seg_uncertainty.core.windows import whole
from seg_uncertainty.data.saved import arrays
from seg_uncertainty.data.saved.labels import decide_labels
from seg_uncertainty.data.saved.pairing import paired_items
from seg_uncertainty.pipeline.pipeline import Pipeline
from tests.commands.test_large_inputs import AFFINE, nibabel, rasterio, write_raster
from tests.data.scans import AXIAL, to_ras, write_series

RANDOM = np.random.default_rng(0)


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(axis=0)


LOGITS = 3 * RANDOM.standard_normal((4, 6, 7))
PROBS = softmax(LOGITS)
TWO = np.stack([1 - PROBS[0], PROBS[0]])
SIGMOIDS = 1 / (1 + np.exp(-LOGITS))
ONE_HOT = PROBS.max(axis=0) == PROBS
BYTES = (255 * PROBS).astype(np.uint8)


def write(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    if callable(values):
        values(path)
    elif path.suffix == ".npz":
        np.savez(path, **values)
    elif path.suffix == ".nii":
        nibabel.save(nibabel.Nifti1Image(values, AFFINE), path)
    elif path.suffix in (".npy", ".tif"):
        (np.save if path.suffix == ".npy" else tifffile.imwrite)(path, values)
    else:
        Image.fromarray(values).save(path)


def read(root, files, shapes=(), **flags):
    """What each file is read as, or its error. The images are 6 by 7, unless `shapes` say otherwise."""
    for (name, values), shape in itertools.zip_longest(files.items(), shapes):
        write(root / "saved" / name, values)
        image = name[0] + (".nii" if shape and len(shape) == 3 else ".png")
        write(root / "images" / image, np.zeros(shape or (6, 7), np.uint8))
    settings = PredictOptions(probabilities=(root / "saved",), images=root / "images", out=root, **flags)
    pipeline, found = Pipeline(settings, torch.device("cpu")), []
    for item in pipeline.source.saved.items:
        try:
            with closing(pipeline.open(item)) as image:
                assert image.source.path == item.image
                found.append(image.read(whole(image.shape))[0].numpy())
        except InputError as error:
            found.append(str(error))
    return found


FORMS = {
    "float64": ("a.npy", PROBS, PROBS),
    "last": ("a.npy", PROBS.transpose(1, 2, 0), PROBS),
    "Fortran, big-endian": ("a.npy", np.asfortranarray(PROBS.astype(">f4")), PROBS),
    "batch": ("a.npy", PROBS[None].astype(np.float16), PROBS),
    "batch, last, logits": ("a.npy", LOGITS.transpose(1, 2, 0)[None], PROBS),
    "small logits": ("a.npy", LOGITS / 50, softmax(LOGITS / 50)),
    "log of 0": ("a.npy", np.where(ONE_HOT, 0, -np.inf), ONE_HOT),
    "log of 0, GeoTIFF": ("a.tif", lambda path: write_raster(path, np.where(ONE_HOT, 0, -np.inf)), ONE_HOT),
    "bytes": ("a.npy", BYTES, PROBS),
    "bytes as floats": ("a.npy", 255 * PROBS, PROBS),
    "per cent": ("a.npy", (100 * PROBS).round().astype(np.uint8), PROBS),
    "one-hot": ("a.npy", ONE_HOT, ONE_HOT),
    "foreground": ("a.npy", PROBS[0], TWO),
    "foreground to 255": ("a.npy", 255 * PROBS[:1], TWO),
    "one logit": ("a.npy", np.log(TWO[1] / TWO[0])[..., None], TWO),
    "nnU-Net 2D": ("a.npz", {"probabilities": PROBS[:, None]}, PROBS),
    "nnU-Net 1": ("a.npz", {"softmax": PROBS[:, None].astype(np.float16), "spacing": np.ones(2)}, PROBS),
    "unnamed": ("a.npz", {"arr_0": LOGITS}, PROBS),
    "pages": ("a.tif", lambda path: tifffile.imwrite(path, PROBS, photometric="minisblack"), PROBS),
    "tagged as alpha": ("a.tif", 255 * ONE_HOT.transpose(1, 2, 0).astype(np.uint8), ONE_HOT),
    "GeoTIFF with alpha": ("a.tif", lambda path: write_raster(path, 255 * ONE_HOT.astype(np.uint8)), ONE_HOT),
    "grey": ("a.png", BYTES[0], TWO),
    "grey as colour": ("a.png", np.dstack([BYTES[0]] * 3), TWO),
    "16-bit grey": ("a.png", (65535 * PROBS[0]).astype(np.uint16), TWO),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_needs_no_flag(tmp_path, form):
    name, values, expected = FORMS[form]
    error = 0.012 if getattr(values, "dtype", None) == np.uint8 else 1e-3
    np.testing.assert_allclose(read(tmp_path, {name: values})[0], expected, atol=error)


@given(st.lists(st.integers(1, 4), min_size=2, max_size=3), st.integers(2, 4), st.booleans(), st.booleans())
def test_any_order_is_read_rightly_or_asked_for(shape, classes, last, reverse):
    probs = softmax(np.random.default_rng(0).standard_normal((classes, *shape)))
    names = "yx" if len(shape) == 2 else "xyz"
    spatial = "zyx" if reverse and len(shape) == 3 else names
    order = f"{spatial}k" if last else f"k{spatial}"
    files = {"a.npy": probs.transpose([f"k{names}".index(axis) for axis in order])}
    with tempfile.TemporaryDirectory() as folder:
        np.testing.assert_allclose(read(Path(folder), files, [shape], axes=order)[0], probs, atol=1e-6)
        try:
            np.testing.assert_allclose(read(Path(folder), files, [shape])[0], probs, atol=1e-6)
        except InputError as error:
            assert "--axes" in str(error) and len({classes, *shape}) <= len(shape)


def test_a_cube_goes_by_the_other_files(tmp_path):
    cube, other = (softmax(RANDOM.standard_normal((2, *shape))) for shape in ((5, 6, 5), (4, 6, 5)))
    with pytest.raises(InputError, match="--axes kzyx or --axes kxyz"):
        read(tmp_path / "alone", {"a.npy": cube}, [(5, 6, 5)])
    for index, order in enumerate([(0, 1, 2, 3), (0, 3, 2, 1)]):
        files = {f"{n}.npz": {"probabilities": v.transpose(order)} for n, v in (("a", cube), ("b", other))}
        np.testing.assert_allclose(
            read(tmp_path / str(index), files, [(5, 6, 5), (4, 6, 5)])[0], cube, atol=1e-6
        )
    files = {"a.nii": np.moveaxis(cube, 0, -1), "b.nii": other}
    for found, expected in zip(read(tmp_path, files, [(5, 6, 5), (4, 6, 5)]), (cube, other), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-6)


def test_the_folder_decides_for_a_file_that_would_mislead(tmp_path):
    found = read(tmp_path / "1", {"a.npy": PROBS[0], "b.npy": LOGITS[0]})[0]
    np.testing.assert_allclose(found[1], 1 / (1 + np.exp(-PROBS[0])), atol=1e-6)
    found = read(tmp_path / "2", {"a.npy": SIGMOIDS, "b.npy": LOGITS})[0]
    np.testing.assert_allclose(found, softmax(SIGMOIDS), atol=1e-6)
    for index, (suffix, dtype) in enumerate([("png", np.uint8), ("npy", float)], 3):
        files = {f"a.{suffix}": ONE_HOT[0].astype(dtype), f"b.{suffix}": BYTES[0].astype(dtype)}
        np.testing.assert_allclose(read(tmp_path / str(index), files)[0][1], ONE_HOT[0] / 255, atol=1e-6)


@pytest.mark.parametrize(
    ("usual", "odd", "cause"),
    [
        (LOGITS, PROBS, "holds probabilities, and the files beside it logits"),
        (PROBS, LOGITS, "--output logits"),
        (PROBS, SIGMOIDS, "do not sum to 1"),
        (LOGITS, np.where(ONE_HOT, np.inf, 0), "infinite logits"),
        (PROBS, PROBS.argmax(axis=0), "--labels"),
        (PROBS, np.array([print], object), "a pickle"),
    ],
)
def test_a_file_unlike_its_folder_fails_alone(tmp_path, usual, odd, cause):
    error, *others = read(tmp_path, {"a.npy": odd, "b.npy": usual, "c.npy": usual})
    assert "a.npy" in error and cause in error
    np.testing.assert_allclose(others, [PROBS] * 2, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "values", "flags", "cause"),
    [
        ("a.npy", SIGMOIDS, {}, "--multilabel"),
        ("a.npy", (255 * SIGMOIDS).astype(np.uint8), {"output": "probabilities"}, "--multilabel"),
        ("a.npy", LOGITS, {"output": "probabilities"}, "--output logits"),
        ("a.npy", np.abs(LOGITS), {}, "cannot tell .* --output logits"),
        ("a.npy", 100 * PROBS[0], {}, "cannot tell"),
        ("a.npy", np.r_[-0.1, -0.05, 1.1, PROBS[0].ravel()[3:]].reshape(6, 7), {}, "cannot tell"),
        ("a.npy", np.where(ONE_HOT[1], -9999, PROBS[0]), {}, "cannot tell"),
        ("a.npy", LOGITS.astype(np.int8), {}, "--output logits"),
        ("a.png", PROBS.argmax(axis=0).astype(np.uint8), {}, "--labels"),
        ("a.png", 255 * ONE_HOT[0].astype(np.uint8), {}, "--labels"),
        ("a.npy", PROBS[:, ::2], {}, r"\(4, 3, 7\), which does not fit its image .* 7×6"),
        ("a.npy", PROBS, {"axes": "yxk"}, "does not fit as --axes yxk"),
        ("a.npy", PROBS, {"classes": "3"}, "predicts 4 classes, and 3 are listed"),
        (
            "a.npy",
            PROBS,
            {"classes": "4", "ignore": 0},
            "does not say whether the files have a channel for 0",
        ),
        ("a.npz", {"x": PROBS, "y": PROBS}, {}, "name one of them"),
        ("a.npz", {"probabilities": np.array([print], object)}, {}, "a pickle"),
        ("a.npz", lambda path: path.write_bytes(b"PK"), {}, "damaged"),
        ("a.pt", lambda path: path.touch(), {}, r"holds no probabilities \(only .pt\)"),
    ],
)
def test_what_cannot_be_read_is_refused_at_once(tmp_path, name, values, flags, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, {name: values}, **flags)


def test_labels_of_mixed_types_are_not_probabilities(tmp_path):
    ids = PROBS.argmax(axis=0)
    with pytest.raises(InputError, match="--labels"):
        read(tmp_path, {"a.npy": ids.astype(np.uint8), "b.npy": ids, "c.npy": ids.astype(float)})


def test_output_settles_it(tmp_path):
    found = read(tmp_path, {"a.npy": np.abs(LOGITS)}, output="logits")[0]
    np.testing.assert_allclose(found, softmax(np.abs(LOGITS)), atol=1e-6)


@pytest.mark.parametrize(
    ("name", "dtype", "top"),
    [("a.png", np.uint8, 100), ("a.tif", np.uint16, 10000), ("a.npy", np.int16, 1000), ("a.npy", float, 100)],
)
def test_one_channel_on_another_scale_needs_its_maximum(tmp_path, name, dtype, top):
    files = {name: (top * PROBS[0]).round().astype(dtype)}
    for flags in ({}, {"output": "probabilities"}):
        with pytest.raises(InputError, match="--probability-max"):
            read(tmp_path, files, **flags)
    np.testing.assert_allclose(read(tmp_path, files, probability_max=top)[0], TWO, atol=0.006)


@pytest.mark.parametrize("placed", [True, False])
def test_a_declared_scale_and_offset_are_applied(tmp_path, placed):
    def save(path):
        stored = (200 * PROBS[:1] + 20).round().astype(np.uint8)
        write_raster(path, stored) if placed else tifffile.imwrite(path, stored[0])
        with warnings.catch_warnings(action="ignore"), rasterio.open(path, "r+") as file:
            file.scales, file.offsets = [0.005], [-0.1]

    np.testing.assert_allclose(read(tmp_path, {"a.tif": save})[0], TWO, atol=0.003)


def test_a_volume_that_lies_elsewhere_is_refused(tmp_path):
    shifted = AFFINE + np.pad([[9.0]], [(0, 3), (3, 0)])
    files = {"a.nii": nibabel.Nifti1Image(np.full((5, 6, 4, 2), 0.5), shifted).to_filename}
    with pytest.raises(InputError, match="places it elsewhere"):
        read(tmp_path, files, [(5, 6, 4)])


@pytest.mark.parametrize(("ignore", "ids"), [(None, (0, 1, 2, 3)), (3, (0, 1, 2, 4))])
def test_labels_take_the_number_of_classes_that_is_known(tmp_path, ignore, ids):
    for folder in ("images", "labels"):
        write(tmp_path / folder / "a.png", ONE_HOT[0].astype(np.uint8))
    items = paired_items(ImageOptions(images=tmp_path / "images"), [tmp_path / "labels"], "label")
    assert decide_labels(items, tmp_path / "labels", None, ignore, count=4).classes.ids == ids


def test_an_archive_past_the_limit_is_not_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "MAX_VALUES", 100)
    with pytest.raises(InputError, match="above the limit of 100 values"):
        read(tmp_path, {"a.npz": {"probs": PROBS}})


@pytest.mark.parametrize("blank", [np.nan, 0, -9999])
def test_pixels_without_values_have_no_prediction(tmp_path, blank):
    files = {"a.tif": lambda path: write_raster(path, np.where(ONE_HOT[0], blank, PROBS), nodata=-9999)}
    with pytest.warns(SegUncertaintyWarning, match="a.tif has pixels with no prediction"):
        np.testing.assert_allclose(read(tmp_path, files)[0], np.where(ONE_HOT[0], np.nan, PROBS), atol=1e-6)


def pairs(root, images, files):
    for path in (*(root / "images" / name for name in images), *(root / name for name in files)):
        write(path, np.zeros((2, 2), np.uint8) if path.suffix == ".png" else lambda path: path.touch())
    folder = Path(os.path.commonpath([(root / name).parent for name in files]))
    settings = PredictOptions(images=root / "images", probabilities=(folder,), out=root)
    items = paired_items(settings, [folder], "probability")
    return [item.saved[0].path.relative_to(root).as_posix() for item in items]


@pytest.mark.parametrize(
    ("images", "files"),
    [
        (["1.png", "10.png"], ["p/1_pred.npy", "p/10_pred.npy"]),
        (["a_leftImg8bit.png", "b_rgb.png"], ["p/a_probs.npy", "p/pred_b.npy"]),
        (["x/a.png", "y/a.png"], ["p/x/probs/a.tif", "p/y/probs/a.tif"]),
        (["a.jpg", "a.png"], ["p/a.jpg.npy", "p/a.png.npy"]),
        (["output_1.png"], ["p/output_1_logits.npz"]),
        (["a.png"], ["images/a_prob.png"]),
        (["a.png"], ["images/saved/a.png"]),
    ],
)
def test_files_pair_by_name(tmp_path, images, files):
    assert pairs(tmp_path, images, files) == files


def test_labels_never_stand_in_for_a_missing_array_and_rivals_are_named(tmp_path):
    with pytest.warns(SegUncertaintyWarning, match="want of a file .*b_0000.png"):
        assert pairs(tmp_path, ["a_0000.png", "b_0000.png"], ["p/a.npz", "p/a.png", "p/b.png"]) == ["p/a.npz"]
    with pytest.raises(InputError, match=r"a_logits.npy, .*a_probs.npy belong together"):
        pairs(tmp_path, [], ["q/a_logits.npy", "q/a_probs.npy"])


@pytest.mark.filterwarnings("error::seg_uncertainty.SegUncertaintyWarning")
@pytest.mark.parametrize("axes", [(0, 1, 2), (1, 0, 2), (2, 0, 1)])
def test_a_nifti_is_turned_as_its_series_is(tmp_path, axes):
    probs = softmax(RANDOM.standard_normal((3, 5, 5, 4)))
    write_series(tmp_path / "images" / "a", np.zeros((5, 5, 4), np.int16))
    stored = nibabel.Nifti1Image(np.moveaxis(probs, 0, -1), to_ras(AXIAL))
    (tmp_path / "saved").mkdir()
    stored.as_reoriented(np.c_[axes, [1, -1, 1]]).to_filename(tmp_path / "saved" / "a.nii")
    assert np.allclose(read(tmp_path, {}), [probs], atol=1e-6)
