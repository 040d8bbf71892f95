"""Keeping absolute paths out of pages, which are sent to others. A folder's name may be a person's."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

# A path starts a word: it does not go on from a name, a relative path or a URL's scheme.
_START = r"(?<![\w.~/\\)\]>-])(?<!:(?=//))"
_ANY_FOLDERS = re.compile(_START + r"(?:[A-Za-z]:|\\)?[/\\](?:[^\s/\\]+[/\\])+")


class PathHider:
    """Cuts the leading folders from every absolute path in a text.

    A path may hold spaces, so its end cannot be told from the text. So it takes the `known` files and
    folders: a path into one of them keeps the part from that one's own name on.
    """

    def __init__(self, known: Iterable[str | Path]) -> None:
        parents: set[Path] = set()
        for each in known:
            parents.update(Path(os.path.abspath(each)).parents, Path(each).parents)
            parents.update(Path(os.path.realpath(each)).parents)
        folders = [str(each) + os.sep for each in parents if each.is_absolute() and each != each.parent]
        longest_first = sorted(map(re.escape, folders), key=len, reverse=True)
        self._known = re.compile(f"{_START}(?:{'|'.join(longest_first)})")

    def __call__(self, value: Any) -> Any:
        """A text, or any JSON value with texts in it."""
        if isinstance(value, str):
            return _ANY_FOLDERS.sub("", self._known.sub("", value))
        if isinstance(value, dict):
            return {self(key): self(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [self(each) for each in value]
        return value


def paths_in(value: Any) -> Iterator[str]:
    """The texts in a JSON value that are absolute paths."""
    if isinstance(value, str) and os.path.isabs(value) and "\0" not in value:
        yield value
    elif isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from paths_in(each)
