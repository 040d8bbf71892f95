"""An image together with its saved outputs, as an input of the loop."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from seg_uncertainty.core.classes import VOID, ClassTable
from seg_uncertainty.core.errors import InputError, LeftOut, warn
from seg_uncertainty.core.input_spec import InputSpec
from seg_uncertainty.core.prediction import Block
from seg_uncertainty.core.windows import Window
from seg_uncertainty.data.inputs import OpenItem
from seg_uncertainty.data.items import Item, SavedFile
from seg_uncertainty.data.masks import MaskDecoder
from seg_uncertainty.data.saved.arrays import channels_in, open_saved
from seg_uncertainty.data.saved.labels import as_mask
from seg_uncertainty.data.saved.values import to_probabilities

Reader = Callable[[Window], Tensor]


@dataclass(frozen=True)
class SavedOutputs:
    """The images that have saved outputs, and how those are read.

    Attributes:
        labels: Decodes them, if they are labels.
        stated: Whether the user said if they are logits or probabilities.
    """

    items: list[Item]
    classes: ClassTable
    labels: MaskDecoder | None = None
    stated: bool = False


class OpenSaved(OpenItem):
    """`source` is the image, and `read` gives each folder's probabilities in turn: `(1, T·K, *window)`."""

    def __init__(self, item: Item, outputs: SavedOutputs, decoder: MaskDecoder | None) -> None:
        self._outputs = outputs
        channels = sum(len(problem.classes) for problem in outputs.classes.problems) * len(item.saved)
        super().__init__(item, InputSpec(in_channels=channels), decoder)

    def fed(self, window: Window) -> Tensor:
        return self.picture(window)

    def no_data(self, block: Block) -> Tensor:
        """Saved outputs may also lack pixels that the image has. Those count as wrong."""
        void = block.prediction.labels == VOID
        if void.any():
            void &= torch.from_numpy(self._blank(block.window)).to(void.device)
        return void

    def _open_more(self, files: ExitStack) -> None:
        if fault := next((saved.fault for saved in self.item.saved if saved.fault), None):
            raise InputError(fault)
        reader = self._labels_of if self._outputs.labels else self._probabilities_of
        self._readers = [reader(saved, files) for saved in self.item.saved]
        files.callback(self._readers.clear)

    def _read(self, window: Window) -> Tensor:
        blank = self._blank(window)
        folders = [read(window) for read in self._readers]
        for saved, probs in zip(self.item.saved, folders, strict=True):
            if (probs[0].isnan().numpy() & ~blank).any():
                self._warn_of_gaps(saved)
        probs = torch.cat(folders) if len(folders) > 1 else folders[0]
        if blank.any():
            probs.masked_fill_(torch.from_numpy(blank), torch.nan)
        return probs[None]

    def _blank(self, window: Window) -> np.ndarray:
        """Where the image has no data, or is glass."""
        pixels, valid = self.source.read(window)
        blank = np.zeros(pixels.shape[:-1], bool) if valid is None else ~valid
        glass = self.source.glass(window)
        return blank if glass is None else blank | glass

    def _warn_of_gaps(self, saved: SavedFile) -> None:
        gaps = "void" if self._outputs.labels else "NaN, no data or 0 for every class"
        text = f"{saved.path} has pixels with no prediction ({gaps})"
        if self.item.mask:
            warn(f"{text}; where the mask is not void, they count as wrong")
        else:
            warn(LeftOut(f"{text}; they are left out of the maps and estimates"))

    def _probabilities_of(self, saved: SavedFile, files: ExitStack) -> Reader:
        array = files.enter_context(closing(open_saved(saved.path, self.source)))
        image = self.source
        channels = channels_in(array.shape, self.shape, saved.axes)
        if channels is None or max(2, channels) != len(self._outputs.classes):
            raise InputError(f"{saved.path} changed during the run; run it again")

        problems = len(self._outputs.classes.problems)

        def read(window: Window) -> Tensor:
            values = array.read(window, image.shape, saved.axes)
            convert = partial(
                to_probabilities,
                kind=saved.values,
                top=saved.top,
                path=saved.path,
                stated=self._outputs.stated,
            )
            probs = [convert(own) for own in np.split(values, problems)]
            return torch.cat(probs) if problems > 1 else probs[0]

        return read

    def _labels_of(self, saved: SavedFile, files: ExitStack) -> Reader:
        assert self._outputs.labels is not None
        mask = files.enter_context(self._outputs.labels.open_for(as_mask(self.item, saved), self.source))
        problems = self._outputs.classes.problems
        classes = np.arange(len(problems[0].classes)).reshape(-1, *[1] * len(self.shape))

        def read(window: Window) -> Tensor:
            labels = mask.read(window)
            one_hot = np.concatenate([problem.labels(labels) == classes for problem in problems])
            return torch.from_numpy(np.where(labels == VOID, np.float32("nan"), one_hot))

        return read
