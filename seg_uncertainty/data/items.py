"""One input, with all the files that belong to it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.data.annotations import Annotation
from seg_uncertainty.data.formats import ImageSource, open_channels, open_image


class SavedFile(NamedTuple):
    """What a model saved for an image: the order of its `axes` and what its `values` are, or its `fault`.

    `top` is the value of certainty in a file of one channel. Labels that are shapes have an `annotation`.
    """

    path: Path
    axes: str = ""
    values: str = ""
    top: float = 1
    fault: str | None = None
    annotation: Annotation | None = None

    @property
    def files(self) -> tuple[Path, ...]:
        return self.annotation.paths if self.annotation else (self.path,)


@dataclass(frozen=True, slots=True)
class Item:
    """An image, its mask if any, and the posix path that its results are named by.

    Where each channel has a file of its own, `image` is the first and `channel_files` are the others.
    Where saved outputs stand in for a network, `saved` has one for each folder.
    Where the mask is a file of shapes, `annotation` says where in it they are.
    `numbered` is the option `--channel-files`, and the other fields are the options of their names.
    """

    name: str
    image: Path
    mask: Path | None = None
    channel_files: tuple[Path, ...] = ()
    no_data: float | None = None
    mpp: float | None = None
    saved: tuple[SavedFile, ...] = ()
    bands: tuple[int, ...] = ()
    annotation: Annotation | None = None
    stored_values: bool | None = None
    keep_fill_values: bool | None = None
    keep_glass: bool | None = None
    numbered: Literal["auto", "join", "separate"] = "auto"

    @property
    def files(self) -> tuple[Path, ...]:
        return (self.image, *self.channel_files)

    @property
    def mask_files(self) -> tuple[Path, ...]:
        if self.annotation:
            return self.annotation.paths
        return (self.mask,) if self.mask else ()

    @property
    def saved_files(self) -> tuple[Path, ...]:
        return tuple(path for saved in self.saved for path in saved.files)

    @property
    def paths(self) -> tuple[Path, ...]:
        """Every file that its results are made from."""
        return (*self.files, *self.mask_files, *self.saved_files)

    def open(self) -> ImageSource:
        source = self._source()
        source.read_as_image(
            self.no_data, finds_fills=not self.keep_fill_values, scaled=not self.stored_values
        )
        source.bands, source.keeps_glass = self.bands, bool(self.keep_glass)
        if max(self.bands, default=1) > source.channels:
            source.close()
            raise InputError(
                f"{self.image} has no band {max(self.bands)}, only {source.channels}; see --bands"
            )
        return source

    def _source(self) -> ImageSource:
        if self.channel_files:
            return open_channels(self.files, self.mpp)
        return open_image(self.image, mpp=self.mpp)
