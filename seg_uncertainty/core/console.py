"""What a command tells its user: one-line notes, progress, and the words for an error."""

import errno
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

from tqdm import tqdm

from seg_uncertainty.core.errors import SegUncertaintyError

_setup_is_known = ContextVar("setup_is_known", default=False)


def note(message: str) -> None:
    """Print one line to stderr, above any progress bar. A file's name cannot steer the terminal."""
    tqdm.write(_printable(" ".join(part.strip() for part in message.splitlines())), file=sys.stderr)


def setup_note(message: str) -> None:
    """A note on how the network is run, which a command of several steps gives only once."""
    if not _setup_is_known.get():
        note(message)


@contextmanager
def without_setup_notes() -> Iterator[None]:
    token = _setup_is_known.set(True)
    try:
        yield
    finally:
        _setup_is_known.reset(token)


def say(line: str) -> None:
    """Print one line of a command's result to stdout."""
    print(_printable(line), flush=True)


def is_watched() -> bool:
    """Whether stderr is a terminal or a notebook's cell, and not a log."""
    return sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel")


def progress_bar(steps: Iterable[Any] | None = None, **options: Any) -> Any:
    """A tqdm bar that shows only to someone who is watching, and by default is gone once it is full."""
    return tqdm(steps, **{"leave": False, "disable": not is_watched(), **options})


def waiting(activity: str) -> AbstractContextManager[object]:
    """Show what is being done, for as long as it takes."""
    return progress_bar(desc=activity, bar_format="{desc}...")


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def explain(error: BaseException) -> str:
    """The cause and the fix, followed by any notes that were added on the way up."""
    if isinstance(error, SegUncertaintyError):
        text = str(error)
    elif isinstance(error, OSError) and error.strerror:
        text = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            text += "; free some disk space"
    elif isinstance(error, MemoryError):
        text = "out of memory; lower --memory-budget or --tile, or in training the batch size"
    else:
        text = f"{type(error).__name__}: {error}"
    return "; ".join([text, *getattr(error, "__notes__", ())])


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
