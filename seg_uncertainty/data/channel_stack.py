"""One image whose channels lie in a file each, named as nnU-Net names them: `a_0000`, `a_0001` and on."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self, cast

import numpy as np

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.limits import MAX_CHANNEL_FILES
from seg_uncertainty.core.windows import Window
from seg_uncertainty.data.formats import open_image
from seg_uncertainty.data.formats.source import (
    ImageSource,
    Pixels,
    check_link,
    format_shape,
    shown_bands,
    without_fill,
)
from seg_uncertainty.data.listing import without_extension

_NUMBERED = re.compile(r".+_([0-9]{4})")


def channel_number(path: Path) -> int | None:
    match = _NUMBERED.fullmatch(without_extension(path.name))
    return int(match[1]) if match else None


def channel_file(path: Path, number: int) -> Path:
    """The file of another channel, beside a numbered one."""
    end = len(without_extension(path.name))
    return path.with_name(f"{path.name[: end - 4]}{number:04}{path.name[end:]}")


def numbered_cases(paths: Iterable[Path]) -> dict[Path, list[Path]]:
    """The files that differ only in their number, in order, under the path that `_0000` has or would have."""
    cases = defaultdict(list)
    for path in paths:
        if channel_number(path) is not None:
            cases[channel_file(path, 0)].append(path)
    ordered = {first: sorted(files) for first, files in cases.items()}
    return {first: files for first, files in ordered.items() if files_needed(files) <= MAX_CHANNEL_FILES}


def files_needed(files: Sequence[Path]) -> int:
    """How many files a case has, those missing before its last included."""
    return (channel_number(files[-1]) or 0) + 1


def open_channels(paths: Sequence[Path], mpp: float | None = None) -> ImageSource:
    for path in paths:
        check_link(path)
        if not os.path.exists(path):
            raise InputError(f"{path} is missing, and is a channel of {paths[0].name}; add it")
    with ExitStack() as files:
        parts = [files.enter_context(open_image(path, mpp=mpp)) for path in paths]
        for part in parts:
            _check_fit(part, parts[0])
        stack = cast(ImageSource, (_WindowedStack if parts[0].windowed else _Stack)(parts))
        if not stack.windowed:
            ImageSource._check_size(stack, "crop or resample it")
        files.pop_all()
    return stack


class _Stack:
    """Reads several files as one `ImageSource`. All but its pixels are the first file's, results included."""

    windowed = False

    def __init__(self, parts: Sequence[ImageSource]) -> None:
        self._parts, self.channels = parts, len(parts)
        self.dtype = np.result_type(*(part.dtype for part in parts))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._parts[0], name)

    def read(self, window: Window | None = None) -> Pixels:
        return self._joined([part.read(window) for part in self._parts])

    def _joined(self, parts: Sequence[Pixels]) -> Pixels:
        known = [valid for _, valid in parts if valid is not None]
        pixels = np.concatenate([pixels for pixels, _ in parts], axis=-1)
        return without_fill(pixels, np.logical_and.reduce(known) if known else None, self.fill)

    def blocks(self) -> Iterator[Window]:
        return ImageSource.blocks(cast(ImageSource, self))

    def close(self) -> None:
        for part in self._parts:
            part.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class _WindowedStack(_Stack):
    windowed = True

    def reduced(self, max_side: int) -> Pixels:
        return self._joined(
            [self._parts[band].reduced(max_side) for band in shown_bands(cast(ImageSource, self))]
        )


def _check_fit(part: ImageSource, first: ImageSource) -> None:
    if part.channels != 1:
        raise InputError(f"{part.path} is named as one channel, and has {part.channels}; save it as one")
    if part.shape != first.shape:
        sizes = f"{part.path} is {format_shape(part.shape)} and {first.path} {format_shape(first.shape)}"
        raise InputError(f"{sizes}; resample the channels of an image to one grid")
    if type(part.geometry) is not type(first.geometry) or (
        part.geometry and not first.geometry.matches(part.geometry, part.shape)
    ):
        raise InputError(
            f"the header of {part.path} places it elsewhere than {first.path}; resample the channels of an "
            "image to one grid"
        )
