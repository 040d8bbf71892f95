"""The masks of scans: placed by geometry, and named by their segments."""

import itertools
import sys

import nibabel
import numpy as np
import pydicom
import pytest
from matplotlib.path import Path as Outline

from seg_uncertainty.core.errors import InputError, SegUncertaintyWarning
from seg_uncertainty.core.options.data import ImageOptions, MaskOptions
from seg_uncertainty.data.pairing import find_items
from seg_uncertainty.data.saved.labels import as_mask, decide_labels
from seg_uncertainty.data.saved.pairing import paired_items
from tests.data.reading import decide, mask_of, noise, user_ids, write_volume
from tests.data.scans import (
    AXIAL,
    OBLIQUE,
    read_itk,
    to_ras,
    write_itk,
    write_rtstruct,
    write_seg,
    write_seg_nrrd,
    write_series,
)

pytestmark = pytest.mark.filterwarnings("error::seg_uncertainty.core.errors.SegUncertaintyWarning")

VOXELS = noise(11, 9, 6, dtype=np.int16)
IDS = np.pad(noise(6, 5, 3) % 3, [(2, 3), (3, 1), (1, 2)])
IDS[..., 2] = 0
CLASSES = "background,liver,kidney"
SEGMENTS = {"Kidney": IDS == 2, "Liver": IDS == 1}


def moved(affine, shift=(0, 0, 0), scale=(1, 1, 1)):
    return affine @ np.vstack([np.c_[np.diag(scale), shift], [0, 0, 0, 1]])


def square(low, high, z):
    return [(low, low, z), (high, low, z), (high, high, z), (low, high, z)]


def layers_of(image, mask):
    (item,), decoder = decide(MaskOptions(images=image, masks=mask))
    with item.open() as source, decoder.open_for(item, source) as reader:
        layers = reader.read_layers()
        for window in source.blocks():
            assert np.array_equal(reader.read_layers(window), layers[:, *window])
        part = (slice(3, 6), slice(0, 5), slice(1, 3))
        assert np.array_equal(reader.read_layers(part), layers[:, *part])
    return dict(zip(decoder.classes, layers == 1, strict=True))


@pytest.fixture
def ct(tmp_path):
    write_series(tmp_path / "ct", VOXELS, OBLIQUE)
    return tmp_path / "ct"


@pytest.fixture
def slices(ct):
    return sorted(ct.iterdir(), key=lambda path: pydicom.dcmread(path).ImagePositionPatient[2])


@pytest.mark.parametrize("name", ["m.seg.nrrd", "m.nii.gz", "m.mha"])
def test_a_cropped_mask_in_any_orientation_is_placed(ct, name):
    for order, signs in zip(
        itertools.cycle(itertools.permutations(range(3))), itertools.product((1, -1), repeat=3)
    ):
        ids = IDS[2:8, 3:, 1:5][tuple(slice(None, None, sign) for sign in signs)].transpose(order)
        affine = moved(OBLIQUE, np.where(np.array(signs) > 0, (2, 3, 1), (7, 8, 4)), signs)[:, [*order, 3]]
        path = ct.parent / name
        if name == "m.seg.nrrd":
            write_seg_nrrd(path, np.take([0, 7, 1], ids), [("kidney", 0, 1), ("liver", 0, 7)], affine)
        else:
            write_itk(path, ids, affine) if name == "m.mha" else write_volume(path, ids, to_ras(affine))
        assert np.array_equal(mask_of(ct, path, CLASSES), IDS)


def test_a_seg_nrrd_beside_its_scan_is_its_mask_and_no_image(tmp_path):
    write_itk(tmp_path / "a.nrrd", VOXELS)
    write_seg_nrrd(tmp_path / "a.seg.nrrd", IDS, [("class_2", 0, 2), ("class_1", 0, 1)])
    assert [item.name for item in find_items(ImageOptions(images=tmp_path))] == ["a"]
    assert np.array_equal(mask_of(tmp_path, tmp_path, "3"), IDS)


def test_a_mask_on_a_finer_grid_takes_the_nearest_label(ct):
    fine = moved(OBLIQUE, (-1 / 3, 0, 0), (1 / 3, 1, 1))
    with pytest.warns(SegUncertaintyWarning, match="nearest class"):
        found = mask_of(ct, write_itk(ct.parent / "m.nrrd", IDS.repeat(3, axis=0), fine), CLASSES)
    assert np.array_equal(found, IDS)


def test_what_does_not_fit_the_scan_is_reported(ct):
    path = ct.parent / "m.nrrd"
    with pytest.warns(
        SegUncertaintyWarning, match=f"{100 * (IDS[..., 3] > 0).sum() / (IDS > 0).sum():.3g}% of"
    ):
        found = mask_of(ct, write_itk(path, IDS, moved(OBLIQUE, (0, 0, 3))), CLASSES)
    assert np.array_equal(found[..., 3:], IDS[..., :3]) and not found[..., :3].any()
    for affine, message in ((moved(OBLIQUE, (50, 0, 0)), "wholly outside"), (AXIAL, "at an angle")):
        with pytest.raises(InputError, match=message):
            mask_of(ct, write_itk(path, IDS, affine), CLASSES)
    assert np.array_equal(mask_of(ct, write_volume(ct / "no_place.nii", IDS), CLASSES), IDS)


@pytest.mark.parametrize("kind", ["BINARY", "FRACTIONAL", "LABELMAP"])
def test_a_seg_with_only_some_frames_fits_the_series_and_its_nifti(ct, slices, kind):
    soft = {name: inside * 0.5 + 0.2 * IDS.any(axis=(0, 1)) for name, inside in SEGMENTS.items()}
    path = write_seg(ct.parent / "SEG0001", slices, soft if kind == "FRACTIONAL" else SEGMENTS, kind)
    assert np.array_equal(mask_of(ct, path, CLASSES), IDS)
    turned = to_ras(moved(OBLIQUE, (0, 8, 0), (1, -1, 1)))[:, [2, 0, 1, 3]]
    nifti = write_volume(ct.parent / "ct.nii", VOXELS[:, ::-1].transpose(2, 0, 1), turned)
    assert np.array_equal(mask_of(nifti, path, CLASSES), IDS[:, ::-1].transpose(2, 0, 1))


def test_a_seg_on_its_own_grid_is_placed_or_refused(ct, slices):
    path, cropped = ct.parent / "m.dcm", {name: inside[2:8, 3:] for name, inside in SEGMENTS.items()}
    write_seg(path, slices, cropped, affine=moved(OBLIQUE, (2, 3, 0)))
    assert np.array_equal(mask_of(ct, path, CLASSES), IDS)
    for affine, message in (
        (moved(OBLIQUE, (0, 0, 0.5)), "not drawn on the slices"),
        (moved(OBLIQUE, scale=(1, 1, 2)), "thicker slices"),
    ):
        with pytest.raises(InputError, match=message):
            mask_of(ct, write_seg(path, slices, cropped, affine=affine), CLASSES)


@pytest.mark.parametrize("kind", ["seg.nrrd", "dcm"])
def test_overlapping_segments_are_kept_apart_or_refused(ct, slices, kind):
    path, tumour = ct.parent / f"m.{kind}", (IDS > 0) & (VOXELS % 2 == 0)
    if kind == "dcm":
        write_seg(path, slices, SEGMENTS | {"Tumour": tumour})
    else:
        segments = [("Kidney", 0, 2), ("Liver", 0, 1), ("Tumour", 1, 1)]
        write_seg_nrrd(path, np.stack([IDS, tumour], axis=-1), segments, OBLIQUE)
    np.testing.assert_equal(layers_of(ct, path), {"background": IDS == 0, **SEGMENTS, "Tumour": tumour})
    with pytest.raises(InputError, match=r"overlap in .*--multilabel"):
        mask_of(ct, path, CLASSES + ",tumour")
    assert np.array_equal(mask_of(ct, path, CLASSES, label_map="Tumour=0,*=keep"), IDS)


def test_contours_with_holes_and_islands_are_filled_by_voxel_centres(ct):
    rings = [square(0.5, 7.5, 1), square(1.5, 6.5, 1)[::-1], square(3.5, 4.5, 1), square(6.2, 8.4, 4)]
    path = write_rtstruct(ct.parent / "rs.dcm", {"isocentre": [[(1, 1, 1.5)]], "ring": rings}, OBLIQUE)
    expected = np.zeros(IDS.shape, bool)
    expected[1:8, 1:8, 1], expected[2:7, 2:7, 1], expected[4, 4, 1], expected[7:9, 7:9, 4] = 1, 0, 1, 1
    np.testing.assert_equal(layers_of(ct, path), {"background": ~expected, "ring": expected})


@pytest.mark.parametrize("axis", range(3))
def test_any_contour_holds_the_centres_that_matplotlib_finds(ct, axis):
    random, sides = np.random.default_rng(axis), np.delete(IDS.shape, axis)
    outlines = [random.uniform(-2, sides + 2, (7, 2)) for _ in range(IDS.shape[axis])]
    rings = [np.insert(outline, axis, index, axis=1) for index, outline in enumerate(outlines)]
    centres = np.indices(sides).reshape(2, -1).T
    expected = np.stack([Outline(each).contains_points(centres).reshape(sides) for each in outlines], axis)
    with pytest.warns(SegUncertaintyWarning, match="lies outside"):
        assert np.array_equal(mask_of(ct, write_rtstruct(ct.parent / "rs", {"a": rings}, OBLIQUE)), expected)


@pytest.mark.parametrize("masks", ["data", "elsewhere"])
def test_dicom_masks_pair_with_the_series_that_they_refer_to(tmp_path, masks):
    first = write_series(tmp_path / "data" / "p1" / "1.0-CT", VOXELS)
    write_series(tmp_path / "data" / "p2", VOXELS, series=2)
    write_seg(tmp_path / masks / "p1" / "300.0-Segmentation" / "1-1.dcm", first, {"liver": IDS == 1})
    path = write_rtstruct(tmp_path / masks / "p2" / "RS.1.2.3", {"Kidney": [square(0.5, 2.5, 0)]}, series=2)
    items, decoder = decide(MaskOptions(images=tmp_path / "data", masks=tmp_path / masks))
    assert decoder.classes == ["background", "Kidney", "liver"]
    assert (
        np.array_equal(user_ids(decoder, items[0]), 2 * (IDS == 1)) and user_ids(decoder, items[1]).sum() == 4
    )
    with pytest.raises(InputError, match="drawn on another scan"):
        mask_of(items[0].image, path)


@pytest.mark.parametrize(
    ("kind", "module"), [("dcm", "pydicom"), ("dcm", "highdicom"), ("seg.nrrd", "SimpleITK")]
)
def test_without_the_extra_the_error_says_what_to_install(ct, slices, monkeypatch, kind, module):
    write_seg(ct.parent / "m.dcm", slices, SEGMENTS)
    write_seg_nrrd(ct.parent / "m.seg.nrrd", IDS, [("liver", 0, 1)], OBLIQUE)
    image = write_volume(ct.parent / "a.nii", VOXELS, to_ras(OBLIQUE))
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=r"pip install '\.\[medical\]'"):
        mask_of(image, ct.parent / f"m.{kind}", CLASSES)


@pytest.mark.parametrize("kind", ["SEG", "RTSTRUCT"])
def test_a_mask_that_is_cut_short_is_refused(ct, slices, kind):
    path = ct.parent / "m.dcm"
    if kind == "SEG":
        write_seg(path, slices, {"liver": IDS == 1})
    else:
        write_rtstruct(path, {"liver": [square(0.5, 7.5, z) for z in range(4)]}, OBLIQUE)
    whole = path.read_bytes()
    for cut in range(3, 400, 7):
        path.write_bytes(whole[:-cut])
        with pytest.raises(InputError):
            mask_of(ct, path)


@pytest.mark.realdata
def test_the_livers_seg_and_nrrd_agree(data):
    pytest.importorskip("highdicom")
    folder = data / "dicom" / "liver"
    seg, nrrd = (mask_of(folder / "ct-3slice", folder / name) for name in ("liver.dcm", "liver_seg.nrrd"))
    assert np.array_equal(seg, nrrd) and seg.sum() == 107_098
    with pytest.raises(InputError, match="--multilabel"):
        mask_of(folder / "ct-3slice", folder / "partial_overlaps.dcm", None)


@pytest.mark.realdata
def test_the_phantoms_contour_has_its_hole(data):
    pytest.importorskip("highdicom")
    x, y = np.indices((512, 512)) * 0.488281 - 125
    outer, hole = ((x > low) & (x < high) & (y > low) & (y < high) for low, high in ((-51, -27), (-47, -32)))
    expected = outer & ~(hole & (x + y > -93))  # a corner of the hole is cut off
    found = mask_of(data / "dicom" / "phantom", data / "dicom" / "phantom")
    assert np.array_equal(found, np.stack([expected, np.zeros_like(expected)], axis=-1))


@pytest.mark.realdata
def test_the_chests_segments_keep_their_overlap(data):
    folder = data / "overlapping"
    _, *segments = layers_of(folder / "CTChest4.nrrd", folder / "SegmentationOverlapping.seg.nrrd").values()
    assert len(segments) == 8 and (np.sum(segments, axis=0) == 2).sum() == 15_514


@pytest.mark.parametrize(("qform", "sform"), [(0, 0), (1, 0), (0, 2), (1, 1), (1, 2), (1, 4)])
def test_a_seg_nrrd_lies_on_a_nifti_where_itk_shows_that(tmp_path, qform, sform):
    scan = nibabel.Nifti1Image(VOXELS, None)
    scan.set_qform(to_ras(OBLIQUE), qform)
    scan.set_sform(to_ras(moved(OBLIQUE, (2, 0, 1))), sform)
    scan.to_filename(path := tmp_path / "a.nii")
    mask = write_seg_nrrd(
        tmp_path / "a.seg.nrrd", IDS, [("liver", 0, 1), ("kidney", 0, 2)], read_itk(path)[1]
    )
    assert np.array_equal(mask_of(path, mask, CLASSES), IDS)


def test_dicom_masks_pair_by_reference_beside_others_that_pair_by_name(tmp_path):
    series = [write_series(tmp_path / "ct" / f"p{number}", VOXELS, series=number) for number in (1, 2, 3)]
    write_seg(tmp_path / "masks" / "p1.dcm", series[0], {"liver": IDS == 1})
    write_seg(tmp_path / "masks" / "SEG0001", series[1], {"kidney": IDS == 2})
    write_itk(tmp_path / "masks" / "p3.nrrd", IDS)
    items, decoder = decide(MaskOptions(images=tmp_path / "ct", masks=tmp_path / "masks", classes=CLASSES))
    assert np.array_equal([user_ids(decoder, item) for item in items], [IDS == 1, 2 * (IDS == 2), IDS])


def test_slicers_usual_name_goes_with_the_only_scan_beside_it(tmp_path):
    for label, name in enumerate(["Segmentation", "Segmentation_1", "another patient"]):
        write_itk(tmp_path / str(label) / "2 Abdomen.nrrd", VOXELS)
        write_seg_nrrd(tmp_path / str(label) / f"{name}.seg.nrrd", IDS, [("liver", 0, label + 1)])
    with pytest.warns(SegUncertaintyWarning, match="left out for want of"):
        items, decoder = decide(MaskOptions(images=tmp_path, masks=tmp_path))
    assert np.array_equal([user_ids(decoder, item) for item in items], [IDS == 1, IDS == 2])


def test_regions_that_are_dropped_need_not_fit_the_scan(ct):
    regions = {
        "Couch": [square(0.5, 4.5, 1.5)],
        "Body": [square(-5.5, 20.5, 1)],
        "GTV": [square(0.5, 2.5, 1)],
    }
    expected = np.zeros(VOXELS.shape)
    expected[1:3, 1:3, 1] = 1
    path = write_rtstruct(ct.parent / "rs.dcm", regions, OBLIQUE)
    assert np.array_equal(mask_of(ct, path, "background,gtv", label_map="*=0"), expected)


@pytest.mark.parametrize("name", ["Segmentation.nrrd", "ct.nhdr", "ct.seg.nhdr"])
@pytest.mark.parametrize("layer", [{}, {"Segment0_Layer": 0, "Segment1_Layer": 0}])
def test_segments_go_by_their_names_whatever_the_file_is_called(tmp_path, name, layer):
    write_itk(tmp_path / "ct.nrrd", VOXELS)
    notes = {"Segment0_Name": "kidney", "Segment0_LabelValue": 1, "Segment1_Name": "liver"}
    write_itk(tmp_path / name, np.take([0, 2, 1], IDS), **notes, **layer, Segment1_LabelValue=2)
    assert np.array_equal(mask_of(tmp_path, tmp_path, CLASSES), IDS)


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
def test_a_nifti_is_reordered_to_fit_another_and_never_moved_unasked(tmp_path, order):
    scan, path = write_volume(tmp_path / "a.nii", VOXELS, to_ras(OBLIQUE)), tmp_path / "m.nii"
    turned = nibabel.Nifti1Image(IDS, to_ras(OBLIQUE)).as_reoriented(np.c_[order, (-1, 1, -1)])
    turned.to_filename(path)
    assert np.array_equal(mask_of(scan, path, CLASSES), IDS)
    with pytest.raises(InputError, match="places it elsewhere"):
        mask_of(scan, write_volume(path, IDS, moved(AXIAL)), CLASSES)
    assert np.array_equal(mask_of(scan, path, CLASSES, mask_position="ignore"), IDS)


def test_saved_labels_go_by_their_segments_names(ct):
    path = write_seg_nrrd(ct.parent / "a.seg.nrrd", IDS, [("kidney", 0, 1), ("liver", 0, 2)], OBLIQUE)
    (item,) = paired_items(ImageOptions(images=ct), [path], "label")
    decoder = decide_labels([item], path, CLASSES, None)
    assert np.array_equal(user_ids(decoder, as_mask(item, item.saved[0])), np.take([0, 2, 1], IDS))


@pytest.mark.parametrize(
    "names", [("1.dcm", "2.dcm", "3"), ("ct.dcm", "x.seg", "y.rtss"), ("ct_a.dcm", "ct_b.dcm", "ct_c.dcm")]
)
def test_dicom_masks_of_one_series_are_joined(ct, slices, names):
    first, second, third = (ct.parent / "masks" / name for name in names)
    upper = np.arange(IDS.shape[2]) > 1
    write_seg(first, slices, {"liver": (IDS == 1) & upper})
    write_seg(second, slices, {"liver": (IDS == 1) & ~upper, "kidney": IDS == 2})
    write_rtstruct(third, {"kidney": [square(0.5, 2.5, 5)]}, OBLIQUE)
    expected = IDS.copy()
    expected[1:3, 1:3, 5] = 2
    assert np.array_equal(mask_of(ct, first.parent, CLASSES), expected)
    write_seg(first, slices, {"liver": IDS == 1})
    with pytest.raises(InputError, match=r"both draw 'liver' in one place.*--mask-pattern"):
        mask_of(ct, first.parent, CLASSES)


def test_segments_without_labels_need_a_layer_each(ct):
    path, notes = ct.parent / "m.seg.nrrd", {"Segment0_Name": "Kidney", "Segment1_Name": "Liver"}
    write_itk(path, np.stack([*SEGMENTS.values()], axis=-1).astype(np.uint8), OBLIQUE, **notes)
    assert np.array_equal(mask_of(ct, path, CLASSES), IDS)
    with pytest.raises(InputError, match="damaged"):
        layers_of(ct, write_itk(path, IDS, OBLIQUE, **notes))
