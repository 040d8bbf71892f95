"""The folder that `select` writes. People correct an export in place, so only --overwrite replaces one."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import BaseModel, ValidationError

from seg_uncertainty.core.atomic import PARTIAL_PREFIX, write_text
from seg_uncertainty.core.errors import InputError, check_format_version
from seg_uncertainty.core.job import Fingerprint, check_replaceable, locked
from seg_uncertainty.core.result_folders import SELECTION
from seg_uncertainty.handoff.annotation_tools import ANNOTATION_TOOLS
from seg_uncertainty.handoff.pictures import IMAGES, TILES

FORMAT_VERSION = 1
LIST = "selected.csv"

_REMEDY = "move it, choose another --out, or add --overwrite"


class _Versioned(BaseModel):
    format_version: int = FORMAT_VERSION


class _Selection(_Versioned):
    """What `select` wrote into a folder.

    Attributes:
        finished: Whether all the files were moved into place.
        files: By their paths in the folder.
        pictures: The subfolders that hold copies of inputs.
        holds_inputs: Whether the inputs themselves lie in the folder too.
    """

    finished: bool = False
    files: dict[str, Fingerprint] = {}
    pictures: list[str] = []
    holds_inputs: bool = False


class SelectionFolder:
    """The list and the export are written to a hidden folder, and appear only once they are whole."""

    def __init__(self, root: Path, to: str | None, overwrite: bool) -> None:
        self.root = root
        self.staging = root / f"{PARTIAL_PREFIX}selection"
        self._names = {LIST, *(ANNOTATION_TOOLS[to].files if to else ())}
        self._overwrite = overwrite

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keep other runs out, and refuse before any work if something is in the way."""
        with locked(self.root):
            self._to_replace()
            self.staging.mkdir()
            try:
                yield
            finally:
                shutil.rmtree(self.staging, ignore_errors=True)

    def publish(self, inputs: Iterable[Path]) -> None:
        """Move what is in `staging` into place. If that is cut short, the next run may start again."""
        staged = sorted(self.staging.iterdir())
        root = self.root.resolve()
        selection = _Selection(
            files={_relative(file, self.staging): Fingerprint.of(file) for file in _files(staged)},
            pictures=[path.name for path in staged if path.name in (IMAGES, TILES)],
            holds_inputs=any(path.resolve().is_relative_to(root) for path in inputs),
        )
        for path in self._to_replace():
            if _is_folder(path):
                shutil.rmtree(path)
            else:
                path.unlink()
        self._record(selection)
        for path in staged:
            path.rename(self.root / path.name)
        self._record(selection.model_copy(update={"finished": True}))

    def _to_replace(self) -> list[Path]:
        """What is in the way, and all of an earlier export. It raises if one of them must be kept."""
        earlier = self._earlier()
        ours = {name.partition("/")[0] for name in earlier.files}
        paths = [path for path in sorted(self.root.iterdir()) if path.name in self._names | ours]
        for path in paths:
            if _is_folder(path):
                self._check_all_ours(path, earlier)
            if self._overwrite:
                continue
            if earlier.finished and path.name in ours - {LIST}:
                raise InputError(f"{path} exists, and may hold corrections; {_REMEDY}")
            for file in _files([path]):
                check_replaceable(file, earlier.files.get(_relative(file, self.root)), _REMEDY)
        return paths

    def _check_all_ours(self, folder: Path, earlier: _Selection) -> None:
        """Not even --overwrite removes a folder of the user's, such as the one with their images."""
        others = [file for file in _files([folder]) if _relative(file, self.root) not in earlier.files]
        if others or folder.name == LIST:
            raise InputError(
                f"{folder} holds files that select did not write; move it, or choose another --out"
            )

    def _earlier(self) -> _Selection:
        """Without a record that can be read, no file is known to be ours."""
        path = self.root / SELECTION
        try:
            content = path.read_bytes()
            check_format_version(_Versioned.model_validate_json(content).format_version, FORMAT_VERSION, path)
            return _Selection.model_validate_json(content)
        except (FileNotFoundError, ValidationError):
            return _Selection()

    def _record(self, selection: _Selection) -> None:
        write_text(self.root / SELECTION, selection.model_dump_json())


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _files(paths: Iterable[Path]) -> Iterator[Path]:
    """Those at or below these paths. A link counts as a file."""
    for path in paths:
        if _is_folder(path):
            yield from _files(path.iterdir())
        else:
            yield path


def _relative(file: Path, root: Path) -> str:
    """As text that JSON can hold, even if the file's name is not UTF-8."""
    return os.fsencode(file.relative_to(root).as_posix()).decode("utf-8", "backslashreplace")
