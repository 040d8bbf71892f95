"""Noticing scans whose axes are stored otherwise than those that a network was trained on."""

from collections.abc import Sequence
from pathlib import Path

from seg_uncertainty.core.errors import warn
from seg_uncertainty.data.formats import ImageSource


class Orientations:
    """Warns once of each orientation that is not among the `usual` ones, or else that of the first scan."""

    def __init__(self, usual: Sequence[str] = ()) -> None:
        self._usual, self._first = tuple(usual), dict[str, Path]()

    @property
    def seen(self) -> tuple[str, ...]:
        return tuple(self._first)

    def check(self, source: ImageSource) -> None:
        if (codes := source.axis_codes) is None or codes in self._first:
            return
        self._first[codes], self._usual = source.path, self._usual or (codes,)
        if codes not in self._usual:
            warn(
                f"{source.path} is stored in the orientation {codes}, unlike the training scans in "
                f"{' or '.join(self._usual)}, so the network sees it and any like it mirrored or turned, and "
                f"may swap left and right; reorient them to {self._usual[0]}"
            )
