"""What every annotation format provides: the names of its classes, and where each lies on an image."""

import json
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

import numpy as np

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.limits import MAX_ANNOTATION_BYTES
from seg_uncertainty.core.windows import Window
from seg_uncertainty.data.formats.source import ImageSource

# Names with a meaning of their own.
IGNORE = "__ignore__"  # void
FOREGROUND = "foreground"  # the one class of a file that names none
DOUBTFUL = "doubtful region"  # a mark for people, which is passed over
LABELLED = "labelled area"  # in a map layer that has any, all outside them is void
QUPATH_NAMES = {"Ignore*": IGNORE, "Region*": LABELLED}
# A class may have one of those names too. An export then tells the class and the marks apart by these.
_CLASS_SUFFIX = " (class)"
_OTHER_MARK = f"{DOUBTFUL} (mark)"
_TAKEN = {name.casefold() for name in (IGNORE, DOUBTFUL, LABELLED, *QUPATH_NAMES)}
# The property in which an exported shape describes itself, so that an edit shows.
AS_EXPORTED = "as_exported"


def exported_name(name: str) -> str:
    """What a class is called in an annotation file."""
    return name + _CLASS_SUFFIX if name.casefold() in _TAKEN else name


def class_name(name: str) -> str:
    """The reverse of `exported_name`."""
    bare = name.removesuffix(_CLASS_SUFFIX)
    return bare if bare.casefold() in _TAKEN else name


def mark_name(classes: Iterable[str]) -> str:
    """What the marks are called beside these classes."""
    return _OTHER_MARK if DOUBTFUL in (class_name(name).casefold() for name in classes) else DOUBTFUL


def is_mark(name: str, classes: Iterable[str] = ()) -> bool:
    return name.casefold() in (_OTHER_MARK, mark_name(classes))


class Layer(NamedTuple):
    """The pixels that are `inside` something of the class `name`, in the part `at` of a window or in all.

    A layer that is `contested` by two names is void only because edited shapes of both claim it.
    """

    name: str
    inside: np.ndarray
    at: Window = ()
    contested: tuple[str, ...] = ()


# What lies in a window, from the bottom up. A name may come any number of times.
Layers = Callable[[Window], Iterable[Layer]]


@dataclass(frozen=True)
class UnidentifiedFile:
    """A file that each format is asked about in turn. They share one reading of its JSON."""

    path: Path
    class_property: str | None = None

    @cached_property
    def json(self) -> Any:
        with self.path.open("rb") as file:
            try:
                return json.loads(read_limited(file, self.path))
            except UnicodeDecodeError:
                raise InputError(f"{self.path} is not UTF-8 text; save it as that") from None

    def has_keys(self, *keys: str) -> bool:
        return isinstance(self.json, dict) and all(key in self.json for key in keys)


class AnnotationFile:
    """Masks that have meaning only beside their images, such as polygons.

    A format sets `title` and `extensions`, gives `names`, and writes `layers`. Opened files are cached and
    shared between threads, so one holds no pixels and no open handle.

    Attributes:
        names: Its classes, in its own order.
        entries: The paths of the images that it lists. None for a file that pairs as a mask does.
        placed: Whether it can tell which images it `covers`. It is asked where no name pairs.
        refers: Whether it names the image that it `covers`. It is then asked though other files pair by name.
        renames: Whether its tool turns the spaces in an image's name into _, and drops brackets and the like.
        ordered: Whether a layer hides those before it. If not, two classes on one pixel are a fault.
        of_segments: Whether it holds a scan's segments, around which the first class is the background.
        maybe_unfinished: The entries without shapes, if its tool also lists images that nobody has opened.
        sidecars: The other files that its meaning depends on.
        boxes: The names of objects that have only a box, which is filled.
        lines: The names of lines. They have no width, so they are not drawn.
        remarks: What the user should know of how it is read. Each becomes one warning for the data set.
    """

    title = ""
    extensions: tuple[str, ...] = ()
    names: tuple[str, ...]
    entries: Collection[str] | None = None
    placed = refers = renames = False
    ordered = True
    of_segments = False
    maybe_unfinished: Collection[str] = ()
    sidecars: tuple[Path, ...] = ()

    def __init__(self, path: Path) -> None:
        self.path = path
        self.boxes: set[str] = set()
        self.lines: set[str] = set()
        self.remarks: set[str] = set()

    @classmethod
    def claims(cls, path: Path) -> bool:
        """Whether to try `open`. What is claimed is neither an image nor a mask of pixels."""
        return path.name.lower().endswith(cls.extensions)

    @classmethod
    def open(cls, file: UnidentifiedFile) -> Self | None:
        """None for a file of another format."""
        return cls(file.path)

    def names_in(self, entry: str) -> Collection[str]:
        """Those of `names` that are drawn on this entry's image."""
        return self.names

    def without(self, names: Collection[str]) -> Self:
        """The same, but free to leave out the layers of these names."""
        return self

    def covers(self, image: ImageSource) -> bool:
        raise NotImplementedError

    def layers(self, image: ImageSource, entry: str) -> Layers:
        """On the grid of `image`. The entry is "" where there are no `entries`."""
        raise NotImplementedError


def read_limited(file: IO[bytes], path: Path) -> bytes:
    """In pieces, since one read sets aside all that it is allowed."""
    data = bytearray()
    while piece := file.read(2**20):
        data += piece
        check_size(len(data), path)
    return bytes(data)


def check_size(size: int, path: Path) -> None:
    if size > MAX_ANNOTATION_BYTES:
        raise InputError(
            f"{path} is above the limit of {MAX_ANNOTATION_BYTES >> 20} MiB for annotations; export it in "
            "parts, and give their folder"
        )
