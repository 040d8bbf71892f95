"""Telling our folders from the user's own, so that their pictures are never taken for inputs."""

import json
from collections.abc import Container
from contextlib import suppress
from pathlib import Path

from seg_uncertainty.core.limits import MAX_TEXT_BYTES

FORMAT = "seg-uncertainty results"
# Of a folder that holds a result folder for each overlapping class.
BY_CLASS = "seg-uncertainty results by class"
FOLDERS = ("labels", "maps", "overlays", "previews")
# Each is ours only where run.json's identity has this key. Anywhere else it is the user's.
OPTIONAL_FOLDERS = {"probabilities": "save_probabilities", "suggestions": "second_opinion"}
# The record of what `select` wrote into a folder.
SELECTION = ".selected.json"


def is_result_folder(folder: Path) -> bool:
    """Whether a run has written here, in this release or any other."""
    with suppress(OSError), (folder / "run.json").open("rb") as file:
        return f'"{FORMAT}"'.encode() in file.read(MAX_TEXT_BYTES)
    return False


def our_folders(folder: Path) -> tuple[str, ...]:
    """The subfolders that the latest run in a result folder wrote to."""
    with suppress(OSError, ValueError, RecursionError, KeyError, TypeError):
        return folders_for(json.loads((folder / "run.json").read_bytes())["identity"])
    return FOLDERS


def folders_for(identity: Container[str]) -> tuple[str, ...]:
    return (*FOLDERS, *(name for name, key in OPTIONAL_FOLDERS.items() if key in identity))


def exported_pictures(folder: Path, *, given: bool) -> tuple[str, ...]:
    """The subfolders in which `select` put copies of inputs.

    They are wanted where the user has `given` this very folder, unless the inputs themselves lie in it.
    """
    with suppress(OSError, ValueError, RecursionError, KeyError, TypeError):
        selection = json.loads((folder / SELECTION).read_bytes())
        if selection["holds_inputs"] or not given:
            return tuple(selection["pictures"])
    return ()
