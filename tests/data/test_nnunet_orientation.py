"""nnU-Net's reorienting readers leave the probabilities in RAS, whatever the scan's orientation."""

import pickle

import numpy as np
import pytest

from seg_uncertainty.core.windows import whole
from seg_uncertainty.data.formats import open_image
from seg_uncertainty.data.saved.arrays import open_saved

nibabel = pytest.importorskip("nibabel")

RECORDS = {
    "plans.json": b'{"image_reader_writer": "SimpleITKIOWithReorient"}',
    "a.pkl": pickle.dumps({"nibabel_stuff": {"reoriented_affine": None}}),
}


@pytest.mark.parametrize("record", RECORDS)
@pytest.mark.parametrize("axes", ["RAS", "LPS", "PIL", "SLA", "ARI"])
def test_the_probabilities_are_turned_as_the_scan_is_stored(tmp_path, axes, record):
    values = np.random.default_rng(0).random((5, 4, 3, 2), np.float32)
    turn = nibabel.orientations.ornt_transform(*map(nibabel.orientations.axcodes2ornt, ("RAS", axes)))
    scan = nibabel.Nifti1Image(values, np.diag([2, 2, 2, 1])).as_reoriented(turn)
    scan.to_filename(tmp_path / "a.nii")
    np.savez(tmp_path / "a.npz", probabilities=values.T)
    (tmp_path / record).write_bytes(RECORDS[record])
    with open_image(tmp_path / "a.nii") as image:
        array = open_saved(tmp_path / "a.npz", image)
        found = array.read(whole(image.shape), image.shape, array.orders[0])
    assert array.shape == scan.shape
    assert np.array_equal(np.moveaxis(found, 0, -1), scan.dataobj)
