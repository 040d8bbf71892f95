import numpy as np

from seg_uncertainty.results.outputs import rounded


def test_rounding_keeps_one_part_in_a_thousand_at_every_size():
    random = np.random.default_rng(0)
    values = (random.choice([-1, 1], 10**5) * 10 ** random.uniform(-37, 37, 10**5)).astype(np.float32)
    np.testing.assert_allclose(rounded(values), values, rtol=2**-10, atol=0)


def test_rounding_keeps_whole_numbers_and_every_nan():
    exact = np.array([0, 1, 0.5, *range(2, 1025), np.inf], np.float32)
    np.testing.assert_array_equal(rounded(exact), exact)
    assert np.isnan(rounded(np.array([0x7FC00000, 0x7FFFFFFF, 0xFFFFFFFF], np.uint32).view(np.float32))).all()
