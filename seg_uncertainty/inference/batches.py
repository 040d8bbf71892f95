"""Checking the tensors that a caller gives, and turning a loader's masks into targets."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from seg_uncertainty.core.classes import VOID
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.prediction import Block
from seg_uncertainty.core.windows import Window, part_of

_FOREGROUND_255 = (
    "the two-class masks hold 255 and never 1, so 255 is probably the foreground; divide the masks by 255. "
    "If 255 is really void, replace it with -1 and pass ignore_index=-1"
)


def checked_images(images: Any) -> Tensor:
    """As a plain tensor: a subclass, such as MONAI's, would follow every operation."""
    if not isinstance(images, Tensor) or not images.is_floating_point():
        found = images.dtype if isinstance(images, Tensor) else type(images).__name__
        raise InputError(f"images must be a float tensor, normalised as in training; got {found}")
    if images.ndim not in (4, 5) or not images.numel():
        raise InputError(
            "images must have the shape (B, C, H, W) or (B, C, D, H, W), with no empty axis; "
            f"got {tuple(images.shape)}. For one image, use images[None]"
        )
    return images.as_subclass(Tensor)


class Batch:
    """A loader's batch, as an input of the loop. `labels` gives its targets for a number of classes."""

    picture = None

    def __init__(self, images: Tensor, labels: Callable[[int], Tensor]) -> None:
        self.shape, self._images, self._labels = tuple(images.shape[2:]), images, labels

    def read(self, window: Window) -> Tensor:
        return part_of(self._images, window)

    def target(self, window: Window, classes: int) -> Tensor:
        return part_of(self._labels(classes), window)

    def no_data(self, block: Block) -> Tensor:
        return block.prediction.labels == VOID


class LabelledBatches:
    """One pass over `(images, masks)` batches. What only the whole set can show is checked at its end."""

    def __init__(self, loader: Iterable[Any], ignore_index: int | None) -> None:
        if ignore_index is not None and not isinstance(ignore_index, Integral):
            raise InputError(f"ignore_index must be a whole number or None; got {ignore_index!r}")
        if not (isinstance(loader, Iterable) or hasattr(loader, "__getitem__")):
            raise InputError(f"the loader must yield (images, masks) batches; got a {type(loader).__name__}")
        self._loader, self._ignore = loader, ignore_index
        self._count = 0
        self._saw_one = self._saw_255 = False

    def __iter__(self) -> Iterator[Batch]:
        for batch in self._loader:
            if not isinstance(batch, Sequence) or len(batch) < 2:
                raise InputError(
                    f"the loader must yield (images, masks) pairs; batch {self._count} is a "
                    f"{type(batch).__name__} that is not one"
                )
            images = checked_images(batch[0])
            masks = self._labels(batch[1], images.shape[:1] + images.shape[2:])
            yield Batch(images, partial(self._target, masks))
            self._count += 1
        if not self._count:
            raise InputError("the loader is empty; it must yield at least one (images, masks) batch")
        if self._saw_255 and not self._saw_one:
            raise InputError(_FOREGROUND_255)

    def _target(self, masks: Tensor, num_classes: int) -> Tensor:
        """Channel indices, with VOID for the ignored label."""
        void = torch.zeros_like(masks, dtype=torch.bool) if self._ignore is None else masks == self._ignore
        stray = masks[~void & ((masks < 0) | (masks >= num_classes))].unique().tolist()
        if num_classes == 2:
            self._saw_one |= bool((masks == 1).any())
            self._saw_255 |= bool((masks == 255).any())
            if stray == [255] and not self._saw_one:
                raise InputError(_FOREGROUND_255)
        if stray:
            raise InputError(
                f"the masks of batch {self._count} hold {', '.join(map(str, stray[:8]))}, but the network's "
                f"classes are 0 to {num_classes - 1} and ignore_index is {self._ignore}; "
                "remap the labels, or pass the void label as ignore_index"
            )
        return masks.masked_fill(void, VOID)

    def _labels(self, given: Any, shape: torch.Size) -> Tensor:
        try:
            masks = given.as_subclass(Tensor) if isinstance(given, Tensor) else torch.as_tensor(given)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"the masks of batch {self._count} are not a tensor: {error}") from error
        if masks.shape not in (shape, (shape[0], 1, *shape[1:])):
            raise InputError(
                f"the masks of batch {self._count} have the shape {tuple(masks.shape)}; its images need "
                f"{tuple(shape)}, with one class index for each pixel"
            )
        if masks.is_floating_point() and bool((masks.frac() != 0).any()):
            raise InputError(
                f"the masks of batch {self._count} hold values that are not whole numbers; "
                "resize masks by nearest neighbour, and do not normalise them"
            )
        return masks.reshape(shape).long()
