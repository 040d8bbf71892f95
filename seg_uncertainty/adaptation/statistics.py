"""New batch-norm statistics, for images that look unlike those of training.

Fog, darkness or another scanner can upset a network so much that its labels teach nothing. New statistics
undo most of that, and need no labels. They can also do harm, because they take in how common each class is
in the images, so `renewal` tries them before they are used.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from seg_uncertainty.core.console import waiting
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.options.sampling import USUAL_SIZE_MULTIPLE
from seg_uncertainty.core.resize_rule import fixed_sides
from seg_uncertainty.core.windows import evenly_spaced
from seg_uncertainty.data.items import Item
from seg_uncertainty.inference.crops import CropReader
from seg_uncertainty.models.batch_norm import batch_norms, renew_statistics
from seg_uncertainty.pipeline.pipeline import Pipeline
from seg_uncertainty.sampling.padding import crop_to, pad_to

# As `renew_statistics` measures it.
LEAST_SHIFT = 0.5
_CROPS, _BATCH_SIZE = 32, 8
_SIDE = {2: 256, 3: 64}


def renew_batch_norm(pipeline: Pipeline, items: Sequence[Item], tile: tuple[int, ...], seed: int) -> float:
    """Give the pipeline's network the statistics of these images, and return how far they moved."""
    model = pipeline.source.members[0].model
    if not batch_norms(model):
        return 0.0
    reader = _reader(pipeline, tile, seed)
    with waiting("measuring the images"):
        crops = list(_crops(pipeline, items, reader))
        # Neighbours are alike, so each batch takes crops from all over the folder.
        count = max(1, len(crops) // _BATCH_SIZE)
        batches = [_stacked(crops[first::count], reader.sides) for first in range(count) if crops]
        return renew_statistics(model, (batch.to(pipeline.device) for batch in batches))


def crops_of(pipeline: Pipeline, items: Sequence[Item], tile: tuple[int, ...], seed: int) -> list[Tensor]:
    """Those that `renew_batch_norm` measures."""
    return list(_crops(pipeline, items, _reader(pipeline, tile, seed)))


def _reader(pipeline: Pipeline, tile: tuple[int, ...], seed: int) -> CropReader:
    dims = pipeline.source.predictor.dims
    resize = pipeline.source.spec.resize or None
    return CropReader(dims, tile or fixed_sides(resize) or (_SIDE[dims],), resize, seed)


def _crops(pipeline: Pipeline, items: Sequence[Item], reader: CropReader) -> Iterator[Tensor]:
    chosen = evenly_spaced(items, _CROPS)
    for item in chosen:
        # A file that fails is reported by the teacher.
        with suppress(InputError, MemoryError), closing(pipeline.open(item)) as image:
            yield from islice(reader.with_data(image, reader.windows(image)), _CROPS // len(chosen))


def _stacked(crops: Sequence[Tensor], sides: Sequence[int]) -> Tensor:
    """Those of small images are cut to one size that a network takes. Padding would enter the statistics."""
    least = np.min([crop.shape[2:] for crop in crops], axis=0)
    whole_multiples = np.maximum(least // USUAL_SIZE_MULTIPLE, 1) * USUAL_SIZE_MULTIPLE
    size = np.where(least == sides, least, whole_multiples).tolist()
    batch = torch.cat([pad_to(crop_to(crop, size), size) for crop in crops])
    # Batch norm refuses a single value, which is all that pooling leaves of one crop.
    return batch if len(batch) > 1 else torch.cat([batch, batch])
