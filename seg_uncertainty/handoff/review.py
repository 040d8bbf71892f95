"""What a person marked on the review page, read from its `marks.csv`."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from seg_uncertainty.core.errors import InputError, about, warn
from seg_uncertainty.core.windows import Window
from seg_uncertainty.data.listing import some
from seg_uncertainty.data.tables import Lines, fold, integer, read_table, rows_under_header
from seg_uncertainty.results.reader import Results, Row

FINE = "fine"
_MARKS = {fold(mark): mark for mark in (FINE, "fix", "wrong label")}


@dataclass
class Review:
    """The marks of one image: on the whole of it, on the regions that need work, and on the others."""

    mark: str | None = None
    flagged: list[tuple[Window, str]] = field(default_factory=list)
    fine: list[Window] = field(default_factory=list)


def read_reviews(path: Path, results: Results) -> dict[str, Review]:
    """By name."""
    names, regions = _Names(results), defaultdict[str, dict[int | None, Row]](dict)
    for row in (*results.regions, *results.label_errors):
        own = regions[row["name"]]
        own[row.get("region", len(own) + 1)] = row  # release 0.1 did not number them
    marks: dict[tuple[str, int | None], str] = {}
    with about(path):
        for where, cells in read_table(path, _no_header, _rows, comments=False).items():
            if not cells["mark"]:
                continue
            if not (mark := _MARKS.get(fold(cells["mark"]))):
                raise InputError(
                    f"{where} has the mark {cells['mark']!r:.60}; write fine, fix or wrong label"
                )
            name = names.find(where, cells)
            number = _region(where, cells, name, regions[name])
            if ((earlier := marks.setdefault((name, number), mark)) == FINE) != (mark == FINE):
                what = name if number is None else f"region {number} of {name}"
                raise InputError(f"{where} marks {what} {mark!r}, and an earlier line {earlier!r}; keep one")
    if not marks:
        warn(f"{path} has no row with a mark, so the choice is made without any")
    if names.elsewhere:
        warn(
            f"{path} marks files that are not in {results.path}, such as {names.elsewhere[0]:.200}; its "
            "images of the same names take those marks"
        )
    reviews: dict[str, Review] = defaultdict(Review)
    for (name, number), mark in marks.items():
        if number is None:
            reviews[name].mark = mark
        elif mark == FINE:
            reviews[name].fine.append(box_of(regions[name][number]))
        else:
            reviews[name].flagged.append((box_of(regions[name][number]), mark))
    return dict(reviews)


class _Names:
    """Finds the image of a row. A spreadsheet may have turned the name 007 into 7, so `file` comes first."""

    def __init__(self, results: Results) -> None:
        self._folder, self.elsewhere = results.path, list[str]()
        self._files = {_plain(row["file"]): row["name"] for row in results.images}
        self._names = defaultdict[str, list[str]](list)
        for name in (row["name"] for row in results.images):
            for spelling in {own := _plain(name), (own.lstrip("0") or "0") if own.isdecimal() else own}:
                self._names[spelling].append(name)

    def find(self, where: str, cells: Mapping[str, str]) -> str:
        if (file := _plain(cells.get("file", ""))) in self._files:
            return self._files[file]
        if not (found := self._names.get(_plain(cells["name"]))):
            raise InputError(
                f"{where} marks {cells['name']!r:.60}, which is not in {self._folder}; give the marks of "
                "that folder's page"
            )
        if len(found) > 1:
            raise InputError(
                f"{where} marks {cells['name']!r:.60}, which could be {some(sorted(found))}; give its `file` "
                "as images.csv has it"
            )
        self.elsewhere += [file] * bool(file)
        return found[0]


def _region(where: str, cells: Mapping[str, str], name: str, known: Mapping[int | None, Row]) -> int | None:
    """Its number. Every run numbers its regions from 1, so their size tells whether it is the same."""
    if not (text := cells.get("region")):
        return None
    if (number := integer(text)) not in known:
        raise InputError(f"{where} marks region {text:.20}, and {name} has no such region")
    given, size = cells.get("pixels"), known[number]["pixels"]
    # A spreadsheet may group the digits.
    if given and size not in (integer(given), integer(fold(given))):
        raise InputError(
            f"{where} marks region {number} of {name} with {given:.20} pixels, and it has {size}; these "
            "marks are of another run or ranking, so download them from this folder's page"
        )
    return number


def box_of(region: Row) -> Window:
    """In a picture x is the column and y the row. In a volume x, y and z are the voxel's indices."""
    x, y, z = ("x", "width"), ("y", "height"), ("z", "depth")
    axes = (y, x) if region.get("z") is None else (x, y, z)
    return tuple(slice(region[corner], region[corner] + region[extent]) for corner, extent in axes)


def _rows(lines: Lines) -> dict[str, dict[str, str]]:
    rows = rows_under_header(lines, {"name", "mark"}.issubset)
    return _no_header() if rows is None else rows


def _no_header(*_: object) -> NoReturn:
    raise InputError("it lacks the header name,file,region,mark; give the marks.csv of the review page")


def _plain(text: str) -> str:
    """The same with or without our apostrophe against formulas, and the spaces that tables lose."""
    return text.replace("\xa0", " ").lstrip("'").strip()
