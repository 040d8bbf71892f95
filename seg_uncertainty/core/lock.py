"""Keeping two runs out of one folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from seg_uncertainty.core.errors import InputError


@contextmanager
def holding(file: Path, folder: Path) -> Iterator[None]:
    """Hold the lock `file` of `folder`. The system releases it when its process ends, even by a kill."""
    file.parent.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(file).acquire(timeout=0)
    except Timeout:
        raise InputError(
            f"{folder} is in use by another run; wait for it to end, or choose another folder"
        ) from None
    with held:
        yield
