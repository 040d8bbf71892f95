"""Telling a result folder from the user's own, so that its pictures are never taken for inputs."""

from contextlib import suppress
from pathlib import Path

from seg_uncertainty.core.limits import MAX_TEXT_BYTES

FORMAT = "seg-uncertainty results"
FOLDERS = ("labels", "maps", "overlays", "previews")


def is_result_folder(folder: Path) -> bool:
    """Whether a run has written here, in this release or any other."""
    with suppress(OSError), (folder / "run.json").open("rb") as file:
        return f'"{FORMAT}"'.encode() in file.read(MAX_TEXT_BYTES)
    return False
