import numpy as np
import pytest

from seg_uncertainty.adaptation.outlines import EdgeStrengths, with_own_outlines
from seg_uncertainty.core.classes import VOID


def disc(radius):
    rows, columns = np.ogrid[-24:24, -24:24]
    return (np.hypot(rows, columns) < radius).astype(np.int16)


@pytest.mark.parametrize("volume", [False, True])
@pytest.mark.parametrize(("radius", "too_large"), [(10, []), (12, [(1, 0)]), (8, [(0, 1)])])
def test_the_images_edges_show_which_class_is_drawn_too_large(radius, too_large, volume):
    image = 100 * disc(10)[..., None] + np.random.default_rng(0).normal(0, 3, (48, 48, 3))
    labels = disc(radius)
    labels[0], image[0] = VOID, np.nan
    if volume:
        labels, image = np.stack([labels] * 2, axis=2), np.stack([image] * 2, axis=2)
    strengths = EdgeStrengths(3)
    strengths.add(labels, image)
    strengths.add(labels[:1], image[:1])  # too thin to have a rim
    assert list(map(tuple, np.argwhere(strengths.drawn_too_large()))) == too_large


def test_a_trimmed_outline_is_put_back_and_a_removed_object_is_not():
    own, suggested = disc(10), disc(9)
    own[2:6, 2:6] = 1
    too_large = np.zeros((2, 2), bool)
    np.testing.assert_array_equal(with_own_outlines(own, suggested, too_large), disc(10))
    too_large[1, 0] = True
    np.testing.assert_array_equal(with_own_outlines(own, suggested, too_large), suggested)
    np.testing.assert_array_equal(with_own_outlines(disc(9), disc(10), too_large), disc(9))
