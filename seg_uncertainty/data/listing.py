"""Finding the image files under a folder, and naming them."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from seg_uncertainty.core.errors import InputError, warn
from seg_uncertainty.core.result_folders import FOLDERS, is_result_folder
from seg_uncertainty.data.formats import extensions

# Images that we cannot read. Other files, such as notes and sidecars, are passed over in silence.
_UNREAD = (".avif", ".dcm", ".exr", ".heic", ".jp2", ".mha", ".npy", ".nrrd", ".pgm", ".ppm", ".tga")
_READ = "we read PNG, JPEG, TIFF, BMP, GIF, WebP and NIfTI"
_LITTER = ("__MACOSX", "@eaDir", "$RECYCLE.BIN")


@dataclass(frozen=True, slots=True)
class Found:
    """A file. `folders` and `stem` are what it is paired by: its path, less a pattern's fixed text."""

    path: Path
    relative: str
    folders: tuple[str, ...] = field(compare=False)
    stem: str = field(compare=False)

    def as_named(self) -> "Found":
        """The same file, to be paired by its whole path."""
        *folders, stem = without_extension(self.relative).split("/")
        return Found(self.path, self.relative, tuple(folders), stem)


def list_files(root: Path, pattern: str | None, flag: str, exclude: Sequence[Path] = ()) -> list[Found]:
    """The image files at or under `root` whose paths end like `pattern`, sorted. `flag` is for messages."""
    if root.is_file():
        return [Found(root, root.name, (), without_extension(root.name))]
    if not root.is_dir():
        raise InputError(f"{root} does not exist; give --{flag}s a folder or a file")
    matcher = _compile(pattern) if pattern else None
    others: Counter[str] = Counter()
    found, unmatched, known = [], [], extensions()
    skipped = frozenset(os.path.realpath(folder) for folder in exclude) - {os.path.realpath(root)}
    for relative in _walk(root, "", skipped):
        if not relative.lower().endswith(known):
            others[Path(relative).suffix.lower() or "no extension"] += 1
        elif (key := _key(relative, matcher)) is None:
            unmatched.append(relative)
        else:
            *folders, stem = key.split("/")
            found.append(Found(root / relative, relative, tuple(filter(None, folders)), stem))
    if unmatched and not found:
        raise InputError(
            f"--{flag}-pattern {pattern!r} matches nothing in {root}, which has {some(unmatched)}"
        )
    if not found:
        held = f" (only {some([kind for kind, _ in others.most_common()])})" if others else ""
        raise InputError(f"{root} holds no {flag}s{held}; {_READ}")
    if not pattern and (unread := [f"{others[kind]:,} {kind}" for kind in _UNREAD if others[kind]]):
        warn(f"files left out of {root}: {some(unread)}; {_READ}")
    return found


def result_names(files: Sequence[Found]) -> list[str]:
    """Relative paths, with the extension only where two names would collide on some file system."""
    names = [without_extension(file.relative) for file in files]
    while True:
        counts = Counter(name.casefold() for name in names)
        longer = [f.relative if counts[n.casefold()] > 1 else n for f, n in zip(files, names, strict=True)]
        if longer == names:
            return names
        names = longer


def without_extension(name: str) -> str:
    known = max((len(ending) for ending in extensions() if name.lower().endswith(ending)), default=0)
    return name[:-known] if known else os.path.splitext(name)[0]


def some(names: Sequence[object], most: int = 5) -> str:
    """The start of a list, for a message."""
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(str, names[:most])) + rest


def _walk(folder: Path, prefix: str, skipped: frozenset[str]) -> Iterator[str]:
    """Links are followed, except back into a folder that we are inside."""
    real = os.path.realpath(folder)
    if real in skipped:
        return
    try:
        entries = sorted((entry.name, entry.is_dir()) for entry in os.scandir(folder))
    except OSError as error:
        raise InputError(f"cannot list {folder}: {error.strerror}") from error
    ours = _our_pictures(folder, {name for name, _ in entries})
    for name, is_folder in entries:
        if name.startswith(".") or name in _LITTER or name in ours:
            continue
        if is_folder:
            yield from _walk(folder / name, f"{prefix}{name}/", skipped | {real})
        else:
            yield prefix + name


def _our_pictures(folder: Path, names: set[str]) -> tuple[str, ...]:
    """Where an earlier command wrote pictures into this folder. They are neither images nor masks."""
    results = FOLDERS if "run.json" in names and is_result_folder(folder) else ()
    return (*results, "loss.png") if "train.json" in names else results


def _compile(pattern: str) -> re.Pattern[str]:
    """`*` stays within a name, and `**/` is any folders. The pattern may start in any folder."""
    text = pattern.replace("\\", "/").removeprefix("./").removeprefix("**/")
    wildcards = {"**/": "((?:[^/]+/)*)", "*": "([^/]*)", "/": "(/)"}
    parts = [wildcards.get(part) or re.escape(part) for part in re.split(r"(\*\*/|\*|/)", text)]
    return re.compile("((?:[^/]+/)*)" + "".join(parts), re.IGNORECASE)


def _key(relative: str, matcher: re.Pattern[str] | None) -> str | None:
    """What the wildcards stand for. A pattern may leave out the extension."""
    bare = without_extension(relative)
    if matcher is None:
        return bare
    match = matcher.fullmatch(bare) or matcher.fullmatch(relative)
    if match is None:
        return None
    spans = [match.span(group) for group in range(1, matcher.groups + 1)]
    key = ""
    for part in filter(None, (bare[start:stop] for start, stop in spans)):
        # Fixed text between two wildcards becomes "_", so that (1, 23) and (12, 3) stay apart.
        key += part if part == "/" or key[-1:] in ("", "/") else f"_{part}"
    return key
