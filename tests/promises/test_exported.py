"""An exported model of format version 1, with a calibration, and the maps of its checkpoint."""

import numpy as np

import seg_uncertainty as su
from tests.promises.examples import STORED

FOLDER = STORED / "0.2.0.dev0-export"


def test_it_reads_back_with_the_same_maps(tmp_path):
    picture = STORED / "0.1.0/data/images/0.png"
    results = su.predict(checkpoint=FOLDER / "model.onnx", images=picture, out=tmp_path / "out")
    with np.load(FOLDER / "expected.npz") as promised:
        assert sorted(promised) == sorted(results.run["maps"])
        for name in promised:
            np.testing.assert_allclose(
                results.map("0", name), promised[name], rtol=1e-3, atol=1e-4, err_msg=name
            )
