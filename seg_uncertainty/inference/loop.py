"""The one loop over inputs, for the commands and `EpistemicEvaluator` alike."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from itertools import groupby, islice
from operator import itemgetter
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from seg_uncertainty.core.classes import VOID
from seg_uncertainty.core.errors import SegUncertaintyError
from seg_uncertainty.core.limits import AUTO_TILE_PIXELS
from seg_uncertainty.core.prediction import Block, map_tensors
from seg_uncertainty.core.windows import Window, whole
from seg_uncertainty.inference.predictor import AsOneBlock, Images, Predictor

# Whatever goes wrong with a batch is found again, under its own name, when its inputs run singly.
_FAULTS = (SegUncertaintyError, RuntimeError, MemoryError)


class Input(Protocol):
    """An open file or a batch of tensors. All but `target` is as in `Images`."""

    shape: tuple[int, ...]

    @property
    def resampled(self) -> tuple[int, ...] | None: ...

    @property
    def picture(self) -> Callable[[Window], Tensor] | None: ...

    def read(self, window: Window) -> Tensor: ...

    def target(self, window: Window, classes: int) -> Tensor | None:
        """The true labels `(B, *window)`, as channel indices or VOID; None without a mask."""

    def no_data(self, block: Block) -> Tensor:
        """Where the image itself has no data, so that no label is asked of the prediction."""


T = TypeVar("T", bound=Input)


def predict_each(
    predictor: Predictor,
    inputs: Iterable[T],
    consume: Callable[[T, Iterator[Block]], None],
    *,
    guard: Callable[[T], AbstractContextManager[object]] = nullcontext,
    together: int = 1,
) -> None:
    """Hand each input to `consume`, with its blocks, which are computed as it asks for them.

    A fault of one input is raised inside its `guard`. Up to `together` neighbours of one size share a batch.
    """
    for _, alike in groupby(inputs, lambda each: (each.shape, each.resampled)):
        for first in alike:
            group = [first, *islice(alike, _batch_size(predictor, first, together) - 1)]  # noqa: B031
            for each, blocks in zip(group, _blocks(predictor, group), strict=True):
                with guard(each):
                    consume(each, map(partial(_with_target, each), blocks))


def _batch_size(predictor: Predictor, first: Input, most: int) -> int:
    with suppress(*_FAULTS):
        if most > 1 and math.prod(first.shape) <= AUTO_TILE_PIXELS:
            return min(most, predictor.batch_size(first.read(whole(first.shape))))
    return 1


def _blocks(predictor: Predictor, group: list[T]) -> list[Iterable[Block]]:
    with suppress(*_FAULTS):
        if len(group) > 1:
            reads, pictures = zip(*((each.read, each.picture) for each in group), strict=True)
            images = Images(
                group[0].shape, _stacked(reads), pictures[0] and _stacked(pictures), group[0].resampled
            )
            [(window, batch, _)] = AsOneBlock(predictor).stream(images)
            step = len(batch.labels) // len(group)
            rows = (itemgetter(slice(start, start + step)) for start in range(0, len(batch.labels), step))
            return [[Block(window, map_tensors(batch, own))] for own in rows]
    return [predictor.stream(Images(each.shape, each.read, each.picture, each.resampled)) for each in group]


def _stacked(readers: Iterable[Callable[[Window], Tensor]]) -> Callable[[Window], Tensor]:
    return lambda window: torch.cat([read(window) for read in readers])


def _with_target(source: Input, block: Block) -> Block:
    target = source.target(block.window, block.prediction.probs.shape[1])
    if target is None:
        return block
    target = target.to(block.prediction.labels.device)
    return block._replace(target=target.masked_fill(source.no_data(block), VOID))
