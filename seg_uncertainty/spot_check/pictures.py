"""The questions page's pictures: for each point a crop at the source's resolution, and its surroundings."""

import base64
import io
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
from PIL import Image

from seg_uncertainty.core.console import progress_bar
from seg_uncertainty.core.display import display_range
from seg_uncertainty.core.errors import InputError, warn
from seg_uncertainty.core.windows import Window, whole, widened
from seg_uncertainty.data.answers import Question
from seg_uncertainty.data.formats.source import ImageSource, shown_bands
from seg_uncertainty.data.listing import some
from seg_uncertainty.drawing.flat_view import fit, resize
from seg_uncertainty.drawing.overlay import backdrop
from seg_uncertainty.results.reader import Results
from seg_uncertainty.results.records import ImageRecord

# In the source's pixels, on each side of the point. Only large inputs are cut for the surroundings.
_CLOSE_MARGIN, _WIDE_MARGIN = 64, 512
_WIDE_SIDE = 512
_NEIGHBOURING_SLICES = 3

Json = dict[str, Any]
# From a window to its 8-bit RGB pixels.
Reader = Callable[[Window], np.ndarray]


class QuestionPictures:
    """Draws the pictures. `views` says for each question which of them it shows, and where its pixel is."""

    def __init__(self, results: Results, questions: Sequence[Question]) -> None:
        self._results, self._questions = results, questions
        self._drawn = 0
        self.views: dict[str, Json] = {}

    def __iter__(self) -> Iterator[str]:
        """Each picture in Base64, one input at a time, so that memory does not grow."""
        by_name, lacking = defaultdict(list), []
        for question in self._questions:
            by_name[question.name].append(question)
        for name in progress_bar(by_name, desc="drawing pictures", unit="image"):
            record = self._results.record(name)
            with ExitStack() as stack:
                read = self._from_input(record, stack)
                if read is None:
                    lacking.append(name)
                    read = self._from_preview(record)
                if read is not None:
                    for picture in self._draw(record, read, by_name[name]):
                        self._drawn += 1
                        yield picture
        if lacking:
            warn(
                f"the page has reduced pictures, or none, of the images that have moved or changed: "
                f"{some(lacking)}; put them back, and run ask again"
            )

    def _from_input(self, record: ImageRecord, stack: ExitStack) -> Reader | None:
        if (item := self._results.find_input(record, trusting=True)) is None:
            return None
        source = stack.enter_context(item.open())
        if source.shape != record.shape:
            return None
        if source.windowed:
            return _window_reader(source)
        pixels, valid = source.read()
        if source.bands or len(source.shape) == 3:
            pixels = pixels[..., shown_bands(source)]
        return backdrop(pixels, valid, stretch=len(source.shape) == 3, limits=record.view.limits).__getitem__

    def _from_preview(self, record: ImageRecord) -> Reader | None:
        if record.kind != "picture":
            return None
        try:
            return resize(self._results.backdrop(record), (record.shape[1], record.shape[0])).__getitem__
        except InputError:
            return None

    def _draw(self, record: ImageRecord, read: Reader, questions: Sequence[Question]) -> Iterator[str]:
        shape, drawn = record.shape, dict[str, int]()
        for question in questions:
            pixel = tuple(slice(at, at + 1) for at in question.index)
            is_large = len(shape) == 2 and max(shape) > 4 * _WIDE_MARGIN
            wide = widened(pixel, _WIDE_MARGIN, shape) if is_large else (*whole(shape[:2]), *pixel[2:])
            if str(wide) not in drawn:
                drawn[str(wide)] = self._drawn
                [flat] = _flat(record, read(wide))
                yield _jpeg(resize(flat, fit((flat.shape[1], flat.shape[0]), _WIDE_SIDE)), quality=80)

            close = widened(pixel[:2], _CLOSE_MARGIN, shape[:2])
            close += widened(pixel[2:], _NEIGHBOURING_SLICES, shape[2:])
            slices = _flat(record, read(close))
            self.views[question.id] = {
                "wide": {"first": drawn[str(wide)], **_placing(record, wide, question)},
                "close": {"first": self._drawn, **_placing(record, close, question)},
                "slices": [close[2].start, close[2].stop] if len(shape) == 3 else None,
                "aspect": record.view.aspect,
            }
            yield from (_jpeg(flat, quality=92) for flat in slices)


def _window_reader(source: ImageSource) -> Reader:
    """All windows of an input share one range of brightness."""
    bands = shown_bands(source)
    low, high = np.zeros(()), np.full((), 255)
    if source.dtype != np.uint8:
        sample, valid = source.reduced(2 * _WIDE_SIDE)
        valid = np.ones(sample.shape[:2], bool) if valid is None else valid
        low, high = display_range(sample.astype(np.float32), valid, joint=source.channels == 3)

    def read(window: Window) -> np.ndarray:
        pixels, valid = source.read(window)
        stretched = (pixels[..., bands].astype(np.float32) - low) * (
            255 / np.where(high > low, high - low, 1)
        )
        return backdrop(np.nan_to_num(stretched).clip(0, 255).astype(np.uint8), valid)

    return read


def _flat(record: ImageRecord, pixels: np.ndarray) -> list[np.ndarray]:
    """A picture alone, or a volume's slices, turned as on the review page."""
    if len(record.shape) == 2:
        return [pixels]
    return [np.ascontiguousarray(each) for each in np.moveaxis(record.view.turned(pixels), 2, 0)]


def _placing(record: ImageRecord, window: Window, question: Question) -> Json:
    """The width and height of a window as it is drawn, and the column and row of the question's pixel."""
    size = [part.stop - part.start for part in window[:2]]
    at = [index - part.start for index, part in zip(question.index, window[:2], strict=False)]
    if len(window) == 2:
        return {"size": size[::-1], "at": at[::-1]}
    return {"size": size, "at": [at[0], at[1] if record.view.flipped else size[1] - 1 - at[1]]}


def _jpeg(pixels: np.ndarray, quality: int) -> str:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", quality=quality, subsampling=0)
    return base64.b64encode(file.getvalue()).decode()
