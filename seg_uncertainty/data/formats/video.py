"""A video's frames, each as a picture with a path of its own, such as `clip.mp4/000120`."""

import os
import re
import subprocess
import sys
import threading
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import cv2
import numpy as np

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.data.formats.source import ImageSource, Pixels

VIDEO_EXTENSIONS = (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".wmv", ".mpg", ".mpeg", ".mts")
# In place of a number, it stands for all that follows the damage in a video, and fails to open.
_REST = "rest"
_FFMPEG_LINE = re.compile(r"(?:\[[^]]* @ [^]]*\] )+(.*)")
# It also complains of sound files, such as those of webcams.
_DAMAGE = re.compile(r"while decoding|at mb|damaged|corrupt|ebml|partial file|prematurely|invalid nal", re.I)
# The threads that read ahead may ask out of turn, and each may need a decoder that is not past its frame.
_DECODERS = 5

Version = tuple[int, int, int]


def is_video(path: Path) -> bool:
    return path.name.lower().endswith(VIDEO_EXTENSIONS) and os.path.isfile(path)


def is_frame_name(name: str) -> bool:
    """Whether a posix path has the form of a frame's."""
    video, _, number = name.rpartition("/")
    return video.lower().endswith(VIDEO_EXTENSIONS) and (number.isdecimal() or number == _REST)


def is_frame(path: Path) -> bool:
    return is_frame_name(path.as_posix()) and os.path.isfile(path.parent)


def frame_names(video: Path, every: int) -> list[str]:
    """Of every so many frames, counted from 0, up to any damage."""
    contents = contents_of(video)
    names = [f"{index:06}" for index in range(0, contents.frames, every)]
    return [*names, _REST] if contents.damage else names


@dataclass(frozen=True)
class Contents:
    """The `frames` that are sound, how many of them play in a second, and what is wrong after them."""

    frames: int
    rate: float
    damage: str | None


def contents_of(video: Path) -> Contents:
    """A header's count of frames is only an estimate, so this decodes the video once."""
    return _contents(video, _version(video))


@lru_cache(1024)
def _contents(video: Path, version: Version) -> Contents:
    program = Path(__file__).with_name("video_check.py")
    command = [sys.executable, "-P", str(program), os.path.abspath(video)]
    plain = {name: value for name, value in os.environ.items() if not name.startswith("OPENCV_FFMPEG_")}
    declared, rate, frames = 0.0, 0.0, 0
    complaints: dict[str, int] = {}  # each with the frames before it
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=plain, text=True, errors="replace"
    ) as process:
        for line in process.stdout or ():
            if line == "frame\n":
                frames += 1
            elif line.startswith("declared "):
                declared, rate = map(float, line.split()[1:])
            elif said := _FFMPEG_LINE.match(line):
                complaints.setdefault(said[1][:100], frames)
    # What is said before the first frame is a quirk of the whole file, or comes from reading ahead.
    later = {text: before for text, before in complaints.items() if before}
    damage = next(filter(_DAMAGE.search, complaints), None)
    if process.returncode:
        damage = damage or "the decoder failed"
    elif not frames:
        damage = damage or "it has no frame that OpenCV can decode"
    elif frames < declared:  # that alone proves nothing: a trimmed video declares too many
        damage = damage or next(iter(later), None)
    return Contents(min(later.values(), default=frames) if damage else frames, rate, damage)


def damage_error(video: Path) -> InputError:
    contents = contents_of(video)
    if not contents.frames:
        return InputError(
            f"{video} is damaged, or is no video that we can read ({contents.damage}); copy it again, or "
            "convert it to H.264 in an .mp4"
        )
    return InputError(
        f"the video {video} is damaged from frame {contents.frames:,} on ({contents.damage}), and only the "
        "frames before that are used; copy it again, or convert it to a new file"
    )


def _version(video: Path) -> Version:
    status = video.stat()
    return status.st_ino, status.st_size, status.st_ctime_ns


class _Decoder:
    """Goes through a video from its start. Seeking would miss the frame in many files."""

    def __init__(self, video: str, version: Version) -> None:
        self.video, self.version, self.index = video, version, -1
        # More threads would decode past the sound frames, and hold more memory.
        self._capture = cv2.VideoCapture(video, cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1])
        self._capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)

    def frame(self, index: int) -> np.ndarray | None:
        """Upright, in BGR. It must not lie before the last one."""
        while self.index < index:
            if not self._capture.grab():
                return None
            self.index += 1
        return self._capture.retrieve()[1]


_decoders: list[_Decoder] = []  # the last one used is last
_decoding = threading.Lock()


def _read_frame(path: Path) -> np.ndarray:
    video, index = os.path.abspath(path.parent), int(path.name)
    version = _version(path.parent)
    with _decoding:
        own = [each for each in _decoders if (each.video, each.version) == (video, version)]
        decoder = max((each for each in own if each.index <= index), key=lambda d: d.index, default=None)
        if decoder is None:
            decoder = _Decoder(video, version)
        else:
            _decoders.remove(decoder)
        frame = decoder.frame(index)
        if frame is None:
            raise InputError(f"frame {index:,} of the video {path.parent} is missing or damaged")
        _decoders.append(decoder)
        del _decoders[:-_DECODERS]
    return cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)


class VideoFrame(ImageSource):
    """One frame, in RGB, turned as the video declares."""

    lossy = True

    @classmethod
    def open(cls, path: Path, mask: bool) -> ImageSource | None:
        if is_video(path):
            raise InputError(f"{path} is a video, which only --images takes; save its frames as pictures")
        return cls(path, mask=mask) if is_frame(path) else None

    @classmethod
    def files(cls, path: Path) -> list[Path]:
        return [path.parent] if is_frame(path) else []

    def __init__(self, path: Path, *, mask: bool = False) -> None:
        super().__init__(path, mask=mask)
        if path.name == _REST:
            raise damage_error(path.parent)
        pixels = _read_frame(path)
        self.shape, self.channels, self.dtype = pixels.shape[:2], 3, pixels.dtype
        self.check_size()
        self._whole = pixels, None

    def _decode(self) -> Pixels:
        return _read_frame(self.path), None
