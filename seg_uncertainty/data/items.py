"""One input, with all the files that belong to it."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple, Self

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.input_spec import InputSpec, stated_voids
from seg_uncertainty.data.annotations import Annotation
from seg_uncertainty.data.formats import ImageSource, open_channels, open_image


def check_tissue(source: ImageSource) -> None:
    """Very pale tissue could look like glass, and would then be left out whole."""
    if source.is_all_glass():
        raise InputError(
            f"no tissue is found in {source.path}: all of it looks like empty glass; give "
            "--keep-glass to map pale tissue, or remove the slide"
        )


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

    def read_for(self, spec: InputSpec) -> Self:
        """With the network's way of reading files, wherever the user gave none."""
        stored_values = spec.stored_values if self.stored_values is None else self.stored_values
        return replace(self, stored_values=stored_values, **spec.voids | stated_voids(self))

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
