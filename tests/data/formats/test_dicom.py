"""DICOM as scanners really write it: enhanced, compressed, and with odd optional tags."""

import numpy as np
import pytest

from seg_uncertainty.core.classes import ClassTable
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.data.formats import open_image
from seg_uncertainty.data.listing import list_files
from seg_uncertainty.data.result_formats.dicom_seg import write_seg
from tests.data.reading import noise, read
from tests.data.scans import OBLIQUE, dataset, decimals, read_itk, save, to_ras, write_series

pydicom = pytest.importorskip("pydicom")
pytestmark = pytest.mark.filterwarnings("error::UserWarning")

VOXELS = noise(16, 12, 4, dtype=np.uint16) // 99
SYNTAXES = [None, pydicom.uid.RLELossless, pydicom.uid.JPEGLSLossless]


def one_item(**tags):
    item = pydicom.Dataset()
    item.update(tags)
    return [item]


def write_enhanced(path, order=(2, 0, 3, 1), series=1, syntax=None):
    """The frames are the slices in this order, and slice `n` has the slope `n + 1`."""
    sides = np.linalg.norm(OBLIQUE[:3, :2], axis=0)
    file = dataset("EnhancedMRImageStorage", series, 1, Modality="MR", SeriesNumber=series)
    file.SharedFunctionalGroupsSequence = one_item(
        PlaneOrientationSequence=one_item(ImageOrientationPatient=decimals((OBLIQUE[:3, :2] / sides).T)),
        PixelMeasuresSequence=one_item(PixelSpacing=decimals(sides[::-1]), SliceThickness=5),
    )
    file.PerFrameFunctionalGroupsSequence = [
        one_item(
            PlanePositionSequence=one_item(ImagePositionPatient=decimals((OBLIQUE @ [0, 0, index, 1])[:3])),
            PixelValueTransformationSequence=one_item(RescaleSlope=index + 1, RescaleIntercept=-7),
        )[0]
        for index in order
    ]
    file.set_pixel_data(VOXELS.T[list(order)], "MONOCHROME2", 16, generate_instance_uid=False)
    if syntax:
        file.compress(syntax, generate_instance_uid=False)
    return save(file, path)


@pytest.mark.parametrize("syntax", SYNTAXES)
def test_an_enhanced_file_is_a_volume_in_order_of_position(tmp_path, syntax):
    for path in (write_enhanced(tmp_path / "a.dcm", syntax=syntax), tmp_path):
        np.testing.assert_array_equal(read(path)[0][..., 0], VOXELS * np.arange(1, 5) - 7)
        with open_image(path) as source:
            np.testing.assert_allclose(source.geometry.affine, to_ras(OBLIQUE), atol=1e-4)


def test_several_enhanced_files_in_a_folder_go_by_their_names(tmp_path):
    write_enhanced(tmp_path / "t1.dcm")
    write_enhanced(tmp_path / "t2.dcm", series=2)
    assert [file.relative for file in list_files(tmp_path, None, "image")] == ["t1.dcm", "t2.dcm"]


def test_an_enhanced_file_of_several_echoes_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"several slices at one position, such as .*frame"):
        open_image(write_enhanced(tmp_path / "a.dcm", order=(0, 1, 0, 1)))


def test_the_seg_of_an_enhanced_file_lies_on_its_frames(tmp_path):
    labels = (VOXELS % 2).astype(np.int16)
    with open_image(write_enhanced(tmp_path / "a.dcm")) as source:
        write_seg(tmp_path / "seg.dcm", labels, ClassTable.of(["background", "liver"]), source)
    seg = pydicom.dcmread(tmp_path / "seg.dcm")
    assert seg.NumberOfFrames == 4
    for groups, frame in zip(seg.PerFrameFunctionalGroupsSequence, seg.pixel_array, strict=True):
        voxel = np.linalg.solve(OBLIQUE, [*groups.PlanePositionSequence[0].ImagePositionPatient, 1])
        np.testing.assert_array_equal(frame.T, labels[..., round(voxel[2])])


@pytest.mark.parametrize("syntax", SYNTAXES)
@pytest.mark.parametrize("spacing", [0, -2, ""])
def test_the_stated_slice_spacing_does_not_matter(tmp_path, syntax, spacing):
    for path in write_series(tmp_path, VOXELS, SpacingBetweenSlices=spacing, SliceThickness=0):
        if syntax:
            file = pydicom.dcmread(path)
            file.compress(syntax)
            file.save_as(path)
    np.testing.assert_array_equal(read(tmp_path)[0][..., 0], VOXELS)
    with open_image(tmp_path) as source:
        assert source.spacing == pytest.approx((0.5, 0.75, 2))


@pytest.mark.parametrize("dtype", [np.uint16, np.int16])
@pytest.mark.parametrize("shown", ["MONOCHROME1", "MONOCHROME2"])
@pytest.mark.parametrize("slope", [1, 0.3])
def test_a_slice_has_the_values_that_itk_gives_it(tmp_path, dtype, shown, slope):
    [path] = write_series(tmp_path, VOXELS[..., :1].astype(dtype), RescaleSlope=slope, RescaleIntercept=-9)
    file = pydicom.dcmread(path)
    bits = 12 if dtype == np.uint16 else 16
    file.update({"PhotometricInterpretation": shown, "BitsStored": bits, "HighBit": bits - 1})
    file.save_as(path)
    np.testing.assert_array_equal(read(path)[0][..., 0], read_itk(path)[0].astype(np.float32))


def test_a_file_without_a_preamble_is_read(tmp_path):
    for path in write_series(tmp_path, VOXELS):
        pydicom.dcmwrite(path, pydicom.Dataset(dict(pydicom.dcmread(path).items())), implicit_vr=True)
    np.testing.assert_array_equal(read(tmp_path)[0][..., 0], VOXELS)


def test_a_mosaic_is_not_taken_for_a_slice(tmp_path):
    [path] = write_series(tmp_path, VOXELS[..., :1], ImageType=["ORIGINAL", "PRIMARY", "M", "MOSAIC"])
    with pytest.raises(InputError, match="mosaic"):
        open_image(path)
