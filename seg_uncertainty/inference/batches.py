"""Checking the tensors that a caller gives, and turning a loader's masks into targets."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from numbers import Integral
from typing import Any

from torch import Tensor

from seg_uncertainty.core.classes import VOID
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.prediction import Block
from seg_uncertainty.core.windows import Window, part_of
from seg_uncertainty.metrics.metric import FOREGROUND_255, channel_target, mask_labels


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

    picture = resampled = None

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
            masks = mask_labels(
                batch[1], images.shape[:1] + images.shape[2:], f"the masks of batch {self._count}"
            )
            yield Batch(images, partial(self._target, masks))
            self._count += 1
        if not self._count:
            raise InputError("the loader is empty; it must yield at least one (images, masks) batch")
        if self._saw_255 and not self._saw_one:
            raise InputError(FOREGROUND_255)

    def _target(self, masks: Tensor, num_classes: int) -> Tensor:
        if num_classes == 2:
            self._saw_one |= bool((masks == 1).any())
            self._saw_255 |= bool((masks == 255).any())
        return channel_target(masks, num_classes, self._ignore, f"the masks of batch {self._count}")
