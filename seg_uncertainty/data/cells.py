"""The demo's data: micrographs of nuclei and their masks, which ship with the package."""

from pathlib import Path

from seg_uncertainty.core.atomic import write_bytes
from seg_uncertainty.core.errors import InputError


def write_data(folder: Path) -> None:
    """Copy `classes.csv`, and the `images/` and `masks/` of `train`, `val` and `test`."""
    source = _bundled_folder()
    files = _files_in(source)
    if others := _files_in(folder) - files:
        raise InputError(
            f"{folder / min(others)} is not part of this demo's data, and would be mixed with it; "
            f"move or delete {folder}, or choose another --out"
        )
    for file in files:
        write_bytes(folder / file, (source / file).read_bytes())


def _bundled_folder() -> Path:
    """A wheel holds the data inside the package, and a checkout beside it."""
    package = Path(__file__).resolve().parents[1]
    in_wheel = package / "_data" / "cells"
    return in_wheel if in_wheel.is_dir() else package.parent / "data" / "cells"


def _files_in(folder: Path) -> set[Path]:
    """Those that are not hidden, by their paths from the folder."""
    return {path.relative_to(folder) for path in folder.rglob("[!.]*") if path.is_file()}
