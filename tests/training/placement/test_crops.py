import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

from seg_uncertainty.core.classes import VOID, ClassTable
from seg_uncertainty.core.input_spec import InputSpec
from seg_uncertainty.core.options.data import MaskOptions
from seg_uncertainty.data.inputs import OpenItem
from seg_uncertainty.data.masks import decide_masks
from seg_uncertainty.data.pairing import find_items
from seg_uncertainty.training.placement.trials import LabelledCropReader
from tests.training.toy import blocks


def cut(folder, labels, count, dims=2, tile=(), resize=None, pixels=None):
    """Crops of an image whose pixels are its labels."""
    pixels = labels.astype(np.float32) if pixels is None else pixels
    if labels.ndim == 3:
        import nibabel

        image, mask = folder / "image.nii", folder / "mask.nii"
        for path, values in ((image, pixels), (mask, labels)):
            nibabel.save(nibabel.Nifti1Image(values, np.eye(4)), path)
    else:
        tifffile.imwrite(image := folder / "image.tif", pixels)
        Image.fromarray(labels).save(mask := folder / "mask.png")
    items = find_items(settings := MaskOptions(images=image, masks=mask))
    opened = OpenItem(
        items[0],
        InputSpec(normalization="none", in_channels=1),
        decide_masks(items, settings, ClassTable.of(3), None),
    )
    try:
        return LabelledCropReader(dims, tile, resize, 0).cut(opened, count)
    finally:
        opened.close()


@pytest.mark.parametrize(
    ("shape", "options", "count", "expected"),
    [
        ((200, 500), {}, 3, (200, 224)),
        ((16, 16), {"resize": (32, 48)}, 1, (32, 48)),
        ((16, 16), {"resize": (32, 48), "tile": (16,)}, 5, (16, 16)),
        ((16, 24, 9), {}, 5, (16, 24)),
        ((16, 24, 9), {"resize": (32, 48)}, 5, (32, 48)),
        ((70, 24, 9), {"dims": 3}, 2, (64, 24, 9)),
    ],
)
def test_crops_line_up_with_their_labels(tmp_path, shape, options, count, expected):
    crops = cut(tmp_path, blocks(np.random.default_rng(0), shape), 5, **options)
    assert [tuple(crop.target.shape[1:]) for crop in crops] == [expected] * count
    for image, target in crops:
        # Resizing blends the pixels along the edges of the blocks.
        assert (image[:, 0] == target).float().mean() >= (0.7 if "resize" in options else 1)


def test_a_small_structure_is_found_and_no_data_is_void(tmp_path):
    labels = np.zeros((320, 320), np.uint8)
    labels[200:204, 40:44] = 2
    pixels = labels.astype(np.float32)
    pixels[201, 41] = np.nan
    [(image, target)] = cut(tmp_path, labels, 1, tile=(32,), pixels=pixels)
    assert ((target == 2).sum(), (target == VOID).sum()) == (15, 1) and torch.isfinite(image).all()
