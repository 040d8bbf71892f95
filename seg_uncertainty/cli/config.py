"""Reading a YAML config into raw text values, within the stated limits."""

import difflib
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import yaml

from seg_uncertainty.core.errors import InputError, about, check_format_version
from seg_uncertainty.core.limits import MAX_NESTING, MAX_TEXT_BYTES
from seg_uncertainty.core.options.values import fold

Raw = str | list["Raw"] | dict[str, "Raw"] | None

FORMAT_VERSION = 1
MAX_ALIASES = 100
# Room for a label map of every class, and parsed within a second or two.
MAX_VALUES = 20_000


class _Loader(yaml.BaseLoader):
    """Reads YAML with its scalars as text: YAML's own guesses take `no` as false and `010` as 8."""

    depth = 0
    aliases = 0
    values = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        self.values += 1
        self.aliases += self.check_event(yaml.AliasEvent)
        if self.depth > MAX_NESTING:
            raise InputError(f"it is nested more than {MAX_NESTING} deep; write one `key: value` a line")
        if self.aliases > MAX_ALIASES:
            raise InputError(f"it has more than {MAX_ALIASES} aliases; write the values out")
        if self.values > MAX_VALUES:
            raise InputError(f"it has more than {MAX_VALUES:,} keys and values, the limit for a config")
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def construct_scalar(self, node: Any) -> Any:
        blank = node.style is None and node.value.lower() in ("", "~", "null")
        return None if blank else node.value

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        lines: dict[str, int] = {}
        for key, _ in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode) or self.construct_scalar(key) is None:
                raise InputError(f"line {line} has no plain key; put a value that starts with {{ in quotes")
            # Only the top level holds options; below it, "Road" and "road" may be two classes.
            name = fold(key.value) if node is self.root else key.value
            if name in lines:
                raise InputError(f"{key.value!r} is set on lines {lines[name]} and {line}; keep one")
            lines[name] = line
        return super().construct_mapping(node, deep)

    def construct_document(self, node: Any) -> Any:
        self.root = node
        return super().construct_document(node)


def read_config(path: Path, names: Collection[str], command: str) -> dict[str, Raw]:
    """The config's values under the options' own `names`, however the keys were spelt."""
    try:
        with about(path):
            return _rename(_without_version(_load(path)), names, command)
    except OSError as error:
        raise InputError(f"cannot read the config {path}: {error.strerror}") from error


def _load(path: Path) -> dict[str, Raw]:
    with path.open("rb") as file:
        content = file.read(MAX_TEXT_BYTES + 1)
    if len(content) > MAX_TEXT_BYTES:
        raise InputError(f"it is larger than {MAX_TEXT_BYTES >> 20} MiB, the limit for a config")
    # Text pasted from a web page has no-break spaces where YAML needs plain ones.
    content = re.sub(
        rb"(?m)(?:^|(?<=[:,-]))(?: |\xc2\xa0)+", lambda gap: b" " * len(gap[0].decode()), content
    )
    try:
        document = yaml.load(content, _Loader)
    except yaml.MarkedYAMLError as error:
        where = f"line {error.problem_mark.line + 1}" if error.problem_mark else "it"
        raise InputError(
            f"{where} is not valid YAML ({', '.join(filter(None, [error.context, error.problem]))}); "
            "start a title with #, indent with spaces, and put patterns and Windows paths in single quotes"
        ) from error
    except yaml.YAMLError as error:
        raise InputError("it is not UTF-8 text; save it as UTF-8") from error
    if not isinstance(document, dict | None):
        raise InputError("a config must hold `key: value` lines, with a space after each colon")
    return document or {}


def _without_version(document: dict[str, Raw]) -> dict[str, Raw]:
    """Checked before the keys, so that a newer config asks for an upgrade instead of having unknown ones."""
    for key in [key for key in document if fold(key) == fold("format_version")]:
        text = document.pop(key) or str(FORMAT_VERSION)
        whole = isinstance(text, str) and text.isdecimal()
        check_format_version(int(str(text)[:9]) if whole else None, FORMAT_VERSION, "it")
    return document


def _rename(document: dict[str, Raw], names: Collection[str], command: str) -> dict[str, Raw]:
    known = {fold(name): name for name in names}
    for key in document:
        if fold(key) not in known:
            close = difflib.get_close_matches(fold(key)[:60], known, n=1)
            fix = f"did you mean {known[close[0]]}?" if close else f"`{command} --help` lists them"
            raise InputError(f"{key[:60]!r} is not an option of {command}; {fix}")
    return {known[fold(key)]: value for key, value in document.items()}
