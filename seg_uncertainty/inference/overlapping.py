"""Overlapping classes as ordinary two-class problems that share each pass of the network.

A source gives each image a row for each class. Tiling and resizing take those rows as so many images.
Whatever must tell them apart, such as a calibration or a result folder, is given one class's rows here.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from operator import itemgetter

import torch

from seg_uncertainty.core.prediction import (
    Block,
    BlockConsumer,
    Prediction,
    from_tensors,
    map_tensors,
    tensors_of,
)
from seg_uncertainty.inference.predictor import Description, Images, Predictor, Wrapper


class EachClass(Wrapper):
    """Wraps each class's predictions on their own. `wrap` takes them, and the index of the class."""

    def __init__(self, inner: Predictor, count: int, wrap: Callable[[Predictor, int], Predictor]) -> None:
        super().__init__(inner)
        self._views = [_OneClass(inner, index) for index in range(count)]
        self._wrapped = [wrap(view, index) for index, view in enumerate(self._views)]

    def describe(self, example: Images) -> Description:
        return self._wrapped[0].describe(example)

    def stream(self, images: Images, context: int = 0) -> Iterator[Block]:
        shared = _SharedPass(self.inner, len(self._views))
        for view in self._views:
            view.shared = shared
        streams = [predictor.stream(images, context) for predictor in self._wrapped]
        for blocks in zip(*streams, strict=True):
            yield Block(blocks[0].window, _interleaved([block.prediction for block in blocks]))


class _SharedPass:
    """One stream of blocks for all classes. They advance together, so few blocks ever wait."""

    def __init__(self, source: Predictor, count: int) -> None:
        self._source = source
        self._blocks: Iterator[Block] | None = None
        self._waiting = [deque[Block]() for _ in range(count)]

    def of_class(self, index: int, images: Images, context: int) -> Iterator[Block]:
        if self._blocks is None:
            self._blocks = self._source.stream(images, context)
        waiting = self._waiting[index]
        while waiting or self._advance(self._blocks):
            yield waiting.popleft()

    def _advance(self, blocks: Iterator[Block]) -> bool:
        block = next(blocks, None)
        if block is None:
            return False
        for waiting, own in zip(self._waiting, _split(block, len(self._waiting)), strict=True):
            waiting.append(own)
        return True


class _OneClass(Wrapper):
    """One class's rows of the pass that `EachClass` has started."""

    shared: _SharedPass

    def __init__(self, inner: Predictor, index: int) -> None:
        super().__init__(inner)
        self._index = index

    def stream(self, images: Images, context: int = 0) -> Iterator[Block]:
        return self.shared.of_class(self._index, images, context)


def share_blocks(blocks: Iterable[Block], consumers: Sequence[AbstractContextManager[BlockConsumer]]) -> None:
    """Give each problem's rows to its own taker, block by block. A fault reaches them all."""
    with ExitStack() as stack:
        takes = [stack.enter_context(taker) for taker in consumers]
        for block in blocks:
            for take, own in zip(takes, _split(block, len(takes)), strict=True):
                take(own)
            # Otherwise the fields of every class would stay alive while the next tile is sampled.
            del block, own


def _split(block: Block, count: int) -> list[Block]:
    if count == 1:
        return [block]
    blocks = []
    for index in range(count):
        rows = itemgetter(slice(index, None, count))
        target = None if block.target is None else rows(block.target)
        blocks.append(Block(block.window, map_tensors(block.prediction, rows), target))
    return blocks


def _interleaved(predictions: Sequence[Prediction]) -> Prediction:
    each = [tensors_of(prediction) for prediction in predictions]
    stacked = {name: torch.stack([fields[name] for fields in each], dim=1) for name in each[0]}
    return from_tensors({name: values.flatten(0, 1) for name, values in stacked.items()})
