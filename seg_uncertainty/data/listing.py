"""Finding the image files under a folder, and naming them."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from seg_uncertainty.core.console import waiting
from seg_uncertainty.core.errors import InputError, LeftOut, warn
from seg_uncertainty.core.result_folders import SELECTION, exported_pictures, is_result_folder, our_folders
from seg_uncertainty.data.formats import extensions, files_of
from seg_uncertainty.data.formats.dicom_files import CONVERT, is_dicom, is_series, sort_folder
from seg_uncertainty.data.formats.itk import DETACHED
from seg_uncertainty.data.formats.source import check_link
from seg_uncertainty.data.formats.video import (
    VIDEO_EXTENSIONS,
    contents_of,
    damage_error,
    frame_names,
    is_frame_name,
    is_video,
)

# Images that we cannot read. Other files, such as notes and sidecars, are passed over in silence.
_UNREAD = {
    "pictures": "apng avif dds exr hdr heic heif j2k jp2 jpe jpf jpx jxl mpo pbm pcx pfm pgm pnm ppm psd tga",
    "cameras": "arw cr2 cr3 dng nef orf raf raw rw2",
    "videos": " ".join(extension[1:] for extension in VIDEO_EXTENSIONS),
    "scans": "gipl img mgh mgz mnc rec vtk",
    "slides": "bif isyntax mrxs ndpi qptiff scn svslide vms vmu vsi",
    "microscopes": "btf czi dm3 dm4 dv ims lif lsm mrc nd2 oib oif oir stk tf2 tf8 zvi",
    "maps": "bil bip bsq dem ecw fit fits grib grib2 gtiff hgt nc nitf ntf sid vrt",
    "arrays": "h5 hdf hdf5 mat n5 npy npz zarr",
}
_UNREAD_SUFFIXES = frozenset(f".{suffix}" for row in _UNREAD.values() for suffix in row.split())
_READ = "we read PNG, JPEG, TIFF, SVS, BMP, GIF, WebP, NIfTI, NRRD, MetaImage and DICOM series"
_VIDEOS = "to map the videos in a folder, give --images their folder and add --every N"
_LITTER = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")
# Folders that are one array.
_STORES = (".zarr", ".n5")


@dataclass(frozen=True, slots=True)
class FoundFile:
    """A file. `folders` and `stem` are what it is paired by: its path, less a pattern's fixed text.

    A DICOM series counts as one, and its `relative` ends in a slash.
    """

    path: Path
    relative: str
    folders: tuple[str, ...] = field(compare=False)
    stem: str = field(compare=False)

    def as_named(self) -> "FoundFile":
        """The same file, to be paired by its whole path."""
        *folders, stem = without_extension(self.relative).split("/")
        return FoundFile(self.path, self.relative, tuple(folders), stem)


def list_files(
    root: Path, pattern: str | None, flag: str, exclude: Sequence[Path] = (), more: tuple[str, ...] = ()
) -> list[FoundFile]:
    """The image files at or under `root` whose paths end like `pattern`, sorted.

    `flag` is for messages. Files with `more` extensions are taken too.
    """
    plural = re.sub("y$", "ie", flag) + "s"
    if root.is_file() and root.name.upper() == "DICOMDIR":
        raise InputError(f"{root} only lists DICOM files; give --{plural} its folder")
    if root.is_file() and root.suffix.lower() == ".shp":
        raise InputError(f"{root} is a shapefile; save it as a GeoPackage or as GeoJSON, to use it as a mask")
    if root.is_file() or (is_series(root) and not root.is_dir()):
        return [FoundFile(root, relative_name(root, root), (), "").as_named()]
    if not root.is_dir():
        check_link(root)
        raise InputError(f"{root} does not exist; give --{plural} a folder or a file")

    listing = _Listing(root, pattern, more)
    skipped = frozenset(os.path.realpath(folder) for folder in exclude) - {os.path.realpath(root)}
    for relative in _walk(root, "", skipped, listing.unreached):
        listing.add(relative)
    listing.add_dicom(images=flag == "image")

    if listing.localisers:
        warn(f"left out of {root} as localisers: {some(listing.localisers)}")
    if listing.unreached:
        warn(LeftOut(f"left out of {root}, because they cannot be reached: {some(listing.unreached)}"))
    if listing.unmatched and not listing.found:
        raise InputError(
            f"--{flag}-pattern {pattern!r} matches nothing in {root}, which has {some(listing.unmatched)}"
        )
    if not listing.found:
        held = f" (only {some([kind for kind, _ in listing.others.most_common()])})" if listing.others else ""
        raise InputError(f"{root} holds no {plural}{held}; {listing.advice}")
    if unread := listing.unread_counts():
        warn(LeftOut(f"files left out of {root}: {some(unread, 20)}; {listing.advice}"))
    return sorted(listing.found, key=lambda file: file.relative.split("/"))


def list_images(
    root: Path, pattern: str | None, exclude: Sequence[Path], every: int | None
) -> list[FoundFile]:
    """As `list_files`, with one in `every` frames in place of each video."""
    files = list_files(root, pattern, "image", exclude, VIDEO_EXTENSIONS if every else ())
    if every and not any(is_video(file.path) for file in files):
        raise InputError(f"--every chooses among the frames of videos, and {root} has none; leave it out")
    images = []
    for file in files:
        if not is_video(file.path):
            images.append(file)
            continue
        with waiting(f"counting the frames of {file.relative}"):
            names = frame_names(file.path, every or 1)
        if file.path == root and not contents_of(root).frames:
            raise damage_error(root)
        folders = (*file.folders, file.stem)
        images += [FoundFile(file.path / name, f"{file.relative}/{name}", folders, name) for name in names]
    return images


class _Listing:
    """Sorts the files under a folder into those that we take, and those that the user should hear of.

    Attributes:
        unmatched: The images that the pattern leaves out.
        others: How many files there are of each extension that is not an image's.
        advice: What to say of images that we cannot read.
    """

    def __init__(self, root: Path, pattern: str | None, more: tuple[str, ...]) -> None:
        self._root, self._extensions = root, extensions() + more
        self._matcher = _compile(pattern) if pattern else None
        self.found: list[FoundFile] = []
        self.unmatched: list[str] = []
        self.unreached: list[str] = []
        self.localisers: list[str] = []
        self.others: Counter[str] = Counter()
        self.advice = _READ + "".join(f", or {each}" for each in more)
        self._unread: dict[Path, str] = {}
        self._voxel_files: set[Path] = set()
        self._dicom: dict[Path, list[str]] = defaultdict(list)

    def add(self, relative: str) -> None:
        path, key = self._root / relative, _key(relative, self._matcher)
        if relative.lower().endswith(self._extensions):
            self._take(path, relative, key)
            if relative.lower().endswith(DETACHED):
                self._voxel_files.update(files_of(path))
        elif is_dicom(path):
            self.others["DICOM"] += 1
            self._dicom[path.parent].append(relative)
        else:
            self.others[path.suffix.lower() or "no extension"] += 1
            if not os.path.exists(path):
                self.unreached.append(f"{relative} (a link that leads nowhere)")
            elif key is not None and (kind := _unread_kind(relative)):
                self._unread[path] = kind
                if is_video(path) and _VIDEOS not in self.advice:
                    self.advice += f"; {_VIDEOS}"

    def add_dicom(self, *, images: bool) -> None:
        """Once all files are known: the series among them, or else the masks."""
        root, strays = self._root, list[Path]()
        for folder, relatives in self._dicom.items():
            chosen = {root / relative for relative in relatives if _key(relative, self._matcher) is not None}
            try:
                scans = sort_folder(folder)
            except InputError as error:  # the extra is missing
                self._unread |= dict.fromkeys(chosen, "DICOM")
                self.advice = f"for DICOM, {error}"
                continue
            for path in scans.series if images else scans.masks:
                relative = relative_name(path, root)
                key = _key(relative, self._matcher)
                # A pattern may also name a series by its files.
                if key is None and any(slice.path in chosen for slice in scans.series.get(path, ())):
                    key = without_extension(relative)
                self._take(path, relative, key)
            strays += [path for path in scans.unread if path in chosen]
            if images:
                self.localisers += [relative_name(path, root) for path in scans.localisers]
        if strays:
            self._unread |= dict.fromkeys(strays, "DICOM")
            names = some([relative_name(path, root) for path in strays], 3)
            self.advice += f". Damaged, or no slice: {names}; {CONVERT}"

    def unread_counts(self) -> list[str]:
        """For a message: how many images there are of each kind that we cannot read."""
        counts = Counter(kind for path, kind in self._unread.items() if path not in self._voxel_files)
        return [f"{count:,} {kind}" for kind, count in sorted(counts.items())]

    def _take(self, path: Path, relative: str, key: str | None) -> None:
        if key is None:
            self.unmatched.append(relative)
        else:
            *folders, stem = key.split("/")
            self.found.append(FoundFile(path, relative, tuple(filter(None, folders)), stem))


def relative_name(path: Path, root: Path) -> str:
    """The `relative` of an input at or under `root`."""
    name = path.relative_to(root).as_posix() if path != root else os.path.basename(os.path.abspath(path))
    if not is_series(path):
        return name
    return f"{name}-series/" if path == root and (root / name).is_dir() else f"{name}/"


def result_names(files: Sequence[FoundFile]) -> list[str]:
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
    if is_frame_name(name):
        video, _, number = name.rpartition("/")
        return f"{os.path.splitext(video)[0]}/{number}"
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
    ours = _our_pictures(folder, {name for name, _ in entries}, given=not prefix)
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
    if suffix not in _UNREAD_SUFFIXES and suffix not in extensions():
        return None
    return f"{suffix}.gz" if name.lower().endswith(".gz") else suffix


def _our_pictures(folder: Path, names: set[str], *, given: bool) -> tuple[str, ...]:
    """Where an earlier command wrote pictures into this folder. They are neither images nor masks."""
    ours: tuple[str, ...] = ()
    if "run.json" in names and is_result_folder(folder):
        ours += our_folders(folder)
    if SELECTION in names:
        ours += exported_pictures(folder, given=given)
    if "train.json" in names:
        ours += ("loss.png",)
    return ours


def _compile(pattern: str) -> re.Pattern[str]:
    """`*` stays within a name, and `**/` is any folders. The pattern may start in any folder."""
    text = pattern.replace("\\", "/").removeprefix("./").removeprefix("**/")
    wildcards = {"**/": "((?:[^/]+/)*)", "*": "([^/]*)", "/": "(/)"}
    pieces = [wildcards.get(part) or re.escape(part) for part in re.split(r"(\*\*/|\*|/)", text)]
    return re.compile("((?:[^/]+/)*)" + "".join(pieces), re.IGNORECASE)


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
