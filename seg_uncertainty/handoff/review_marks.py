"""What a person marked on the review page, read from its `marks.csv`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from seg_uncertainty.core.errors import InputError, about, warn
from seg_uncertainty.core.windows import Window
from seg_uncertainty.data.formats import files_of
from seg_uncertainty.data.listing import some
from seg_uncertainty.data.tables import Lines, fold, integer, read_table, rows_under_header
from seg_uncertainty.results.records import ImageRecord

FINE = "fine"
_MARKS = {fold(mark): mark for mark in (FINE, "fix", "wrong label")}


@dataclass
class Review:
    """The marks of one image: on the whole of it, on the regions that need work, and on the others."""

    mark: str | None = None
    flagged: list[tuple[Window, str]] = field(default_factory=list)
    fine: list[Window] = field(default_factory=list)


def read_reviews(path: Path, folder: Path, records: Sequence[ImageRecord]) -> dict[str, Review]:
    """By name."""
    finder = _Finder(folder, records)
    by_name = {record.name: record for record in records}
    marks: dict[tuple[str, int | None], str] = {}
    with about(path):
        for where, cells in read_table(path, _no_header, _rows, comments=False).items():
            if not cells["mark"]:
                continue
            if not (mark := _MARKS.get(fold(cells["mark"]))):
                raise InputError(
                    f"{where} has the mark {cells['mark']!r:.60}; write fine, fix or wrong label"
                )
            record = finder.find(where, cells)
            name, number = record.name, _region(where, cells, record)
            if ((earlier := marks.setdefault((name, number), mark)) == FINE) != (mark == FINE):
                what = name if number is None else f"region {number} of {name}"
                raise InputError(f"{where} marks {what} {mark!r}, and an earlier line {earlier!r}; keep one")
    if not marks:
        warn(f"{path} has no row with a mark, so the choice is made without any")
    reviews: dict[str, Review] = defaultdict(Review)
    for (name, number), mark in marks.items():
        if number is None:
            reviews[name].mark = mark
        elif mark == FINE:
            reviews[name].fine.append(by_name[name].findings[number].window)
        else:
            reviews[name].flagged.append((by_name[name].findings[number].window, mark))
    return dict(reviews)


class _Finder:
    """Finds the image of a row, and refuses a row that was made on another picture of the same name."""

    def __init__(self, folder: Path, records: Sequence[ImageRecord]) -> None:
        self._folder = folder
        self._by_picture = {record.picture: record for record in records}
        self._by_file = {_plain(record.file): record for record in records}
        self._by_name = defaultdict[str, list[ImageRecord]](list)
        for record in records:
            name = _plain(record.name)
            # A spreadsheet may have turned the name 007 into 7.
            for spelling in {name, (name.lstrip("0") or "0") if name.isdecimal() else name}:
                self._by_name[spelling].append(record)

    def find(self, where: str, cells: Mapping[str, str]) -> ImageRecord:
        picture = cells.get("picture", "")
        file = _plain(cells.get("file", ""))
        if record := self._by_picture.get(picture) if picture else self._by_file.get(file):
            return record
        marked = f"{where} marks {cells['name']!r:.60}"
        found = self._by_name.get(_plain(cells["name"]), [])
        if not found:
            raise InputError(
                f"{marked}, which is not in {self._folder}; give the marks of that folder's page"
            )
        if picture:
            raise InputError(
                f"{marked} on another picture than the one in {self._folder}; give the marks of that "
                "folder's page, or empty the columns `picture` and `file` to use them all the same"
            )
        if file:
            found = [record for record in found if _is_input(Path(file), record)]
        if not found:
            raise InputError(
                f"{marked} on {file:.200}, and {self._folder} has results of another file; give the marks of "
                "that folder's page, or empty the column `file` to use them all the same"
            )
        if len(found) > 1:
            raise InputError(
                f"{marked}, which could be {some(sorted(record.name for record in found))}; give its `file` "
                "as images.csv has it"
            )
        return found[0]


def _is_input(file: Path, record: ImageRecord) -> bool:
    """Whether it is the record's input under another path, or a copy of that."""
    if record.inputs is None:
        return False
    image = record.inputs.images[0]
    return str(file) == image.path or image.content.matches(*files_of(file))


def _region(where: str, cells: Mapping[str, str], record: ImageRecord) -> int | None:
    """Its number. Every run numbers its regions from 1, so their size tells whether it is the same."""
    if not (text := cells.get("region")):
        return None
    name = record.name
    known = record.findings
    number = integer(text)
    if number is None or number not in known:
        raise InputError(f"{where} marks region {text:.20}, and {name} has no such region")
    given, size = cells.get("pixels"), known[number].pixels
    # A spreadsheet may group the digits.
    if given and size not in (integer(given), integer(fold(given))):
        raise InputError(
            f"{where} marks region {number} of {name} with {given:.20} pixels, and it has {size}; these "
            "marks are of another run or ranking, so download them from this folder's page"
        )
    return number


def _rows(lines: Lines) -> dict[str, dict[str, str]]:
    rows = rows_under_header(lines, {"name", "mark"}.issubset)
    return _no_header() if rows is None else rows


def _no_header(*_: object) -> NoReturn:
    raise InputError("it lacks the header name,file,region,mark; give the marks.csv of the review page")


def _plain(text: str) -> str:
    """The same with or without our apostrophe against formulas, and the spaces that tables lose."""
    return text.replace("\xa0", " ").lstrip("'").strip()
