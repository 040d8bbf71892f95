"""Finding the image files under a folder, and naming them."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from seg_uncertainty.core.errors import InputError, LeftOut, warn
from seg_uncertainty.core.result_folders import is_result_folder, our_folders
from seg_uncertainty.data.formats import extensions
from seg_uncertainty.data.formats.source import check_link

# Images that we cannot read. Other files, such as notes and sidecars, are passed over in silence.
_UNREAD = {
    "pictures": "apng avif dds exr hdr heic heif j2k jp2 jpe jpf jpx jxl mpo pbm pcx pfm pgm pnm ppm psd tga",
    "cameras": "arw cr2 cr3 dng nef orf raf raw rw2",
    "films": "avi m4v mkv mov mp4 mpeg mpg webm wmv",
    "scans": "dcm dicom gipl ima img mgh mgz mha mhd mnc nhdr nrrd rec vtk",
    "slides": "bif isyntax mrxs ndpi qptiff scn svs svslide vms vmu vsi",
    "microscopes": "btf czi dm3 dm4 dv ims lif lsm mrc nd2 oib oif oir stk tf2 tf8 zvi",
    "maps": "bil bip bsq dem ecw fit fits grib grib2 gtiff hgt nc nitf ntf sid vrt",
    "arrays": "h5 hdf hdf5 mat n5 npy npz zarr",
}
_UNREAD_SUFFIXES = frozenset(f".{suffix}" for row in _UNREAD.values() for suffix in row.split())
_READ = "we read PNG, JPEG, TIFF, BMP, GIF, WebP and NIfTI"
_LITTER = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")
# Folders that are one array.
_STORES = (".zarr", ".n5")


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


def list_files(
    root: Path, pattern: str | None, flag: str, exclude: Sequence[Path] = (), more: tuple[str, ...] = ()
) -> list[Found]:
    """The image files at or under `root` whose paths end like `pattern`, sorted.

    `flag` is for messages. Files with `more` extensions are taken too.
    """
    plural, read = re.sub("y$", "ie", flag) + "s", _READ + "".join(f", or {each}" for each in more)
    if root.is_file():
        return [Found(root, root.name, (), without_extension(root.name))]
    if not root.is_dir():
        check_link(root)
        raise InputError(f"{root} does not exist; give --{plural} a folder or a file")
    matcher = _compile(pattern) if pattern else None
    others: Counter[str] = Counter()
    unread: Counter[str] = Counter()
    unreached: list[str] = []
    found, unmatched, known = [], [], extensions() + more
    skipped = frozenset(os.path.realpath(folder) for folder in exclude) - {os.path.realpath(root)}
    for relative in _walk(root, "", skipped, unreached):
        if not relative.lower().endswith(known):
            others[Path(relative).suffix.lower() or "no extension"] += 1
            if not os.path.exists(root / relative):
                unreached.append(f"{relative} (a link that leads nowhere)")
            elif _key(relative, matcher) is not None and (kind := _unread_kind(root / relative)):
                unread[kind] += 1
        elif (key := _key(relative, matcher)) is None:
            unmatched.append(relative)
        else:
            *folders, stem = key.split("/")
            found.append(Found(root / relative, relative, tuple(filter(None, folders)), stem))
    if unreached:
        warn(LeftOut(f"left out of {root}, because they cannot be reached: {some(unreached)}"))
    if unmatched and not found:
        raise InputError(
            f"--{flag}-pattern {pattern!r} matches nothing in {root}, which has {some(unmatched)}"
        )
    if not found:
        held = f" (only {some([kind for kind, _ in others.most_common()])})" if others else ""
        raise InputError(f"{root} holds no {plural}{held}; {read}")
    if kinds := [f"{count:,} {kind}" for kind, count in sorted(unread.items())]:
        warn(LeftOut(f"files left out of {root}: {some(kinds, 20)}; {read}"))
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


def _walk(folder: Path, prefix: str, skipped: frozenset[str], unreached: list[str]) -> Iterator[str]:
    """Links are followed, except back into a folder that we are inside. Shut subfolders join `unreached`."""
    real = os.path.realpath(folder)
    if real in skipped:
        return
    try:
        entries = sorted((entry.name, _is_folder(entry)) for entry in os.scandir(folder))
    except OSError as error:
        if not prefix:
            raise InputError(f"cannot list {folder}: {error.strerror}") from error
        unreached.append(f"{prefix} ({error.strerror})")
        return
    ours = _our_pictures(folder, {name for name, _ in entries})
    for name, is_folder in entries:
        if name.startswith(".") or name in _LITTER or name in ours:
            continue
        if is_folder:
            yield from _walk(folder / name, f"{prefix}{name}/", skipped | {real}, unreached)
        else:
            yield prefix + name


def _is_folder(entry: os.DirEntry[str]) -> bool:
    # The entry's own test raises for a link that goes round in a circle.
    is_folder = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
    return is_folder and not entry.name.lower().endswith(_STORES)


def _unread_kind(path: Path) -> str | None:
    """What to call an image of a format that we do not read. None for any other file."""
    name = path.name.lower()
    suffix = os.path.splitext(name.removesuffix(".gz"))[1]
    if suffix in _UNREAD_SUFFIXES or suffix in extensions():
        return name[name.rindex(suffix) :]
    # Scanners name their files by a number or a dotted identifier.
    if not suffix[1:].isalpha() and os.path.isfile(path):
        with suppress(OSError), path.open("rb") as file:
            return "DICOM" if file.read(132)[128:] == b"DICM" else None
    return None


def _our_pictures(folder: Path, names: set[str]) -> tuple[str, ...]:
    """Where an earlier command wrote pictures into this folder. They are neither images nor masks."""
    results = our_folders(folder) if "run.json" in names and is_result_folder(folder) else ()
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
