"""The folder that keeps the teacher's examples and the fit until the checkpoint is written."""

import hashlib
import io
import json
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch

from seg_uncertainty.core.atomic import write_bytes
from seg_uncertainty.core.console import note
from seg_uncertainty.core.job import locked

T = TypeVar("T")


class Work:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def load(self, name: str) -> Any:
        """None if it is not there. Its tensors stay on the disk until they are read."""
        path = self._folder / f"{name}.pt"
        return torch.load(path, "cpu", weights_only=True, mmap=True) if path.exists() else None

    def save(self, name: str, value: Any) -> None:
        # torch's own writer reports a full disk as a fault of the program.
        torch.save(value, content := io.BytesIO())
        write_bytes(self._folder / f"{name}.pt", content.getvalue())

    def kept(self, name: str, make: Callable[[], T]) -> T:
        if (found := self.load(name)) is not None:
            return found
        self.save(name, make())
        return self.load(name)


@contextmanager
def working(out: Path, identity: Mapping[str, Any]) -> Iterator[Work]:
    """A hidden folder beside `out`, which goes once the work is done. What another run left goes now."""
    folder = out.with_name(f".{out.name}.work")
    own = folder / hashlib.sha256(json.dumps(identity, default=str, sort_keys=True).encode()).hexdigest()[:16]
    with locked(folder, "lock"):
        for other in folder.glob("?" * len(own.name)):
            if other == own:
                note(f"resuming from {folder}")
            else:
                note("the unfinished run had another network, images or settings, so this starts again")
                shutil.rmtree(other)
        try:
            yield Work(own)
        except BaseException as error:
            if own.exists():
                error.add_note(f"the work so far is kept in {folder}: run the command again to resume")
            else:
                shutil.rmtree(folder, ignore_errors=True)
            raise
    shutil.rmtree(folder, ignore_errors=True)
