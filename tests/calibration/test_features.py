import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import uniform_filter

from seg_uncertainty.calibration.error_model import _box_sums, _class_sums


def boxes(field, width):
    return uniform_filter(field.double().numpy(), width, mode="constant") * width**field.ndim


@given(st.lists(st.integers(1, 60), min_size=1, max_size=3).filter(lambda shape: np.prod(shape) < 4000))
def test_box_sums_are_exact_at_edges_and_holes(shape):
    field = torch.rand(shape, generator=torch.Generator().manual_seed(0))
    valid = field > 0.2
    for scale, sums in enumerate(_box_sums(field[None, None].where(valid, torch.nan), valid[None]), start=1):
        np.testing.assert_allclose(sums[0, 0], boxes(field * valid, 3**scale), rtol=1e-5, atol=1e-8)


def test_class_sums_follow_each_pixel_s_own_classes_however_many_there_are():
    generator = torch.Generator().manual_seed(0)
    probs = torch.rand(40, 9, 7, generator=generator)
    classes = torch.randint(40, (2, 9, 7), generator=generator)
    every = np.stack([boxes(field, 3) for field in probs])
    found = _class_sums(probs[:, None], classes[:, None], torch.ones(1, 9, 7, dtype=torch.bool))[0][:, 0]
    np.testing.assert_allclose(found, np.take_along_axis(every, classes.numpy(), axis=0), rtol=1e-5)
