"""How the contours of an RTSTRUCT become voxels."""

import cv2
import numpy as np
import pytest

from tests.data.reading import mask_of
from tests.data.scans import OBLIQUE, write_rtstruct, write_series

pydicom = pytest.importorskip("pydicom")
SHAPE = (24, 20, 3)


@pytest.fixture
def filled(tmp_path):
    """The voxels of these outlines on the middle slice."""
    write_series(tmp_path / "ct", np.zeros(SHAPE, np.int16), OBLIQUE)

    def fill(outlines, kind="CLOSED_PLANAR"):
        contours = [np.insert(np.asarray(outline, float), 2, 1, axis=1) for outline in outlines]
        path = write_rtstruct(tmp_path / "rs.dcm", {"lesion": contours}, OBLIQUE)
        file = pydicom.dcmread(path)
        for contour in file.ROIContourSequence[0].ContourSequence:
            contour.ContourGeometricType = kind
        file.save_as(path)
        mask = mask_of(tmp_path / "ct", path)
        assert not mask[..., [0, 2]].any()
        return mask[..., 1] == 1

    return fill


def around(left, top, right, bottom):
    return np.array([(left, top), (right, top), (right, bottom), (left, bottom)]) - 0.5


def box(left, top, right, bottom):
    inside = np.zeros(SHAPE[:2], bool)
    inside[left:right, top:bottom] = True
    return inside


def test_contours_that_cross_are_joined_and_keep_their_holes(filled):
    first, second, hole = (1, 1, 14, 14), (10, 10, 20, 18), (3, 3, 12, 12)
    expected = (box(*first) & ~box(*hole)) | box(*second)
    assert np.array_equal(filled([around(*hole), around(*second), around(*first)]), expected)


def test_a_contour_that_is_listed_twice_is_no_hole(filled):
    assert np.array_equal(filled([around(2, 3, 9, 8)] * 2), box(2, 3, 9, 8))


def test_contours_that_say_so_exclude_each_other(filled):
    first, second = (1, 1, 14, 14), (10, 10, 20, 18)
    assert np.array_equal(
        filled([around(*first), around(*second)], "CLOSEDPLANAR_XOR"), box(*first) ^ box(*second)
    )


@pytest.mark.parametrize("share", [0.2, 0.5, 0.8])
@pytest.mark.parametrize("method", [cv2.CHAIN_APPROX_NONE, cv2.CHAIN_APPROX_SIMPLE])
def test_a_traced_mask_comes_back_with_its_holes_lines_and_specks(filled, share, method):
    mask = np.random.default_rng(0).random(SHAPE[:2]) < share
    traced, _ = cv2.findContours(mask.T.astype(np.uint8), cv2.RETR_TREE, method)
    assert np.array_equal(filled([contour[:, 0] for contour in traced]), mask)


@pytest.mark.filterwarnings("ignore:.*exceeds the size of 64")
def test_a_contour_of_more_than_64_kib_is_read(filled):
    turn = np.linspace(0, 2 * np.pi, 3000, endpoint=False)
    x, y = np.indices(SHAPE[:2])
    circle = np.c_[11.5 + 8 * np.cos(turn), 9.5 + 8 * np.sin(turn)]
    assert np.array_equal(filled([circle]), np.hypot(x - 11.5, y - 9.5) < 8)
