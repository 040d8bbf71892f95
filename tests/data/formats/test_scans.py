"""DICOM series, NRRD and MetaImage as images."""

import os
import sys
from contextlib import ExitStack

import numpy as np
import pytest

from seg_uncertainty.core.classes import VOID, ClassTable, LabelCode
from seg_uncertainty.core.errors import InputError, SegUncertaintyWarning
from seg_uncertainty.core.options.data import ImageOptions
from seg_uncertainty.core.windows import whole
from seg_uncertainty.data.formats import files_of, open_image
from seg_uncertainty.data.pairing import find_items
from seg_uncertainty.data.result_formats import ResultFiles, format_of
from tests.data.reading import noise, read, write_volume
from tests.data.scans import (
    AXIAL,
    OBLIQUE,
    dataset,
    read_itk,
    read_seg,
    save,
    to_ras,
    write_itk,
    write_series,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

VOXELS = noise(7, 5, 4, dtype=np.int16)
TILTED = AXIAL + np.outer([0, 0.6, 0, 0], [0, 0, 1, 0])
SAGITTAL = AXIAL[[2, 0, 1, 3]]


def write_scan(folder, kind, voxels=VOXELS, affine=AXIAL):
    if kind != "series":
        return write_itk(folder / f"scan{kind}", voxels, affine)
    write_series(folder / "scan", voxels, affine)
    return folder / "scan"


def names(root, **options):
    return [item.name for item in find_items(ImageOptions(images=root, **options))]


def write_results(source, folder, labels, classes=("background", "liver", "kidney"), maps=None):
    format, code = format_of(source.kind), LabelCode(ClassTable.of(classes), None)
    paths = {map: folder / f"a{format.map_suffix.format(map=map)}" for map in maps or ()}
    files = ResultFiles(folder / f"a{format.label_suffix}", paths, code, dicom_seg=True)
    format.write_results(source, files, labels, maps or {})
    return files


@pytest.mark.parametrize("affine", [OBLIQUE, SAGITTAL, TILTED])
@pytest.mark.parametrize("kind", ["series", ".nrrd", ".nhdr", ".mha", ".mhd"])
def test_a_scan_reads_as_its_nifti_and_its_results_lie_on_it(tmp_path, kind, affine):
    path = write_scan(tmp_path, kind, affine=affine)
    assert names(tmp_path) == ["scan"]
    with (
        open_image(write_volume(tmp_path / "a.nii", VOXELS, to_ras(affine))) as nifti,
        open_image(path) as scan,
    ):
        assert np.array_equal(read(path)[0], VOXELS[..., None]) and scan.dtype == np.int16
        assert np.allclose(scan.geometry.affine, to_ras(affine), atol=1e-4)
        assert (scan.axis_codes, scan.unit) == (nifti.axis_codes, "mL")
        # The series says that its slices are 5 mm thick.
        assert scan.pixel_size(()) == pytest.approx(0.5 * 0.75 * 2 / 1000, rel=1e-4)
        assert [*scan.spacing, scan.aspect] == pytest.approx([*nifti.spacing, nifti.aspect], rel=1e-4)
        labels, maps = VOXELS % 3, {"entropy": noise(7, 5, 4, dtype=np.float32)}
        files = write_results(scan, tmp_path / "out", labels, maps=maps)
        probs, saved = (
            noise(3, 7, 5, 4, dtype=np.float32),
            tmp_path / f"p{format_of(scan.kind).probability_suffix}",
        )
        with ExitStack() as stack:
            format_of(scan.kind).write_probabilities(scan, saved, 3, probs.dtype, stack)(
                whole(scan.shape), probs
            )
    with format_of(scan.kind).open_labels(files.labels) as written:
        assert np.array_equal(written.read()[0][..., 0], labels)
        assert np.allclose(written.geometry.affine, to_ras(affine), atol=1e-4)
    assert np.array_equal(next(format_of(scan.kind).read_maps(files.maps))[1]["entropy"], maps["entropy"])
    assert np.array_equal(read(saved)[0], np.moveaxis(probs, 0, -1))
    if affine is not TILTED:
        values, place = read_itk(files.labels)
        assert np.array_equal(values, labels) and np.allclose(place, affine, atol=1e-4)


@pytest.mark.parametrize(("modality", "number"), [("CT", 2), ("MR", 4), ("PT", 128)])
def test_each_slice_has_its_own_rescaling(tmp_path, modality, number):
    tags = {"Modality": modality, "SOPClassUID": f"1.2.840.10008.5.1.4.1.1.{number}", "RescaleIntercept": -9}
    write_series(tmp_path, VOXELS, each=lambda index: {"RescaleSlope": 1 + index / 2}, **tags)
    assert np.array_equal(read(tmp_path)[0][..., 0], VOXELS * (1 + np.arange(4) / 2) - 9)


def test_compressed_slices_are_read(tmp_path):
    pydicom = pytest.importorskip("pydicom")
    syntaxes = [pydicom.uid.RLELossless, pydicom.uid.JPEGLSLossless]
    for path, syntax in zip(
        write_series(tmp_path, voxels := noise(16, 16, 2, dtype=np.uint16) // 99), syntaxes, strict=True
    ):
        (file := pydicom.dcmread(path)).compress(syntax)
        file.save_as(path)
    assert np.array_equal(read(tmp_path)[0][..., 0], voxels)


@pytest.mark.parametrize("name", ["IM{:06}", "1.2.840.{}", "{}.IMA", "{}.img", "IM_{:04}.dcm"])
def test_a_folder_is_one_input_under_its_whole_name(tmp_path, monkeypatch, name):
    write_series(folder := tmp_path / "p1" / "3.000-CT", VOXELS, name=name)
    save(dataset("BasicTextSRStorage", 8, 1, Modality="SR"), folder / "report")
    (folder / "README").write_text("notes")
    assert names(tmp_path) == names(tmp_path, image_pattern="*/*-CT") == ["p1/3.000-CT"]
    assert names(tmp_path, image_pattern=f"p1/*/*{name[-1:].strip('}')}") == ["p1/3.000-CT"]
    monkeypatch.chdir(folder)
    assert names(folder) == names(type(folder)(".")) == ["3.000-CT"]


def test_names_of_series_never_collide(tmp_path):
    write_series(root := tmp_path / "a", VOXELS)
    write_series(root / "a", VOXELS)
    write_itk(root / "a.nrrd", VOXELS)
    assert names(root) == ["a", "a-series", "a.nrrd"]


def test_series_in_one_folder_are_split(tmp_path):
    for series, number in ((1, 2), (2, 3), (3, 3)):
        write_series(
            tmp_path / "p", VOXELS // series, series=series, name=f"{{}}{series}", SeriesNumber=number
        )
    items = find_items(ImageOptions(images=tmp_path))
    assert [item.name for item in items] == ["p/series-2", "p/series-3-1", "p/series-3-2"]
    for series, item in enumerate(items, 1):
        assert np.array_equal(read(item.image)[0][..., 0], VOXELS // series)
    assert names(tmp_path / "p" / "series-2") == ["series-2"]
    with pytest.raises(InputError, match=r"not one DICOM series.* holds series-2, series-3-1"):
        open_image(tmp_path / "p" / "series-9")


@pytest.mark.parametrize("tags", [{"series": 2, "ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]}, {}])
def test_a_localiser_is_left_out(tmp_path, tags):
    write_series(tmp_path / "p", VOXELS)
    write_series(tmp_path / "p", VOXELS[:3, :3, :1], SAGITTAL, name="0.dcm", **tags)
    with pytest.warns(SegUncertaintyWarning, match="as localisers: p/0.dcm"):
        assert names(tmp_path) == ["p"]
    assert np.array_equal(read(tmp_path / "p")[0][..., 0], VOXELS)


def test_slices_that_each_have_another_series_id_are_one_scan_if_they_stack_evenly(tmp_path):
    def ids(index):
        return {"SeriesInstanceUID": f"1.2.{index}"}

    write_series(tmp_path / "scan", VOXELS, each=ids)
    write_series(
        tmp_path / "unrelated", VOXELS, each=lambda n: ids(n) | {"ImagePositionPatient": [0, 0, n**2]}
    )
    assert names(tmp_path) == ["scan", *(f"unrelated/{number}" for number in (1, 2, 3, 4))]
    assert np.array_equal(read(tmp_path / "scan")[0][..., 0], VOXELS)


def test_a_missing_slice_is_named(tmp_path):
    paths = write_series(
        tmp_path, VOXELS, each=lambda index: {"InstanceNumber": index, "SliceThickness": 2.5}
    )
    paths[1].unlink()
    for _ in range(2):
        with pytest.raises(InputError, match=f"gap of 4 mm between {paths[0].name} and {paths[2].name}"):
            open_image(tmp_path)
        paths[3].unlink(missing_ok=True)


@pytest.mark.parametrize(
    ("tags", "message"),
    [
        ({"ImagePositionPatient": [-20, 30, 100]}, "several slices at one position"),
        ({"ImagePositionPatient": [-20, 30, 102.7]}, "not evenly spaced"),
        ({"ImagePositionPatient": [-19, 30, 102]}, "not evenly spaced"),
        ({"PixelSpacing": [1, 1]}, "differ in size or plane"),
    ],
)
def test_slices_that_make_no_grid_are_refused(tmp_path, tags, message):
    write_series(tmp_path, VOXELS, each=lambda index: tags if index == 1 else {})
    with pytest.raises(InputError, match=message):
        open_image(tmp_path)


def test_dicom_that_is_no_slice_is_counted(tmp_path):
    write_series(tmp_path / "ct", VOXELS)
    (path,) = write_series(tmp_path / "xray", VOXELS[..., :1], ImagePositionPatient=None)
    with pytest.warns(SegUncertaintyWarning, match=r"left out .* 1 DICOM.*no slice: xray/1\.dcm"):
        assert names(tmp_path) == ["ct"]
    with pytest.raises(InputError, match="not a slice with a position"):
        open_image(path)
    with pytest.raises(InputError, match=r"holds no images.*convert a radiograph"):
        names(path.parent)


@pytest.mark.parametrize("kind", [".nhdr", ".mhd"])
def test_a_renamed_header_keeps_its_voxels(tmp_path, kind):
    path = write_scan(tmp_path, kind).rename(tmp_path / f"patient{kind}")
    assert names(tmp_path) == ["patient"] and files_of(path) == [path, tmp_path / "scan.raw"]


@pytest.mark.parametrize("kind", ["series", ".nrrd", ".nhdr", ".mha", ".mhd"])
def test_a_file_that_is_cut_short_is_refused(tmp_path, kind):
    last = files_of(path := write_scan(tmp_path, kind))[-1]
    last.write_bytes(last.read_bytes()[:-20])
    with pytest.raises(InputError, match="damaged or cut short"):
        read(path)


def test_an_invalid_tag_is_never_quoted(tmp_path, capfd):
    for path in write_series(tmp_path / "a", VOXELS, SeriesNumber=123456):
        path.write_bytes(path.read_bytes().replace(b"498.777", b"SECRET7"))
    with open_image(tmp_path / "a") as source:
        write_results(source, tmp_path, VOXELS % 3)
    path.write_bytes(path.read_bytes().replace(b"123456", b"SECRET"))
    with pytest.raises(InputError, match="not valid DICOM") as raised:
        open_image(path)
    assert "SECRET" not in str(raised.value) + "".join(capfd.readouterr())


@pytest.mark.parametrize("affine", [OBLIQUE, TILTED])
@pytest.mark.parametrize("labels", [VOXELS % 4 - 1, (VOXELS > 0) * [0, 2, 0, 0], VOXELS * 0])
def test_the_seg_holds_the_labels_at_the_slices_positions(tmp_path, capfd, affine, labels):
    slices = write_series(tmp_path / "a", VOXELS, affine)
    with open_image(tmp_path / "a") as source:
        write_results(source, tmp_path, labels, {0: "air", 5: "肝\\liver", 9: "k" * 70})
    numbers, segments = read_seg(tmp_path / "a.seg.dcm", slices)
    assert np.array_equal(numbers, np.where(labels == VOID, 0, labels))
    assert segments == ["肝 liver", "k" * 64][: 2 if labels.any() else 1]
    assert pytest.importorskip("pydicom").dcmread(tmp_path / "a.seg.dcm").PatientName == "Secret^Müller"
    assert capfd.readouterr().err == ""


def test_a_series_that_can_have_no_seg_says_how_to_get_its_other_results(tmp_path):
    write_series(tmp_path / "a", VOXELS, StudyInstanceUID=None)
    with open_image(tmp_path / "a") as source, pytest.raises(InputError, match="leave out --dicom-seg"):
        write_results(source, tmp_path / "out", VOXELS % 3)
    assert os.listdir(tmp_path / "out") == ["a.nii.gz"]


@pytest.mark.parametrize(
    ("fields", "size", "codes"),
    [
        ("", None, None),
        ("spacings: 1 2 3\n", 6e-3, None),
        ('spacings: 1 2 3\nunits: "furlong" "furlong" "furlong"\n', None, None),
        (
            'space: RAS\nspace directions: (1,0,0) (0,2,0) (0,0,3)\nspace units: "um" "um" "um"\n',
            6e-12,
            "RAS",
        ),
    ],
)
def test_an_nrrd_has_only_the_geometry_that_it_states(tmp_path, fields, size, codes):
    pytest.importorskip("SimpleITK")
    header = f"NRRD0004\ntype: uint8\ndimension: 3\nsizes: 2 3 4\nencoding: raw\n{fields}\n"
    (path := tmp_path / "a.NRRD").write_bytes(header.encode() + bytes(range(24)))
    with open_image(path) as source:
        assert np.array_equal(source.read()[0][..., 0], np.arange(24).reshape(4, 3, 2).T)
        assert (source.unit, source.axis_codes) == ("mL" if size else "voxels", codes)
        assert source.pixel_size(()) == pytest.approx(size or 1, rel=1e-6, abs=0)


def test_two_and_four_axes_read_as_in_nifti(tmp_path):
    itk = pytest.importorskip("SimpleITK")
    for values in (VOXELS[..., 0], noise(7, 5, 4, 2)):
        itk.WriteImage(itk.GetImageFromArray(values.T, isVector=False), str(tmp_path / "a.mha"))
        assert np.array_equal(read(tmp_path / "a.mha")[0], read(write_volume(tmp_path / "a.nii", values))[0])


def test_the_size_is_checked_from_the_header(tmp_path):
    pytest.importorskip("SimpleITK")
    (path := tmp_path / "a.nrrd").write_text(
        "NRRD0004\ntype: uint8\ndimension: 3\nsizes: 999 999 999\nencoding: raw\n\n"
    )
    with pytest.raises(InputError, match="above the limit"):
        open_image(path)


@pytest.mark.parametrize(
    ("kind", "module"), [("series", "pydicom"), ("series", "highdicom"), (".nrrd", "SimpleITK")]
)
def test_without_the_extra_the_error_says_what_to_install(tmp_path, monkeypatch, kind, module):
    write_scan(tmp_path, kind)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=r"pip install '\.\[medical\]'"):
        find_items(ImageOptions(images=tmp_path))[0].open()
