import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from seg_uncertainty.core.errors import InputError, SegUncertaintyWarning
from seg_uncertainty.core.options.data import ImageOptions, MaskOptions
from seg_uncertainty.core.result_folders import FORMAT
from seg_uncertainty.data.listing import FoundFile, result_names
from seg_uncertainty.data.pairing import find_items
from seg_uncertainty.results.folder import write_json

pytestmark = pytest.mark.filterwarnings("error")


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def pairs(root, images="i", masks="m", **options):
    items = find_items(MaskOptions(images=root / images, masks=root / masks, **options))
    return {
        str(item.image.relative_to(root / images)): str(item.mask.relative_to(root / masks)) for item in items
    }


def names(root):
    return [item.name for item in find_items(ImageOptions(images=root))]


@pytest.mark.parametrize(
    "expected",
    [
        {"1.jpg": "1.png", "10.JPG": "10.PNG", "2 é.jpeg": "2 e\u0301.gif"},
        {"a.jpg": "a_L.png", "b.jpg": "b_mask.png", "c.jpg": "c_gtFine_labelTrainIds.png"},
        {"a.jpg": "a_mask.png", "a_b.jpg": "a_b_mask.png", "a_1.jpg": "a_1_mask.png"},
        {
            "x/f_1_leftImg8bit.png": "x/f_1_gtFine_labelIds.png",
            "x/f_2_leftImg8bit.png": "x/f_2_gtFine_labelIds.png",
        },
        {"image_1.png": "mask_1.png", "img2.png": "label2.png", "3.png": "gt_3.png"},
        {"case_001_0000.nii.gz": "case_001.nii.gz", "21_training.tif": "21_manual1.gif"},
        {"a.jpg": "a.jpg.png", "v1.2.jpg": "v1.2.png"},
        {"x/1.jpg": "x/1.png", "y/1.jpg": "y/1.png"},
        {"train_images/1.jpg": "train_masks/1.png"},
        {"x/1.jpg": "1.png", "y/2.jpg": "2.png"},
        {"a.png": "a.png", "A.png": "A.png"},
        {"a.png": "a.png", "a.tif": "a.tif"},
    ],
)
def test_masks_are_paired_by_name(tmp_path, expected):
    touch(tmp_path / "i", *expected)
    touch(tmp_path / "m", *expected.values())
    assert pairs(tmp_path) == expected


@pytest.mark.parametrize(
    "expected",
    [
        {"a.jpg": "a.png", "x/a.jpg": "x/a.png"},
        {"a.png": "a_mask.png", "b.png": "b_L.png", "1_sat.jpg": "1_mask.png"},
        {"T 1/images/a.png": "T 1/masks/a.png", "T 2/images/a.png": "T 2/masks/a.png"},
        {"JPEGImages/a.jpg": "SegmentationClass/a.png"},
        {"masked_faces/a.jpg": "masked_faces/a.png", "segment_1/a.png": "segment_1/a_mask.png"},
    ],
)
def test_images_and_masks_may_share_a_folder(tmp_path, expected):
    touch(tmp_path, *expected, *expected.values())
    assert pairs(tmp_path, ".", ".") == expected


def test_a_folder_of_masks_inside_the_images_is_not_images(tmp_path):
    touch(tmp_path, "a.png", "m/a.png")
    assert pairs(tmp_path, ".", "m") == {"a.png": "a.png"}


@pytest.mark.parametrize(
    ("image_pattern", "mask_pattern"),
    [("*/left/l*.png", "*/out/r*-x.png"), ("left/l*", "out\\r*-X"), ("**/left/l*.png", "./**/out/r*-x.png")],
)
def test_patterns_pair_by_what_their_stars_stand_for(tmp_path, image_pattern, mask_pattern):
    expected = {f"{s}/left/l{n}.png": f"{s}/out/r{n}-x.png" for s, n in ("p1", "p2", "q3")}
    touch(tmp_path, *expected, *expected.values(), "p/out/r1-y.png")
    assert pairs(tmp_path, ".", ".", image_pattern=image_pattern, mask_pattern=mask_pattern) == expected


def test_a_pattern_that_only_filters_leaves_the_pairs_alone(tmp_path):
    touch(tmp_path, *(f"{folder}/{number}.png" for folder in "im" for number in range(12)))
    for mask_pattern in (None, "*.png"):
        found = pairs(tmp_path, image_pattern="1*", mask_pattern=mask_pattern)
        assert found == {name: name for name in ("1.png", "10.png", "11.png")}


def test_one_pattern_is_enough_in_a_shared_folder(tmp_path):
    touch(tmp_path, "a.png", "a.tif")
    with pytest.raises(InputError, match="cannot tell the images from the masks"):
        pairs(tmp_path, ".", ".")
    assert pairs(tmp_path, ".", ".", mask_pattern="*.tif") == {"a.png": "a.tif"}
    assert pairs(tmp_path, ".", ".", image_pattern="*.tif") == {"a.tif": "a.png"}


def test_unpaired_files_are_named_and_never_paired_by_order(tmp_path):
    touch(tmp_path, "i/a.jpg", "i/b_1.jpg", "i/c_left.jpg", "m/a.png", "m/b_1_2.png", "m/c_right.png")
    with pytest.warns(SegUncertaintyWarning) as caught:
        assert pairs(tmp_path) == {"a.jpg": "a.png"}
    assert [str(warning.message).split(": ")[1] for warning in caught] == [
        "b_1.jpg, c_left.jpg",
        "b_1_2.png, c_right.png",
    ]


def test_a_mask_without_an_image_does_not_take_a_neighbours(tmp_path):
    touch(
        tmp_path,
        "i/id_a.jpg",
        "i/id_b.jpg",
        "i/id_c.jpg",
        "m/id_a_mask.png",
        "m/id_b_mask.png",
        "m/id_d_mask.png",
    )
    with pytest.warns(SegUncertaintyWarning, match="id_c.jpg|id_d_mask.png"):
        assert pairs(tmp_path) == {"id_a.jpg": "id_a_mask.png", "id_b.jpg": "id_b_mask.png"}


def test_one_split_never_takes_the_masks_of_another(tmp_path):
    touch(tmp_path, "i/train/1.jpg", "m/val/1.png")
    with pytest.raises(InputError, match="no image has a mask"):
        pairs(tmp_path)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["i/a.jpg", "m/a_L.png", "m/a_mask.png"], r"2 possible masks: a_L.png, a_mask.png.*'\*_mask.png'"),
        (["i/a.jpg", "m/a.png", "m/a.gif"], "2 possible masks: a.gif, a.png"),
        (["i/x/a.jpg", "i/y/a.jpg", "m/a.png"], "could be the mask of x/a.jpg, y/a.jpg"),
        (["i/a.jpg", "m/b.png"], r"no image has a mask.*a\.jpg.*b\.png"),
        (["i/a.dcm", "m/a.png"], r"holds no images \(only DICOM\)"),
        (["i/a.jpg"], "m does not exist"),
    ],
)
def test_what_cannot_be_paired_is_refused(tmp_path, files, message):
    touch(tmp_path, *files)
    with pytest.raises(InputError, match=message):
        pairs(tmp_path)


def test_bad_patterns_are_refused(tmp_path):
    touch(tmp_path, "i/a.jpg", "m/a.png")
    with pytest.raises(InputError, match=r"--mask-pattern '\*_L.png' matches nothing.*a\.png"):
        pairs(tmp_path, mask_pattern="*_L.png")
    with pytest.raises(InputError, match="in quotes"):
        pairs(tmp_path, mask_pattern="a.png")


def test_two_images_of_one_name_share_a_mask_and_not_a_result(tmp_path):
    touch(tmp_path, "i/a.jpg", "i/a.png", "m/a.png")
    with pytest.warns(SegUncertaintyWarning, match="share a mask: a.jpg, a.png"):
        items = find_items(MaskOptions(images=tmp_path / "i", masks=tmp_path / "m"))
    assert [item.name for item in items] == ["a.jpg", "a.png"]


def test_a_single_image_takes_its_mask_from_a_file_or_a_folder(tmp_path):
    touch(tmp_path, "a.jpg", "m/a.png", "m/b.png")
    for masks, expected in (("m", "a.png"), ("m/b.png", "b.png"), (".", "a.png")):
        (item,) = find_items(MaskOptions(images=tmp_path / "a.jpg", masks=tmp_path / masks))
        assert (item.name, item.mask.name) == ("a", expected)


def test_an_image_is_never_its_own_mask(tmp_path):
    touch(tmp_path, "a.png", "a_mask.png")
    (item,) = find_items(MaskOptions(images=tmp_path / "a.png", masks=tmp_path))
    assert item.mask.name == "a_mask.png"


def test_litter_and_earlier_results_are_passed_over(tmp_path):
    litter = [
        ".DS_Store",
        "._a.png",
        "Thumbs.db",
        "__MACOSX/a.png",
        ".ipynb_checkpoints/a.png",
        "a.tif.aux.xml",
    ]
    touch(tmp_path, "a.png", "x/a.png", "v.1.nii.gz", *litter)
    touch(tmp_path, "out/labels/a.png", "out/overlays/a.png", "out/own.png", "run/train.json", "run/loss.png")
    touch(tmp_path, "theirs/run.json", "theirs/labels/a.png")
    write_json(tmp_path / "out/run.json", {"format": FORMAT})
    assert names(tmp_path) == ["a", "out/own", "theirs/labels/a", "v.1", "x/a"]
    assert names(tmp_path / "out" / "labels") == ["a"]


def test_images_of_a_kind_that_is_not_read_are_counted(tmp_path):
    touch(tmp_path, "a.png", "b.HEIC", "c.heic", "notes.txt")
    with pytest.warns(SegUncertaintyWarning, match=r"left out of .*: 2 \.heic; we read PNG"):
        assert names(tmp_path) == ["a"]


def test_links_are_followed_but_not_in_circles(tmp_path):
    touch(tmp_path, "i/a.png", "elsewhere/b.png")
    (tmp_path / "i/more").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "i/again").symlink_to(tmp_path / "i")
    assert names(tmp_path / "i") == ["a", "more/b"]


@given(
    st.sets(
        st.lists(st.sampled_from([".png", ".jpg", ".nii", ".nii.gz"]), min_size=1, max_size=3).map(
            lambda ends: "a" + "".join(ends)
        ),
        min_size=3,
    )
)
def test_no_two_results_have_one_name(relatives):
    assert len(set(result_names([FoundFile(None, relative, (), "") for relative in relatives]))) == len(
        relatives
    )


@pytest.mark.parametrize(
    ("name", "kind"),
    [("b.NDPI", ".ndpi"), ("b.mgh.gz", ".mgh.gz"), ("b.ome.zarr/0/0", ".zarr"), ("1.2.840.7", "DICOM")],
)
def test_other_formats_are_named_also_under_a_pattern(tmp_path, name, kind):
    touch(tmp_path, "a.png", name, "README", "a.json")
    (tmp_path / name).write_bytes(bytes(128) + b"DICM")
    for pattern in (None, "*"):
        with pytest.warns(SegUncertaintyWarning, match=f": 1 {kind};"):
            assert len(find_items(ImageOptions(images=tmp_path, image_pattern=pattern))) == 1
    assert len(find_items(ImageOptions(images=tmp_path, image_pattern="*.png"))) == 1


@pytest.mark.parametrize("target", ["more", "unmounted"])
def test_links_that_lead_nowhere_are_named(tmp_path, target):
    touch(tmp_path, "a.png")
    for suffix in ("", ".png", "_2.nii.gz"):
        (tmp_path / f"more{suffix}").symlink_to(target + suffix)
    with pytest.warns(SegUncertaintyWarning, match=r"cannot be reached: more \(a link"):
        _, *links = find_items(ImageOptions(images=tmp_path))
    assert [item.name for item in links] == ["more", "more_2"]
    for item in links:
        with pytest.raises(InputError, match=f"link to {target}.*cannot be reached"):
            item.open()


def test_a_subfolder_that_cannot_be_listed_is_named_and_the_rest_is_found(tmp_path, monkeypatch):
    touch(tmp_path, "a.png", "shut/b.png", "z/c.png")
    scandir = os.scandir

    def refuse(folder):  # permissions do not bind the superuser
        if folder.name == "shut":
            raise PermissionError(13, "Permission denied")
        return scandir(folder)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", refuse)
        with pytest.warns(SegUncertaintyWarning, match=r"shut/ \(Permission denied\)"):
            assert names(tmp_path) == ["a", "z/c"]
        with pytest.raises(InputError, match="cannot list"):
            names(tmp_path / "shut")


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/a.jpg", "masks/a.png"),
        ("train/a.png", "trainannot/a.png"),
        ("imagesTr/a_0000.nii.gz", "labelsTr/a.nii.gz"),
        ("leftImg8bit/x/a_leftImg8bit.png", "gtFine/x/a_gtFine_labelIds.png"),
        ("a.png", "a_mask.png"),
    ],
)
def test_masks_among_the_images_are_not_mapped_unasked(tmp_path, image, mask):
    touch(tmp_path, image, mask)
    with pytest.warns(SegUncertaintyWarning, match=f"masks of its images: {mask};"):
        assert [item.image for item in find_items(ImageOptions(images=tmp_path))] == [tmp_path / image]
    assert len(find_items(ImageOptions(images=tmp_path, image_pattern="*"))) == 2


@pytest.mark.parametrize(
    "files",
    [
        ("images/a.png", "unlabelled/a.png"),
        ("auto/a.png", "manual/a.png"),
        ("with_mask/a.png", "without_mask/a.png"),
        ("a.png", "segment_2/a.png"),
        ("a.png", "a_L.png"),
        ("a.png", "masks/b.png"),
    ],
)
def test_images_with_like_names_are_all_mapped(tmp_path, files):
    touch(tmp_path, *files)
    assert len(names(tmp_path)) == 2
