"""Errors that users can act on. Each message is one line that names the cause and the fix."""

import importlib
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import ModuleType


class SegUncertaintyError(ValueError):
    """A fault in what the caller gave us. The command line prints these without a traceback.

    >>> su.open_results("images")
    Traceback (most recent call last):
    seg_uncertainty.core.errors.InputError: ...images has no run.json; ...
    """

    def __str__(self) -> str:
        """One line, whatever text of the user's it quotes."""
        return " ".join(line.strip() for line in super().__str__().splitlines())


class InputError(SegUncertaintyError):
    """A file, tensor or option cannot be used."""


class UsageError(InputError):
    """A flag is missing, and only the files could show that it is needed."""


class NewerFormatError(InputError):
    """A stored file is from a later release, so nothing may be assumed of the files around it."""


class ModelError(SegUncertaintyError):
    """A network cannot be built, loaded or sampled."""


class FilesFailedError(SegUncertaintyError):
    """A command did its work, but for some files, which it has named."""


class RequirementError(SegUncertaintyError):
    """A run wrote all its files, and a figure fell short of what was required."""


class SegUncertaintyWarning(UserWarning):
    """The work goes on, but not in the way that the caller may expect.

    >>> import warnings
    >>> warnings.simplefilter("error", su.SegUncertaintyWarning)  # stop instead
    """


class LeftOut(str):
    """The text of a warning that some inputs are not in the run, which then meets no requirement."""


_heard: ContextVar[dict[str, None]] = ContextVar("heard")


@contextmanager
def recording_warnings(into: dict[str, None]) -> Iterator[dict[str, None]]:
    """Keep this thread's warnings as keys, whatever the filters show. The innermost record gets them."""
    token = _heard.set(into)
    try:
        yield into
    finally:
        _heard.reset(token)


def warn(message: str) -> None:
    _heard.get({})[message] = None
    warnings.warn(message, SegUncertaintyWarning, stacklevel=3)


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"{module} is not installed; it comes with the extra '{extra}': "
            f"run pip install '.[{extra}]' in the seg-uncertainty checkout"
        ) from error


def check_format_version(found: object, supported: int, source: object) -> None:
    """Refuse a stored file whose format version this release cannot read."""
    if not isinstance(found, int) or found < 1:
        raise InputError(f"{source} has no valid format version; it is damaged or is not our file")
    if found > supported:
        raise NewerFormatError(
            f"{source} has format version {found}, and this release reads up to {supported}; "
            "upgrade seg-uncertainty"
        )


@contextmanager
def about(source: object, kind: type[SegUncertaintyError] = InputError) -> Iterator[None]:
    """Put the file's name in front of the errors of this `kind` that are raised inside."""
    try:
        yield
    except kind as error:
        raise kind(f"{source}: {error}") from error
