"""Masks with one file for each class."""

import numpy as np
import pytest
from PIL import Image

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.options.data import ImageOptions, MaskOptions
from seg_uncertainty.data.saved.labels import as_mask, decide_labels
from seg_uncertainty.data.saved.pairing import paired_items
from tests.data.reading import decide, noise, user_ids, with_palette, write_raster
from tests.data.scans import OBLIQUE

nibabel = pytest.importorskip("nibabel")
pytestmark = pytest.mark.filterwarnings("error::seg_uncertainty.SegUncertaintyWarning")

IDS = np.pad(noise(6, 5, 3) % 3, [(2, 3), (3, 1), (1, 2)])
FLAT = IDS[..., 2]
CLASSES = "background,spleen,kidney_left"


def save(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".gz":
        nibabel.Nifti1Image(values.astype(np.uint8), OBLIQUE).to_filename(path)
    elif path.suffix == ".tif":
        write_raster(path, values[None].astype(np.uint8))
    else:
        (values if isinstance(values, Image.Image) else Image.fromarray(values)).save(path)


def save_classes(folder, ids, extension=".nii.gz", form=lambda inside: inside):
    for id, name in enumerate(["spleen", "kidney_left"], 1):
        save(folder / f"{name}{extension}", form(ids == id))


def masks(images, folder, classes=CLASSES, **options):
    items, decoder = decide(MaskOptions(images=images, masks=folder, classes=classes, **options))
    return [user_ids(decoder, item) for item in items]


@pytest.mark.parametrize(
    ("image", "folder", "roots"),
    [
        ("images/{}.nii.gz", "masks/{}", ("images", "masks")),
        ("images/{}_0000.nii.gz", "masks/{}_seg", ("images", "masks")),
        ("images/x/{}.nii.gz", "masks/x/{}/segmentations", ("images", "masks")),
        ("data/{}/ct.nii.gz", "data/{}/segmentations", ("data", "data")),
    ],
)
def test_each_scan_takes_its_own_folder(tmp_path, image, folder, roots):
    for name, ids in (("s0001", IDS), ("s0002", IDS[::-1])):
        save(tmp_path / image.format(name), ids)
        save_classes(tmp_path / folder.format(name), ids)
    np.testing.assert_equal(masks(*(tmp_path / root for root in roots)), [IDS, IDS[::-1]])


def test_one_scan_takes_the_folder_itself_as_masks_or_as_labels(tmp_path):
    save(scan := tmp_path / "ct.nii.gz", IDS)
    save_classes(folder := tmp_path / "out", IDS)
    save(folder / "preview_total.png", FLAT)
    np.testing.assert_equal(masks(scan, folder), [IDS])
    (item,) = paired_items(ImageOptions(images=scan), [folder], "label")
    decoder = decide_labels([item], folder, None, None)
    assert decoder.classes == ["background", "kidney_left", "spleen"]
    assert np.array_equal(user_ids(decoder, as_mask(item, item.saved[0])), np.take([0, 2, 1], IDS))
    assert set(item.saved_files) == set(folder.glob("*.gz"))
    decoder = decide_labels([item], folder, "background,spleen", None)
    assert np.array_equal(user_ids(decoder, as_mask(item, item.saved[0])), IDS == 1)
    with pytest.raises(InputError, match="shapes of 'kidney_left'"):
        decide_labels([item], folder, "background,spleen,kidney", None)


@pytest.mark.parametrize(
    ("extension", "form"),
    [
        (".png", lambda inside: inside),
        ("_mask.png", lambda inside: inside * np.uint8(255)),
        (".png", lambda inside: np.dstack([inside * np.uint8(200), 0 * FLAT, 0 * FLAT])),
        (".png", lambda inside: with_palette(~inside, [(255, 255, 255), (0, 0, 0)])),
        (".tif", lambda inside: inside),
    ],
)
def test_pictures_and_maps(tmp_path, extension, form):
    save(tmp_path / "images" / f"a{extension[-4:]}", FLAT)
    save_classes(tmp_path / "masks" / "a", FLAT, extension, form)
    np.testing.assert_equal(masks(tmp_path / "images", tmp_path / "masks"), [FLAT])


def test_what_no_file_covers_is_not_given_to_a_class_that_merely_comes_first(tmp_path):
    save(tmp_path / "images" / "a.png", FLAT)
    save_classes(tmp_path / "masks" / "a", FLAT, ".png")
    given = tmp_path / "images", tmp_path / "masks", "liver,spleen,kidney_left"
    with pytest.raises(InputError, match=r"no class is named background.*background=0"):
        masks(*given)
    np.testing.assert_equal(masks(*given, label_map="background=0"), [FLAT])


def test_a_file_is_placed_by_its_header_and_one_that_is_dropped_is_not_read(tmp_path):
    save(tmp_path / "a.nii.gz", IDS)
    save_classes(folder := tmp_path / "masks", IDS)
    nibabel.load(folder / "spleen.nii.gz").as_reoriented([[2, -1], [0, 1], [1, -1]]).to_filename(
        folder / "spleen.nii.gz"
    )
    (folder / "body.nii.gz").write_bytes(b"damaged")
    with pytest.raises(InputError, match=r"shapes of 'body'.*label-map"):
        masks(tmp_path / "a.nii.gz", folder)
    np.testing.assert_equal(masks(tmp_path / "a.nii.gz", folder, label_map="*=0"), [IDS])


@pytest.mark.parametrize(
    ("spleen", "message"), [(IDS > 0, "overlap.*--multilabel"), (IDS, "holds both 1 and 2")]
)
def test_files_that_are_not_one_class_each_are_refused(tmp_path, spleen, message):
    save(tmp_path / "a.nii.gz", IDS)
    save_classes(tmp_path / "masks", IDS)
    save(tmp_path / "masks" / "spleen.nii.gz", spleen)
    with pytest.raises(InputError, match=message):
        masks(tmp_path / "a.nii.gz", tmp_path / "masks")


@pytest.mark.parametrize("names", [("0", "1"), ("cell_1", "cell_2"), ("a172f", "c904e"), ("mask",)])
def test_slices_and_instances_are_not_taken_for_classes(tmp_path, names):
    save(tmp_path / "images" / "a.png", FLAT)
    for name in names:
        save(tmp_path / "masks" / "a" / f"{name}.png", FLAT > 0)
    with pytest.raises(InputError, match="no image has a mask of its name"):
        masks(tmp_path / "images", tmp_path / "masks", None)
