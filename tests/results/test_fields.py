import warnings

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from seg_uncertainty.results.fields import FieldCollector
from tests.results.folders import windows


@given(st.lists(st.integers(1, 14), min_size=2, max_size=3), st.integers(1, 5), st.integers(1, 9))
def test_any_blocks_reduce_to_the_means_of_valid_pixels(shape, step, side):
    rng = np.random.default_rng(0)
    values, labels = rng.random(shape, np.float32), rng.integers(0, 4096, shape)
    values[rng.random(shape) < 0.3] = np.nan
    collector = FieldCollector(shape, step)
    for window in reversed(list(windows(shape, side))):
        collector.add(window, {"variance": values[window]}, labels[window], labels[window] // 2)
    fields = collector.fields()
    with warnings.catch_warnings(action="ignore"):
        means = [np.nanmean(values[cell], dtype=float) for cell in windows(shape, step)]
    np.testing.assert_allclose(fields.maps["variance"].ravel(), means, rtol=1e-5)
    firsts = labels[(slice(None, None, step),) * len(shape)]
    np.testing.assert_array_equal([fields.labels, fields.target], [firsts, firsts // 2])
