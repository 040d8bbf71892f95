"""What a command tells its user: one-line notes, the words for an error, and the exit status."""

import errno
import sys
from contextlib import AbstractContextManager
from enum import IntEnum

from tqdm import tqdm

from seg_uncertainty.core.errors import SegUncertaintyError


class ExitStatus(IntEnum):
    DONE = 0
    STOPPED = 1
    USAGE = 2
    FILES_FAILED = 3
    INTERRUPTED = 130


def note(message: str) -> None:
    """Print one line to stderr, above any progress bar. A file's name cannot steer the terminal."""
    tqdm.write(_printable(" ".join(part.strip() for part in message.splitlines())), file=sys.stderr)


def say(line: str) -> None:
    """Print one line of a command's result to stdout."""
    print(_printable(line), flush=True)


def waiting(activity: str) -> AbstractContextManager[object]:
    """Show a terminal what is being done, for as long as it takes. A log gets nothing."""
    return tqdm(desc=activity, bar_format="{desc}...", leave=False, disable=None)


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def explain(error: BaseException) -> str:
    """The cause and the fix, followed by any notes that were added on the way up."""
    if isinstance(error, SegUncertaintyError):
        text = str(error)
    elif isinstance(error, OSError) and error.strerror:
        text = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
        if is_disk_full(error):
            text += "; free some disk space"
    elif isinstance(error, MemoryError):
        text = "out of memory; lower --memory-budget or --tile, or in training the batch size"
    else:
        text = f"{type(error).__name__}: {error}"
    return "; ".join([text, *getattr(error, "__notes__", ())])


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
