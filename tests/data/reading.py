"""Writing small files, and reading them back as the commands do."""

import numpy as np
import pytest
from PIL import Image

from seg_uncertainty.core.classes import VOID
from seg_uncertainty.core.options.data import MaskOptions
from seg_uncertainty.data.classes import read_classes
from seg_uncertainty.data.formats import open_image
from seg_uncertainty.data.masks import decide_masks
from seg_uncertainty.data.pairing import find_items


def read(path):
    with open_image(path) as source:
        pixels, valid = source.read()
        assert pixels.shape == (*source.shape, source.channels) and pixels.dtype == source.dtype
        return pixels, valid


def noise(*shape, dtype=np.uint8):
    top = np.iinfo(dtype).max if np.dtype(dtype).kind in "iu" else 1000
    return (np.random.default_rng(0).random(shape) * top).astype(dtype)


def with_palette(indices, colors):
    image = Image.fromarray(np.asarray(indices, np.uint8))
    image.putpalette(np.asarray(colors, np.uint8).tobytes())
    return image


def write_raster(path, bands, **profile):
    """`bands` is `(C, H, W)`."""
    rasterio = pytest.importorskip("rasterio")
    count, height, width = bands.shape
    profile = {"crs": "EPSG:32630", "transform": rasterio.Affine(10, 0, 5e5, 0, -10, 4e6)} | profile
    with rasterio.open(path, "w", "GTiff", width, height, count, dtype=bands.dtype, **profile) as file:
        file.write(bands)
    return path


def write_volume(path, voxels, affine=None):
    nibabel = pytest.importorskip("nibabel")
    nibabel.Nifti1Image(voxels, np.eye(4) if affine is None else affine).to_filename(path)
    return path


def decide(settings):
    items = find_items(settings)
    given = settings.classes and read_classes(settings.classes, ignore=settings.ignore)
    return items, decide_masks(items, settings, *(given or (None, settings.ignore)))


def mask_of(image, mask, classes="2", **options):
    (item,), decoder = decide(MaskOptions(images=image, masks=mask, classes=classes, **options))
    return user_ids(decoder, item)


def user_ids(decoder, item):
    """A mask in the ids of its class table, with -1 for void."""
    with item.open() as image, decoder.open_for(item, image) as mask:
        labels = mask.read()
    return np.where(labels == VOID, -1, np.array(decoder.classes.ids)[labels])
