"""Finding the image files under a folder, and naming them."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from seg_uncertainty.core.errors import InputError, LeftOut, warn
from seg_uncertainty.core.result_folders import is_result_folder, our_folders
from seg_uncertainty.data.formats import extensions, files_of
from seg_uncertainty.data.formats.dicom_files import CONVERT, is_dicom, is_series, sort_folder
from seg_uncertainty.data.formats.itk import DETACHED
from seg_uncertainty.data.formats.source import check_link

# Images that we cannot read. Other files, such as notes and sidecars, are passed over in silence.
_UNREAD = {
    "pictures": "apng avif dds exr hdr heic heif j2k jp2 jpe jpf jpx jxl mpo pbm pcx pfm pgm pnm ppm psd tga",
    "cameras": "arw cr2 cr3 dng nef orf raf raw rw2",
    "films": "avi m4v mkv mov mp4 mpeg mpg webm wmv",
    "scans": "gipl img mgh mgz mnc rec vtk",
    "slides": "bif isyntax mrxs ndpi qptiff scn svslide vms vmu vsi",
    "microscopes": "btf czi dm3 dm4 dv ims lif lsm mrc nd2 oib oif oir stk tf2 tf8 zvi",
    "maps": "bil bip bsq dem ecw fit fits grib grib2 gtiff hgt nc nitf ntf sid vrt",
    "arrays": "h5 hdf hdf5 mat n5 npy npz zarr",
}
_UNREAD_SUFFIXES = frozenset(f".{suffix}" for row in _UNREAD.values() for suffix in row.split())
_READ = "we read PNG, JPEG, TIFF, SVS, BMP, GIF, WebP, NIfTI, NRRD, MetaImage and DICOM series"
_LITTER = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")
# Folders that are one array.
_STORES = (".zarr", ".n5")


@dataclass(frozen=True, slots=True)
class Found:
    """A file. `folders` and `stem` are what it is paired by: its path, less a pattern's fixed text.

    A DICOM series counts as one, and its `relative` ends in a slash.
    """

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
    if root.is_file() and root.name.upper() == "DICOMDIR":
        raise InputError(f"{root} only lists DICOM files; give --{plural} its folder")
    if root.is_file() and root.suffix.lower() == ".shp":
        raise InputError(f"{root} is a shapefile; save it as a GeoPackage or as GeoJSON, to use it as a mask")
    if root.is_file() or (is_series(root) and not root.is_dir()):
        return [Found(root, relative_name(root, root), (), "").as_named()]
    if not root.is_dir():
        check_link(root)
        raise InputError(f"{root} does not exist; give --{plural} a folder or a file")
    matcher = _compile(pattern) if pattern else None
    others: Counter[str] = Counter()
    unread: dict[Path, str] = {}
    unreached: list[str] = []
    localisers, strays, split = list[Path](), list[Path](), list[str]()
    found, unmatched, known = [], [], extensions() + more
    skipped = frozenset(os.path.realpath(folder) for folder in exclude) - {os.path.realpath(root)}
    dicom: dict[Path, list[str]] = defaultdict(list)
    voxel_files: set[Path] = set()

    def take(path: Path, relative: str, key: str | None) -> None:
        if key is None:
            unmatched.append(relative)
        else:
            *folders, stem = key.split("/")
            found.append(Found(path, relative, tuple(filter(None, folders)), stem))

    for relative in _walk(root, "", skipped, unreached):
        if relative.lower().endswith(known):
            take(root / relative, relative, _key(relative, matcher))
            if relative.lower().endswith(DETACHED):
                voxel_files.update(files_of(root / relative))
        elif is_dicom(root / relative):
            others["DICOM"] += 1
            dicom[(root / relative).parent].append(relative)
        else:
            others[Path(relative).suffix.lower() or "no extension"] += 1
            if not os.path.exists(root / relative):
                unreached.append(f"{relative} (a link that leads nowhere)")
            elif _key(relative, matcher) is not None and (kind := _unread_kind(relative)):
                unread[root / relative] = kind
    for folder, relatives in dicom.items():
        chosen = {root / relative for relative in relatives if _key(relative, matcher) is not None}
        try:
            scans = sort_folder(folder)
        except InputError as error:  # the extra is missing
            unread |= dict.fromkeys(chosen, "DICOM")
            read = f"for DICOM, {error}"
            continue
        for path in scans.series if flag == "image" else scans.masks:
            key = _key(relative := relative_name(path, root), matcher)
            # A pattern may also name a series by its files.
            if key is None and any(slice.path in chosen for slice in scans.series.get(path, ())):
                key = without_extension(relative)
            take(path, relative, key)
        strays += [path for path in scans.unread if path in chosen]
        if flag == "image":
            localisers += scans.localisers
            if sum(len(own) == 1 and own[0].path in chosen for own in scans.series.values()) > 2:
                split.append(str(folder))
    if strays:
        unread |= dict.fromkeys(strays, "DICOM")
        names = some([relative_name(each, root) for each in strays], 3)
        read += f". Damaged, or no slice: {names}; {CONVERT}"
    if split:
        warn(
            f"slices in {some(split, 3)} are each a series of their own, and are mapped one by one; if they "
            "are one scan whose identifiers an anonymiser changed, give them one SeriesInstanceUID"
        )
    if localisers:
        warn(f"left out of {root} as localisers: {some([relative_name(each, root) for each in localisers])}")
    if unreached:
        warn(LeftOut(f"left out of {root}, because they cannot be reached: {some(unreached)}"))
    if unmatched and not found:
        raise InputError(
            f"--{flag}-pattern {pattern!r} matches nothing in {root}, which has {some(unmatched)}"
        )
    if not found:
        held = f" (only {some([kind for kind, _ in others.most_common()])})" if others else ""
        raise InputError(f"{root} holds no {plural}{held}; {read}")
    counts = Counter(kind for path, kind in unread.items() if path not in voxel_files)
    if kinds := [f"{count:,} {kind}" for kind, count in sorted(counts.items())]:
        warn(LeftOut(f"files left out of {root}: {some(kinds, 20)}; {read}"))
    return sorted(found, key=lambda file: file.relative.split("/"))


def relative_name(path: Path, root: Path) -> str:
    """The `relative` of an input at or under `root`."""
    name = path.relative_to(root).as_posix() if path != root else os.path.basename(os.path.abspath(path))
    if not is_series(path):
        return name
    return f"{name}-series/" if path == root and (root / name).is_dir() else f"{name}/"


def result_names(files: Sequence[Found]) -> list[str]:
    """Relative paths, with the extension only where two names would collide on some file system."""
    names = [without_extension(file.relative) for file in files]
    while True:
        counts = Counter(name.casefold() for name in names)
        longer = [
            file.relative.rstrip("/") if counts[name.casefold()] > 1 else name
            for file, name in zip(files, names, strict=True)
        ]
        if longer == names:
            return names
        names = longer


def without_extension(name: str) -> str:
    if name.endswith("/"):
        return name[:-1]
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


def _unread_kind(name: str) -> str | None:
    """What to call an image of a format that we do not read. None for any other file."""
    suffix = os.path.splitext(name.lower().removesuffix(".gz"))[1]
    known = suffix in _UNREAD_SUFFIXES or suffix in extensions()
    return suffix + ".gz" * name.lower().endswith(".gz") if known else None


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
