import io

import cv2
import numpy as np
import pytest
from PIL import Image

from seg_uncertainty.data.formats.png import encode_png


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("shape", [(1, 1), (5, 9), (9, 5, 3), (1, 7, 4)])
def test_another_decoder_gets_the_same_pixels(dtype, shape):
    pixels = np.random.default_rng(0).integers(np.iinfo(dtype).max + 1, size=shape, dtype=dtype)[::-1]
    found = cv2.imdecode(np.frombuffer(encode_png(pixels), np.uint8), cv2.IMREAD_UNCHANGED)
    assert found.dtype == dtype
    np.testing.assert_array_equal(found[..., [2, 1, 0, 3][: shape[2]]] if shape[2:] else found, pixels)


@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
def test_a_palette_keeps_its_indices_and_its_colours(mode):
    random = np.random.default_rng(0)
    palette = random.integers(256, size=(5, len(mode)), dtype=np.uint8)
    indices = random.integers(5, size=(6, 4), dtype=np.uint8).T
    picture = Image.open(io.BytesIO(encode_png(indices, palette)))
    np.testing.assert_array_equal(picture, indices)
    np.testing.assert_array_equal(picture.convert(mode), palette[indices])
