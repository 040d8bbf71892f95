"""The overlays of a video's frames, joined into a video again."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from seg_uncertainty.core.atomic import atomic_path
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.data.formats.video import contents_of, is_frame
from seg_uncertainty.data.items import Item
from seg_uncertainty.results.folder import ResultFolder

# Players cope badly with other rates.
_SLOWEST, _FASTEST = 1, 240


def overlay_rates(items: Iterable[Item]) -> dict[str, float]:
    """For each video, by the folder in its frames' names: the frames per second that keep its pace."""
    frames = defaultdict(list)
    for item in items:
        if is_frame(item.image):
            frames[item.name.rpartition("/")[0], item.image.parent].append(int(item.image.name))
    rates = {}
    for (name, video), numbers in frames.items():
        step = float(np.median(np.diff(sorted(numbers)))) if len(numbers) > 1 else 1
        rates[name] = round(min(max(_SLOWEST, contents_of(video).rate / step), _FASTEST), 2)
    return rates


def write_overlay_videos(
    folder: ResultFolder, rates: Mapping[str, float], names: Iterable[str]
) -> list[Path]:
    """One for each video in `rates`, of those among the inputs' `names` that are its frames."""
    frames = defaultdict(list)
    for name in names:
        video, _, number = name.rpartition("/")
        if video in rates and number.isdecimal() and folder.overlay(name).is_file():
            frames[video].append((int(number), name))
    for video, own in frames.items():
        _write(folder.overlay_video(video), [folder.overlay(name) for _, name in sorted(own)], rates[video])
    return list(map(folder.overlay_video, frames))


def _write(path: Path, overlays: Sequence[Path], rate: float) -> None:
    with Image.open(overlays[0]) as first:
        size = first.width + first.width % 2, first.height + first.height % 2  # the codec needs even sides
    with atomic_path(path) as partial:
        writer = cv2.VideoWriter(str(partial.absolute()), cv2.VideoWriter.fourcc(*"mp4v"), rate, size)
        try:
            for overlay in overlays:
                with Image.open(overlay) as picture:
                    frame = np.asarray(picture.convert("RGB").crop((0, 0, *size)))
                writer.write(cv2.cvtColor(frame, cv2.COLOR_RGB2BGR))
        finally:
            writer.release()
        # The writer reports no failure.
        if cv2.VideoCapture(str(partial.absolute())).get(cv2.CAP_PROP_FRAME_COUNT) != len(overlays):
            raise InputError(f"{path} could not be written; free some disk space, and run the command again")
