"""The folder that keeps the teacher's examples and the fit until the checkpoint is written."""

import hashlib
import io
import json
import pickle
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from seg_uncertainty.core.atomic import write_bytes, write_text
from seg_uncertainty.core.console import note
from seg_uncertainty.core.job import as_identity, clear_partials, differences, locked

T = TypeVar("T")


class WorkFolder:
    """Values by name, each with a `digest` of what it was made from. One of another digest is never used."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def load(self, name: str, digest: str, *, mapped: bool = False) -> Any:
        """None if it is missing or damaged.

        `mapped` tensors stay on the disk until they are read. On Windows their file cannot be replaced.
        """
        try:
            return torch.load(self._path(name, digest), "cpu", weights_only=True, mmap=mapped)
        except (OSError, RuntimeError, EOFError, pickle.UnpicklingError):
            return None

    def save(self, name: str, digest: str, value: Any) -> None:
        path = self._path(name, digest)
        for outdated in set(self._folder.glob(f"{name}.*.pt")) - {path}:
            outdated.unlink()
        # torch's own writer reports a full disk as a fault of the program.
        content = io.BytesIO()
        torch.save(value, content)
        write_bytes(path, content.getvalue())

    def load_or_make(self, name: str, digest: str, make: Callable[[], T], *, mapped: bool = False) -> T:
        found = self.load(name, digest, mapped=mapped)
        if found is not None:
            return found
        self.save(name, digest, make())
        return self.load(name, digest, mapped=mapped)

    def _path(self, name: str, digest: str) -> Path:
        return self._folder / f"{name}.{digest}.pt"


def digest_of(image: Tensor | None, *facts: object) -> str:
    """Of a crop's pixels, and of whatever else decides a value."""
    digest = hashlib.sha256(repr(facts).encode())
    if image is not None:
        digest.update(repr(tuple(image.shape)).encode())
        digest.update(image.cpu().numpy().tobytes())
    return digest.hexdigest()[:16]


@contextmanager
def working(out: Path, identity: Mapping[str, object]) -> Iterator[WorkFolder]:
    """A hidden folder beside `out`, which goes once the work is done. What another run left goes now."""
    folder = out.with_name(f".{out.name}.work")
    values, record = folder / "values", folder / "identity.json"
    with locked(folder, "lock"):
        _keep_if_same(folder, record, identity)
        clear_partials(values)
        try:
            write_text(record, json.dumps(as_identity(identity)))
            yield WorkFolder(values)
        except BaseException as error:
            if values.exists():
                error.add_note(f"the work so far is kept in {folder}: run the command again to resume")
            else:
                record.unlink(missing_ok=True)
            raise
    shutil.rmtree(folder, ignore_errors=True)


def _keep_if_same(folder: Path, record: Path, identity: Mapping[str, object]) -> None:
    earlier = [path for path in folder.iterdir() if path.is_dir()]
    if not earlier:
        return
    changes = ["it does not say what it was made from"]
    with suppress(OSError, TypeError, ValueError):
        changes = differences(json.loads(record.read_bytes()), identity)
    if not changes:
        note(f"resuming from {folder}")
        return
    note(f"the unfinished run was another one ({'; '.join(changes)}), so this starts again")
    for path in earlier:
        shutil.rmtree(path)
