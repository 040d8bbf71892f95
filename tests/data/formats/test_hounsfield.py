import numpy as np
import pytest

from seg_uncertainty.data.formats import open_image
from seg_uncertainty.data.formats.hounsfield import is_hounsfield
from tests.data.scans import write_series

RANDOM = np.random.default_rng(0)
SHAPE = (20, 20, 5, 1)


@pytest.mark.parametrize(
    ("voxels", "expected"),
    [
        (RANDOM.choice([-3024, -1000, 40, 700], SHAPE), True),
        (RANDOM.choice([np.nan, -1000, 40], SHAPE), True),
        (RANDOM.uniform(0, 2000, SHAPE), False),
        (RANDOM.uniform(-4096, 4096, SHAPE), False),
        (RANDOM.integers(0, 256, SHAPE, np.uint8), False),
    ],
    ids=["padded CT", "CT with no data", "MRI", "phase", "8 bits"],
)
def test_a_ct_is_known_by_its_air_and_its_tissue(voxels, expected):
    assert is_hounsfield(voxels) == expected


@pytest.mark.parametrize(
    ("tags", "window"),
    [
        ({"WindowCenter": [-600, 40], "WindowWidth": [1500, 400]}, (-600, 1500)),
        ({"WindowCenter": 35, "WindowWidth": 80}, (35, 80)),
        ({"WindowCenter": None, "WindowWidth": None}, (40, 400)),
        ({"WindowCenter": 0, "WindowWidth": 0}, (40, 400)),
        ({"WindowCenter": 35, "WindowWidth": 80, "Modality": "MR"}, None),
    ],
)
def test_a_series_gives_its_first_window_or_else_that_of_soft_tissue(tmp_path, tags, window):
    write_series(tmp_path, RANDOM.choice([-1000, 40], (8, 8, 2)).astype(np.int16), **tags)
    with open_image(tmp_path) as series:
        assert series.ct_window() == window
