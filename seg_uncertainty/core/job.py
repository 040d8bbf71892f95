"""What every command that writes a folder needs in order to stop, resume, and destroy nothing.

A job holds its folder `locked`. It records an identity, which is everything that decides its results, and
continues earlier work only where that is the same. It knows its inputs, and the files that it wrote, by
their `Fingerprint`.
"""

import hashlib
import json
import os
import shutil
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Protocol, Self, TypeVar

from filelock import FileLock, Timeout
from pydantic import JsonValue

from seg_uncertainty.core.atomic import PARTIAL_PREFIX
from seg_uncertainty.core.console import note
from seg_uncertainty.core.errors import InputError

Identity = dict[str, JsonValue]

REMEDY = "choose another --out, or add --overwrite to start again"

_LONGEST_VALUES = 80
_CLOCK_TICK_SECONDS = 2


@contextmanager
def locked(folder: Path, lock: str = ".lock") -> Iterator[None]:
    """Keep other jobs out of `folder`, and clear the partial files and folders that a killed one left in it.

    `lock` is the path of the lock file inside the folder. The system releases it even after a kill. The
    folder is made if need be, and is removed again if the job leaves it empty.
    """
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file; give a folder as --out")
    file = folder / lock
    made = [each for each in (file.parent, folder) if not each.exists()]
    file.parent.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(file).acquire(timeout=0)
    except Timeout:
        raise InputError(
            f"{folder} is in use by another run; wait for it to end, or choose another folder"
        ) from None
    try:
        with held:
            try:
                clear_partials(folder)
                yield
            finally:
                # Windows refuses this, and there the file goes when the lock is released.
                with suppress(OSError):
                    file.unlink()
    finally:
        for each in made:
            with suppress(OSError):
                each.rmdir()


def clear_partials(folder: Path) -> None:
    """Remove what was left half written directly in `folder`. Only for the holder of the lock."""
    for path in folder.glob(f"{PARTIAL_PREFIX}*"):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


def as_identity(values: Mapping[str, object]) -> Identity:
    """The values as they are read back from JSON, so that they compare equal to stored ones."""
    return json.loads(json.dumps(values, default=str))


def differences(earlier: Mapping[str, object], now: Mapping[str, object]) -> list[str]:
    """A phrase for each entry in which two identities differ, such as "samples was 8, now 20".

    A missing entry counts as None. The values of an entry whose name ends in "checksum" are not shown.
    """
    old, new = as_identity(earlier), as_identity(now)
    found = []
    for name in {**old, **new}:
        before, after = old.get(name), new.get(name)
        if before == after:
            continue
        if isinstance(before, dict) and isinstance(after, dict):
            found += differences(before, after)
            continue
        values = f"was {json.dumps(before)}, now {json.dumps(after)}"
        if name.endswith("checksum") or len(values) > _LONGEST_VALUES:
            values = "changed"
        found.append(f"{name} {values}")
    return found


def check_same_job(folder: Path, earlier: Mapping[str, object], now: Mapping[str, object]) -> None:
    """Refuse to go on in a folder that holds the work of another identity."""
    if changes := differences(earlier, now):
        raise InputError(f"{folder} holds another run ({'; '.join(changes)}); {REMEDY}")


class _Options(Protocol):
    def to_json(self) -> Mapping[str, Any]: ...

    def with_stored(self, stored: Mapping[str, Any], /, *, every: bool = False) -> Self: ...


OptionsT = TypeVar("OptionsT", bound=_Options)


def resumed_options(
    options: OptionsT,
    earlier: Mapping[str, object],
    *,
    finished: bool = False,
    given: Collection[str] = (),
    every: bool = False,
) -> OptionsT:
    """Take the folder's value for each option that was not given, so that a changed default stops nothing.

    Args:
        earlier: The identity that the folder records.
        finished: Whether its job has ended.
        given: The options that its command gave. Leaving one of them out asks for other results, so a
            finished folder does not supply those, and `check_same_job` then names the difference.
        every: Whether `earlier` holds the options themselves, also those outside the identity.
    """
    stored = {name: value for name, value in earlier.items() if not (finished and name in given)}
    # A folder may come from anyone, so it never names the code to run.
    stored.pop("model_factory", None)
    try:
        resumed = options.with_stored(stored, every=every)
    except InputError:  # the stored values contradict the given ones, which `check_same_job` will name
        return options
    defaults = options.to_json()
    kept = [
        f"--{name.replace('_', '-')} {json.dumps(value)}"
        for name, value in resumed.to_json().items()
        if name in stored and value != defaults.get(name)
    ]
    if kept:
        note(f"as in the run that --out holds: {', '.join(kept)}")
    return resumed


@dataclass(frozen=True)
class Fingerprint:
    """The content of a file, or of the several files that make one input, such as a DICOM series.

    Ask `matches`, and do not compare two with `==`: a copy of a file has the same content and other times.

    Attributes:
        size: The sum of the files' sizes.
        mtime_ns: The sum of their times of change.
        sha256: Of their bytes. Where a record has none, the size and the time are all that is known.
        stamp: Of what the file system says of them. While that stays the same, they are not read again.
    """

    size: int
    mtime_ns: int
    sha256: str | None = None
    stamp: str | None = None

    @classmethod
    def of(cls, *files: Path, known: "Fingerprint | None" = None) -> "Fingerprint":
        """Read the files, unless they are untouched since `known` was taken. Their order counts."""
        # The status comes first, so that a change during the reading is noticed the next time.
        statuses = [file.stat() for file in files]
        stamp = _stamp(statuses)
        if known is not None and known.sha256 is not None and known.stamp == stamp:
            return known
        size = sum(status.st_size for status in statuses)
        mtime_ns = sum(status.st_mtime_ns for status in statuses)
        return cls(size, mtime_ns, _sha256(files), stamp)

    def matches(self, *files: Path) -> bool:
        """Whether the files hold this content now, wherever they lie. False if one is missing."""
        try:
            statuses = [file.stat() for file in files]
            if not files or sum(status.st_size for status in statuses) != self.size:
                return False
            if self.sha256 is None:
                return sum(status.st_mtime_ns for status in statuses) == self.mtime_ns
            return _stamp(statuses) == self.stamp or _sha256(files) == self.sha256
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return False


def _stamp(statuses: Sequence[os.stat_result]) -> str:
    # Archives and `cp -p` can give another file the same size and mtime, but not the same inode and ctime.
    facts = [(each.st_size, each.st_mtime_ns, each.st_ctime_ns, each.st_ino) for each in statuses]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]


def _sha256(files: Sequence[Path]) -> str:
    """Of one file's bytes, or of the digests of several."""
    digests = list(map(_file_sha256, files))
    if len(digests) == 1:
        return digests[0]
    return hashlib.sha256("".join(digests).encode()).hexdigest()


def _file_sha256(file: Path) -> str:
    """A file that many inputs share, as a video's frames do, is read once."""
    status = file.stat()
    # A file that was written in this tick of the file system's clock could change again and not show it.
    is_settled = time.time() - status.st_ctime > _CLOCK_TICK_SECONDS
    return (_digest if is_settled else _digest.__wrapped__)(file, _stamp([status]))


@lru_cache(64)
def _digest(file: Path, stamp: str) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def check_replaceable(path: Path, written: Fingerprint | None, remedy: str = REMEDY) -> None:
    """Refuse to replace or remove `path` unless it is missing, or is still what the job wrote there.

    `written` is the fingerprint that the job recorded for it, or None if it recorded none.
    """
    if not os.path.lexists(path):
        return
    if written is None:
        raise InputError(f"{path} exists, was not written by this command, and would be replaced; {remedy}")
    if not written.matches(path):
        raise InputError(f"{path} has changed since it was written, and would be replaced; {remedy}")
