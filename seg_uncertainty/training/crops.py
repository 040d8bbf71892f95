"""Batches of random crops. A batch depends only on the seed and its step, which makes resuming exact."""

import math
from collections.abc import Generator
from contextlib import closing

import numpy as np
import torch
from torch import Tensor

from seg_uncertainty.core.classes import VOID
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.limits import MAX_PIXELS
from seg_uncertainty.core.options.training import TrainOptions
from seg_uncertainty.core.prefetch import prefetched
from seg_uncertainty.training.augment import Augmenter
from seg_uncertainty.training.inputs import SIZE_MULTIPLE, NetworkInputs

CropBatch = tuple[Tensor, Tensor]

_DEFAULT_CROP = {2: 192, 3: 64}
# Separate random streams of one seed.
_ORDER, _CROPS = 0, 1


class RandomCrops:
    """Makes each step's crops, from images in shuffled turns and, for a share, at `anchors` of each class.

    Slides are mostly glass. Given the classes' pixel `counts`, the other crops lie at anchors too.
    """

    def __init__(
        self,
        inputs: NetworkInputs,
        anchors: dict[int, np.ndarray],
        options: TrainOptions,
        counts: np.ndarray | None = None,
    ) -> None:
        self._shares = None if counts is None else counts[sorted(anchors)] / counts.sum()
        self._inputs, self._options = inputs, options
        self._anchors = [anchors[label] for label in sorted(anchors)]
        self._order = (-1, np.empty(0, np.int64))
        self.size = _crop_size(options.crop, inputs)
        if (pixels := options.batch_size * math.prod(self.size)) > MAX_PIXELS:
            raise InputError(
                f"a batch would hold {pixels:,} pixels, and the limit is {MAX_PIXELS:,}; "
                "lower --batch-size or --crop"
            )

    def batch(self, step: int) -> CropBatch:
        """Images `(B, C, *size)` float32, stored channels-last, and labels `(B, *size)` int64."""
        rng = np.random.default_rng([self._options.seed, _CROPS, step])
        augmenter = Augmenter(self._options, self.size, rng)
        count = self._options.batch_size
        crops = [self._crop(step * count + slot, augmenter, rng) for slot in range(count)]
        images, labels = (torch.from_numpy(np.stack(arrays)) for arrays in zip(*crops, strict=True))
        return images.movedim(-1, 1), labels.long()

    def batches(self, steps: range, workers: int) -> Generator[CropBatch, None, None]:
        """The batches of `steps` in order, prepared ahead by `workers` threads."""
        if not workers:
            yield from map(self.batch, steps)
            return
        with closing(prefetched(self.batch, steps, workers, threads=workers)) as batches:
            for _, batch in batches:
                yield batch.result()

    def _crop(
        self, turn: int, augmenter: Augmenter, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        anchor, count = None, len(self._anchors)
        balanced = rng.random() < self._options.balanced_crops
        if balanced or self._shares is not None:
            rows = self._anchors[rng.integers(count) if balanced else rng.choice(count, p=self._shares)]
            index, *anchor = rows[rng.integers(len(rows))].tolist()
        else:
            index = self._image_at(turn)
        shape, extent = self._inputs.shapes[index], augmenter.draw_extent()
        window, padding = [], []
        for axis, size in enumerate(shape):
            # A 2D network gets one slice along a volume's last axis.
            side = extent[axis] if axis < len(extent) else 1
            if anchor is None or side >= size:
                start = int(rng.integers(min(0, size - side), max(0, size - side), endpoint=True))
            else:
                start = int(np.clip(anchor[axis] - rng.integers(side), 0, size - side))
            window.append(slice(max(0, start), min(size, start + side)))
            padding.append((max(0, -start), max(0, start + side - size)))
        patch = self._inputs.read(index, tuple(window))
        padding = padding[: len(extent)]
        image = np.pad(augmenter.relight(patch.pixels, patch.valid), [*padding, (0, 0)])
        return augmenter.warp(image, np.pad(patch.labels, padding, constant_values=VOID))

    def _image_at(self, turn: int) -> int:
        epoch, place = divmod(turn, len(self._inputs.shapes))
        known, order = self._order
        if known != epoch:
            rng = np.random.default_rng([self._options.seed, _ORDER, epoch])
            order = rng.permutation(len(self._inputs.shapes))
            self._order = (epoch, order)
        return int(order[place])


def _crop_size(given: tuple[int, ...], inputs: NetworkInputs) -> tuple[int, ...]:
    dims = inputs.dims
    if len(given) not in (0, 1, dims):
        raise InputError(f"the network is {dims}D, so --crop takes one side or {dims}; got {len(given)}")
    if given:
        return given * (dims // len(given))
    # Padding beyond the largest image is wasted work, but batch norm needs more than one deepest pixel.
    least = 2 * SIZE_MULTIPLE if dims == 2 else SIZE_MULTIPLE
    largest = np.max(inputs.shapes, axis=0)[:dims].tolist()
    fitted = [math.ceil(size / SIZE_MULTIPLE) * SIZE_MULTIPLE for size in largest]
    return tuple(min(max(size, least), _DEFAULT_CROP[dims]) for size in fitted)
