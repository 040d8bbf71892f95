"""NRRD and MetaImage volumes, through SimpleITK."""

import errno
import math
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from seg_uncertainty.core.atomic import atomic_path
from seg_uncertainty.core.errors import InputError, import_extra
from seg_uncertainty.data.formats.scan import LPS_TO_RAS, Scan, VolumeGeometry, library
from seg_uncertainty.data.formats.source import Pixels, find_valid

# Headers whose voxels lie in another file, and the field that names it.
DETACHED = (".nhdr", ".mhd")
_VOXEL_FILE = re.compile(rb"^(?:ElementDataFile *=|data ?file:)(.+)", re.MULTILINE)
# ITK passes over this field, and would take microns for millimetres.
_UNIT = re.compile(rb'^(?:space )?units: *(?:"" *)?"([^"]+)"', re.MULTILINE)
_MILLIMETRES = {"m": 1000.0, "cm": 10.0, "mm": 1.0, "nm": 1e-6}
_MILLIMETRES |= dict.fromkeys(("um", "µm", "μm", "micron", "microns"), 1e-3)


class ItkSource(Scan):
    """A volume with its axes as stored. Vector components, and axes beyond the third, are channels."""

    title: str
    image_io: str

    def __init__(self, path: Path, *, mask: bool = False) -> None:
        super().__init__(path, mask=mask)
        self._itk = itk = library("SimpleITK", path, f"a {self.title} volume")
        self._reader = header = itk_reader(path, self.image_io)
        dims, size = header.GetDimension(), header.GetSize()
        self.shape = (*size, 1)[:3]
        self.channels = math.prod(size[3:]) * header.GetNumberOfComponents()
        self.dtype = itk.GetArrayFromImage(itk.Image([1, 1], header.GetPixelID())).dtype
        self._check_size("crop or resample it")
        affine, space = np.eye(4), min(dims, 3)
        steps = np.reshape(header.GetDirection(), (dims, dims)) * header.GetSpacing()
        affine[:space, :space], affine[:space, 3] = steps[:space, :space], header.GetOrigin()[:space]
        # ITK gives the identity to an array that was saved with no place.
        measured = not np.array_equal(affine, np.eye(4))
        self.geometry = VolumeGeometry(LPS_TO_RAS @ affine, measured and self._has_space())
        self._measure(header.GetSpacing(), self._unit() if measured else None)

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

    def _unit(self) -> float | None:
        return 1.0

    def _decode(self) -> Pixels:
        try:
            image = self._reader.Execute()
        except RuntimeError as error:
            if "allocate" in str(error):
                raise MemoryError from error
            beside = ", or the file that it names is missing" * (self.path.suffix.lower() in DETACHED)
            raise ValueError(f"its voxels cannot be read{beside}") from None
        dims, stored = image.GetDimension(), self._itk.GetArrayViewFromImage(image)
        # The view dies with the image, so it is always copied.
        voxels = np.array(stored.transpose(*range(dims)[::-1], *range(dims, stored.ndim)), order="C")
        voxels = voxels.reshape(*self.shape, self.channels)
        return voxels, find_valid(voxels)

    def _write(self, path: Path, values: np.ndarray) -> None:
        write_itk(path, values, self.geometry.affine, {})


class NrrdSource(ItkSource):
    title, image_io, extensions = "NRRD", "NrrdImageIO", (".nrrd", ".nhdr")
    kind, label_suffix, map_suffix, marker_suffix = "nrrd", ".nrrd", ".{map}.nrrd", ".nrd"
    probability_suffix = ".nrrd"

    def _has_space(self) -> bool:
        return self._reader.HasMetaDataKey("NRRD_space")

    def _unit(self) -> float | None:
        named = _UNIT.search(header_text(self.path))
        return _MILLIMETRES.get(named[1].decode(errors="replace")) if named else 1.0


class MetaImageSource(ItkSource):
    title, image_io, extensions = "MetaImage", "MetaImageIO", (".mha", ".mhd")
    kind, label_suffix, map_suffix, marker_suffix = "metaimage", ".mha", ".{map}.mha", ".mha"
    probability_suffix = ".mha"


def header_text(path: Path) -> bytes:
    """The start of it, for what ITK does not tell. A file that cannot be read is reported when it is used."""
    if os.path.isfile(path):
        with suppress(OSError), path.open("rb") as file:
            return file.read(2**16).partition(b"\n\n")[0]
    return b""


def write_itk(path: Path, values: np.ndarray, affine: np.ndarray, notes: dict[str, str]) -> None:
    """In the format that the path names. The affine leads to RAS, and the notes go into the header."""
    itk, affine = import_extra("SimpleITK", "medical"), LPS_TO_RAS @ affine
    image = itk.GetImageFromArray(values.swapaxes(0, 2), isVector=values.ndim == 4)
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    image.SetSpacing(spacing.tolist())
    image.SetOrigin(affine[:3, 3].tolist())
    image.SetDirection((affine[:3, :3] / spacing).ravel().tolist())
    for key, text in notes.items():
        image.SetMetaData(key, text)
    with atomic_path(path) as partial:
        try:
            itk.WriteImage(image, _text(partial), useCompression=True, compressionLevel=1)
        except RuntimeError as error:
            raise OSError(errno.EIO, "Cannot write; the disk may be full") from error


def itk_reader(path: Path, image_io: str) -> Any:
    """One that has read the header. ITK's own messages are mostly the paths of its source code."""
    path.open("rb").close()
    reader = library("SimpleITK", path, "a scan").ImageFileReader()
    reader.SetImageIO(image_io)
    reader.SetFileName(_text(path))
    try:
        reader.ReadImageInformation()
    except RuntimeError:
        raise ValueError("its header cannot be read") from None
    return reader


def _text(path: Path) -> str:
    if re.search("[\ud800-\udfff]", text := str(path)):
        raise InputError(f"{path} has a name that is not UTF-8, which SimpleITK cannot open; rename it")
    return text
