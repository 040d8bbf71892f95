"""Random changes to one normalised crop and its labels."""

import math
import os
import random
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np

from seg_uncertainty.core.classes import VOID
from seg_uncertainty.core.options.training import AugmentOptions

# Without this, importing albumentations asks the network for its newest version.
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"

import albumentations


# albumentations flips with OpenCV, which refuses more than 128 channels: many bands, or a volume's slices.
class _HorizontalFlip(albumentations.HorizontalFlip):
    def apply(self, img: np.ndarray, **params: Any) -> np.ndarray:
        return img[:, ::-1]


class _VerticalFlip(albumentations.VerticalFlip):
    def apply(self, img: np.ndarray, **params: Any) -> np.ndarray:
        return img[::-1]


class Augmenter:
    """Scales, rotates and flips along the first two axes; a volume's third axis is carried as channels.

    Every draw comes from `rng`, so the result does not depend on the thread that makes it.
    """

    def __init__(self, options: AugmentOptions, crop: Sequence[int], rng: np.random.Generator) -> None:
        self._options, self._crop, self._rng = options, tuple(crop), rng
        # A rotated crop is cut from a larger one, so that its corners hold real pixels.
        turn = math.radians(min(options.rotate, 45))
        margin = math.ceil(max(crop[:2]) * (math.sin(turn) + math.cos(turn) - 1) / 2)
        self._canvas = (crop[0] + 2 * margin, crop[1] + 2 * margin)
        self._transform = albumentations.Compose(
            [
                # Plain nearest-neighbour resizing would shift the mask half a pixel against its image.
                albumentations.Resize(*self._canvas, mask_interpolation=cv2.INTER_NEAREST_EXACT),
                albumentations.Rotate(options.rotate, fill=0, fill_mask=VOID, p=float(options.rotate > 0)),
                albumentations.CenterCrop(crop[0], crop[1]),
                _HorizontalFlip(p=0.5 * (options.flips != "none")),
                _VerticalFlip(p=0.5 * (options.flips == "all")),
            ]
        )
        # `seed=` would give each transform the same stream, and the two flips would always go together.
        self._transform.set_random_state(rng, random.Random(int(rng.integers(2**62))))

    def draw_extent(self) -> tuple[int, ...]:
        """The size of the window to read for one crop. Drawing it draws the scale."""
        scale = math.exp(self._rng.uniform(*np.log(self._options.scale)))
        return (*(max(1, round(side / scale)) for side in self._canvas), *self._crop[2:])

    def relight(self, image: np.ndarray, valid: np.ndarray | None) -> np.ndarray:
        """Change contrast and brightness in units of the crop's own spread.

        albumentations' transform clips floats to 0..1, which would ruin normalised pixels.
        """
        known = image if valid is None else image[valid]
        if not (self._options.brightness and known.size):
            return image
        contrast, shift = (self._rng.uniform(-1, 1, 2) * self._options.brightness).tolist()
        image = image + (contrast * (image - known.mean()) + 2 * shift * known.std())
        return image if valid is None else image * valid[..., None]

    def warp(self, image: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`(*extent, C)` float32 and `(*extent)` labels to the same at the crop's size."""
        result = self._transform(image=image.reshape(*image.shape[:2], -1), mask=labels)
        image = result["image"].reshape(*self._crop, -1)
        labels = result["mask"].reshape(self._crop)
        if len(self._crop) == 3 and self._options.flips == "all" and self._rng.random() < 0.5:
            return image[:, :, ::-1], labels[:, :, ::-1]
        return image, labels
