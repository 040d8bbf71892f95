"""Deciding whether `a_0000`, `a_0001` and on are one image's channels. docs/data.md states the rule."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from seg_uncertainty.core.errors import InputError, LeftOut, warn
from seg_uncertainty.core.limits import MAX_CHANNEL_FILES
from seg_uncertainty.data.formats import open_image
from seg_uncertainty.data.items import Item
from seg_uncertainty.data.listing import some, without_extension

Cases = dict[Path, list[Path]]

_NNUNET_FOLDERS = ("imagestr", "imagests")
_NUMBERED = re.compile(r".+_([0-9]{4})")


def channel_number(path: Path) -> int | None:
    match = _NUMBERED.fullmatch(without_extension(path.name))
    return int(match[1]) if match else None


def channel_file(path: Path, number: int) -> Path:
    """The file of another channel, beside a numbered one."""
    end = len(without_extension(path.name))
    return path.with_name(f"{path.name[: end - 4]}{number:04}{path.name[end:]}")


def numbered_cases(paths: Iterable[Path]) -> dict[Path, list[Path]]:
    """The files that differ only in their number, in order, under the path that `_0000` has or would have."""
    cases = defaultdict(list)
    for path in paths:
        if channel_number(path) is not None:
            cases[channel_file(path, 0)].append(path)
    ordered = {first: sorted(files) for first, files in cases.items()}
    return {first: files for first, files in ordered.items() if files_needed(files) <= MAX_CHANNEL_FILES}


def files_needed(files: Sequence[Path]) -> int:
    """How many files a case has, those missing before its last included."""
    return (channel_number(files[-1]) or 0) + 1


def join_channels(items: Sequence[Item], channels: int | None) -> list[Item]:
    """What `find_items` gave, as a network with that many `channels` takes it. None stands for any number.

    A folder is decided as a whole, so that a case which lacks a file is an error, not a grey image.
    """
    by_path = {item.image: item for item in items}
    masked = any(item.mask for item in items)
    choice = items[0].numbered if items else "auto"
    folders: dict[Path, Cases] = defaultdict(dict)
    for first, files in numbered_cases(path for item in items for path in item.files).items():
        # Files that each have a mask are separate images.
        if not masked or [path for path in files if path in by_path] == [first]:
            folders[first.parent][first] = files
    joined, names = [], {item.name.casefold() for item in items}
    for cases in folders.values():
        count = 1 if choice == "separate" else _channel_count(cases, channels, masked or choice == "join")
        for first, files in cases.items() if count > 1 else ():
            item, *_ = [by_path.pop(path) for path in files if path in by_path]
            name = item.name[: item.name.rfind("/") + 1] + without_extension(first.name).removesuffix("_0000")
            if name.casefold() in names:
                name = item.name
            names.add(name.casefold())
            others = (channel_file(first, number) for number in range(1, max(count, files_needed(files))))
            joined.append(replace(item, name=name, image=first, channel_files=tuple(others)))
    if unused := [path.name for item in by_path.values() for path in item.channel_files]:
        left = some(unused)
        warn(LeftOut(f"images left out, being neither paired nor channels that the network takes: {left}"))
    alone = [replace(item, channel_files=()) for item in by_path.values()]
    return sorted([*alone, *joined], key=lambda item: item.name)


def _channel_count(cases: Cases, channels: int | None, known: bool) -> int:
    """The files of each image in one folder. `known` says that masks, or the user, tie them together."""
    counts = Counter(map(files_needed, cases.values()))
    usual = max(counts, key=lambda count: (counts[count], count))
    folder = next(iter(cases)).parent
    # One grey file fits a network of one channel or of three, and no other.
    count = channels if channels not in (None, 3) else usual
    if count is None or not 1 < count <= MAX_CHANNEL_FILES or channels not in (None, count):
        return 1
    if (dims := _dims_if_grey(files[0] for files in cases.values())) is None:
        return 1
    if known or channels not in (None, 3) or folder.absolute().name.lower() in _NNUNET_FOLDERS:
        return count
    if channels == 3 and dims == 3:
        return count
    if channels == 3 and all(len(files) == 3 for files in cases.values()):
        names = some([path.name for path in next(iter(cases.values()))])
        raise InputError(
            f"{names} in {folder} may be the channels of one image, or three grey images; give "
            "--channel-files join or --channel-files separate"
        )
    return 1


def _dims_if_grey(paths: Iterable[Path]) -> int | None:
    """The spatial axes of the first file that opens, or None if it has several channels."""
    for path in paths:
        with suppress(InputError), open_image(path) as source:
            return len(source.shape) if source.channels == 1 else None
    return None
