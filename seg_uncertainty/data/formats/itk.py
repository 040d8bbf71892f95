"""NRRD and MetaImage volumes.

SimpleITK reads them. We write them ourselves, since it does not report a disk that fills as the file closes.
"""

import math
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from isal import isal_zlib

from seg_uncertainty.core.atomic import atomic_path
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.data.formats.no_data import find_valid
from seg_uncertainty.data.formats.scan import LPS_TO_RAS, Scan, VolumeGeometry, library
from seg_uncertainty.data.formats.source import Pixels

# Headers whose voxels lie in another file, and the field that names it.
DETACHED = (".nhdr", ".mhd")
_VOXEL_FILE = re.compile(rb"^(?:ElementDataFile *=|data ?file:)(.+)", re.MULTILINE)
# ITK passes over this field, and would take microns for millimetres.
_UNIT = re.compile(rb'^(?:space )?units: *(?:"" *)?"([^"]+)"', re.MULTILINE)
_MILLIMETRES = {"m": 1000.0, "cm": 10.0, "mm": 1.0, "nm": 1e-6}
_MILLIMETRES |= dict.fromkeys(("um", "µm", "μm", "micron", "microns"), 1e-3)
# As NRRD and MetaImage name them.
_TYPES = {
    "uint8": ("unsigned char", "MET_UCHAR"),
    "uint16": ("unsigned short", "MET_USHORT"),
    "float32": ("float", "MET_FLOAT"),
}
_GZIP = 31  # zlib's `wbits` for that format


class ItkSource(Scan):
    """A volume with its axes as stored. Vector components, and axes beyond the third, are channels."""

    title: str
    image_io: str

    def __init__(self, path: Path, *, mask: bool = False) -> None:
        super().__init__(path, mask=mask)
        self._itk = itk = library("SimpleITK", path, f"a {self.title} volume")
        self._reader = header = itk_reader(path, self.image_io)
        dims = header.GetDimension()
        size = header.GetSize()
        self.shape = (*size, 1)[:3]
        self.channels = math.prod(size[3:]) * header.GetNumberOfComponents()
        self.dtype = itk.GetArrayFromImage(itk.Image([1, 1], header.GetPixelID())).dtype
        self.check_size("crop or resample it")
        affine = np.eye(4)
        space = min(dims, 3)
        steps = np.reshape(header.GetDirection(), (dims, dims)) * header.GetSpacing()
        affine[:space, :space], affine[:space, 3] = steps[:space, :space], header.GetOrigin()[:space]
        # ITK gives the identity to an array that was saved with no place.
        measured = not np.array_equal(affine, np.eye(4))
        unit = self._named_unit()
        declared = _MILLIMETRES.get(unit or "")
        self.geometry = VolumeGeometry(LPS_TO_RAS @ affine, measured and self._has_space(), None, declared)
        if unit is not None:
            self._measure(header.GetSpacing(), declared)
        else:
            self._measure(header.GetSpacing(), 1.0 if measured else None)

    @classmethod
    def files(cls, path: Path) -> list[Path]:
        if path.suffix.lower() not in DETACHED or not os.path.isfile(path):
            return []
        named = (path.parent / os.fsdecode(name.strip()) for name in _VOXEL_FILE.findall(header_text(path)))
        return [path, *filter(os.path.isfile, named)]

    def notes(self) -> dict[str, str]:
        """The header's own keys and values."""
        return {key: self._reader.GetMetaData(key) for key in self._reader.GetMetaDataKeys()}

    def _has_space(self) -> bool:
        return True

    def _named_unit(self) -> str | None:
        return None

    def _decode(self) -> Pixels:
        try:
            image = self._reader.Execute()
        except RuntimeError as error:
            if "allocate" in str(error):
                raise MemoryError from error
            detached = self.path.suffix.lower() in DETACHED
            beside = ", or the file that it names is missing" if detached else ""
            raise ValueError(f"its voxels cannot be read{beside}") from None
        dims = image.GetDimension()
        stored = self._itk.GetArrayViewFromImage(image)
        # The view dies with the image, so it is always copied.
        voxels = np.array(stored.transpose(*range(dims)[::-1], *range(dims, stored.ndim)), order="C")
        voxels = voxels.reshape(*self.shape, self.channels)
        return voxels, find_valid(voxels)


class NrrdSource(ItkSource):
    title, image_io, extensions = "NRRD", "NrrdImageIO", (".nrrd", ".nhdr")
    kind = "nrrd"

    def _has_space(self) -> bool:
        return self._reader.HasMetaDataKey("NRRD_space")

    def _named_unit(self) -> str | None:
        named = _UNIT.search(header_text(self.path))
        return named[1].decode(errors="replace") if named else None


class MetaImageSource(ItkSource):
    title, image_io, extensions = "MetaImage", "MetaImageIO", (".mha", ".mhd")
    kind = "metaimage"


def header_text(path: Path) -> bytes:
    """The start of it, for what ITK does not tell. A file that cannot be read is reported when it is used."""
    if os.path.isfile(path):
        with suppress(OSError), path.open("rb") as file:
            return file.read(2**16).partition(b"\n\n")[0]
    return b""


def write_nrrd(
    path: Path,
    values: np.ndarray,
    affine: np.ndarray,
    notes: Mapping[str, str] | None = None,
    millimetres: float | None = None,
    kind: str = "vector",
) -> None:
    """Three axes, and maybe a fourth of this `kind`. The affine leads to RAS, in a unit of `millimetres`."""
    *steps, origin = (f"({_numbers(column, ',')})" for column in (LPS_TO_RAS @ affine)[:3].T)
    sizes, kinds = values.shape[:3], ["domain"] * 3
    if values.ndim == 4:
        sizes, kinds, steps = (values.shape[3], *sizes), [kind, *kinds], ["none", *steps]
    lines = [
        "NRRD0004",
        f"type: {_TYPES[values.dtype.name][0]}",
        f"dimension: {values.ndim}",
        "space: left-posterior-superior",
        f"sizes: {_numbers(sizes)}",
        f"space directions: {' '.join(steps)}",
        f"kinds: {' '.join(kinds)}",
        "endian: little",
        "encoding: gzip",
        f"space origin: {origin}",
    ]
    if millimetres:
        unit = next(name for name, length in _MILLIMETRES.items() if length == millimetres)
        lines.append(f'space units: "{unit}" "{unit}" "{unit}"')
    for key, text in (notes or {}).items():
        lines.append(f"{key}:=" + re.sub(r"\r\n?|\n", r"\\n", text.replace("\\", "\\\\")))
    _write_volume(path, [*lines, ""], isal_zlib.compress(_stored(values), wbits=_GZIP))


def write_metaimage(path: Path, values: np.ndarray, affine: np.ndarray) -> None:
    """As `write_nrrd`."""
    affine = LPS_TO_RAS @ affine
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    voxels = isal_zlib.compress(_stored(values))
    lines = [
        "ObjectType = Image",
        "NDims = 3",
        "BinaryData = True",
        "BinaryDataByteOrderMSB = False",
        "CompressedData = True",
        f"CompressedDataSize = {len(voxels)}",
        f"TransformMatrix = {_numbers((affine[:3, :3] / spacing).T.ravel())}",
        f"Offset = {_numbers(affine[:3, 3])}",
        f"ElementSpacing = {_numbers(spacing)}",
        f"DimSize = {_numbers(values.shape[:3])}",
        f"ElementNumberOfChannels = {math.prod(values.shape[3:])}",
        f"ElementType = {_TYPES[values.dtype.name][1]}",
        "ElementDataFile = LOCAL",
    ]
    _write_volume(path, lines, voxels)


def _numbers(values: Iterable[float], between: str = " ") -> str:
    return between.join(f"{value + 0:.17g}" for value in values)


def _stored(values: np.ndarray) -> memoryview:
    """Components vary fastest, and then the first axis."""
    return np.ascontiguousarray(values.swapaxes(0, 2), values.dtype.newbyteorder("<")).data


def _write_volume(path: Path, header: list[str], voxels: bytes) -> None:
    with atomic_path(path) as partial, partial.open("wb") as file:
        file.write("".join(f"{line}\n" for line in header).encode(errors="replace"))
        file.write(voxels)


def itk_reader(path: Path, image_io: str) -> Any:
    """One that has read the header. ITK's own messages are mostly the paths of its source code."""
    path.open("rb").close()
    if re.search("[\ud800-\udfff]", str(path)):
        raise InputError(f"{path} has a name that is not UTF-8, which SimpleITK cannot open; rename it")
    reader = library("SimpleITK", path, "a scan").ImageFileReader()
    reader.SetImageIO(image_io)
    reader.SetFileName(str(path))
    try:
        reader.ReadImageInformation()
    except RuntimeError:
        raise ValueError("its header cannot be read") from None
    return reader
