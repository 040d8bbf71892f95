"""NIfTI volumes."""

import gzip
import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from seg_uncertainty.core.atomic import atomic_path
from seg_uncertainty.core.errors import InputError, import_extra
from seg_uncertainty.core.limits import MAX_VALUES
from seg_uncertainty.core.windows import Window
from seg_uncertainty.data.formats.source import ImageSource, Maps, Pixels, ResultFiles, WriteBands, find_valid

# A compressed file that claims more bytes than this, and more than this many times its own, is counted first.
_SMALL, _USUAL_RATIO = 2**26, 16


@dataclass(frozen=True, eq=False)
class VolumeGeometry:
    """The voxel-to-world `(4, 4)` affine, and nibabel's header."""

    affine: np.ndarray
    header: Any

    def matches(self, other: "VolumeGeometry", shape: tuple[int, ...]) -> bool:
        """Whether the corners of two grids of this shape lie within half a voxel."""
        corners = np.vstack([np.c_[np.zeros(3), np.diag(shape)], np.ones(4)])
        voxel = np.linalg.norm(self.affine[:3, :3], axis=0).min()
        return bool(np.abs((self.affine - other.affine) @ corners).max() <= voxel / 2)


class VolumeSource(ImageSource):
    """A NIfTI volume, with its axes as stored and its scaling applied. Axes beyond the third are channels."""

    extensions = (".nii", ".nii.gz")
    kind, label_suffix, map_suffix, marker_suffix = "volume", ".nii.gz", ".{map}.nii.gz", ".vol"
    probability_suffix = ".nii.gz"

    def __init__(self, path: Path, *, mask: bool = False) -> None:
        super().__init__(path, mask=mask)
        try:
            nibabel = import_extra("nibabel", "medical")
        except InputError as error:
            raise InputError(f"{path} is a NIfTI volume, and {error}") from error
        # nibabel would look for the file under another spelling.
        if not {".nii", ".NII"} & set(path.suffixes[-2:]):
            raise InputError(f"{path} has its extension in mixed letter case; rename it to .nii or .nii.gz")
        image = nibabel.load(path, mmap=False)
        self._voxels = image.dataobj
        stored = image.get_data_dtype()
        self.geometry = VolumeGeometry(image.affine, image.header)
        self.shape = tuple(int(size) for size in (*image.shape, 1, 1)[:3])
        # NIfTI's colour types are records of bytes.
        self.channels = math.prod(map(int, image.shape[3:])) * (len(stored.names) if stored.names else 1)
        scaled = (self._voxels.slope, self._voxels.inter) != (1, 0)
        self.dtype = np.dtype("uint8" if stored.names else "float32" if scaled else stored.name)
        self._check_size("crop or resample it")
        first, second = (*image.header.get_zooms(), 1)[:2]
        if 0 < first < np.inf and second > 0:
            self.aspect = float(np.clip(second / first, 1 / 16, 16))

        steps = _steps_in_mm(image.header, image.affine)
        self._millilitres = None if steps is None else float(abs(np.linalg.det(steps))) / 1000
        if steps is not None:
            self.spacing = tuple(np.linalg.norm(steps, axis=0).tolist())

    @property
    def unit(self) -> str:
        return "mL" if self._millilitres else "voxels"

    def pixel_size(self, window: Window) -> float:
        return self._millilitres or 1.0

    @property
    def axis_codes(self) -> str | None:
        header, affine = self.geometry.header, self.geometry.affine
        if not (header["qform_code"] or header["sform_code"]) or not np.isfinite(affine).all():
            return None
        codes = import_extra("nibabel", "medical").aff2axcodes(affine)
        return "".join(codes) if all(codes) else None

    def write_results(self, files: ResultFiles, labels: np.ndarray, maps: Maps) -> None:
        self._write(files.labels, files.code.encode(labels), "label")
        for map, values in maps.items():
            self._write(files.maps[map], values.astype(np.float32, copy=False), "none")

    def write_probabilities(self, path: Path, classes: int, dtype: np.dtype, stack: ExitStack) -> WriteBands:
        if math.prod(self.shape) * classes > MAX_VALUES:
            raise InputError(
                f"{self.path} has {classes} classes for each voxel, above the limit of {MAX_VALUES:,} "
                "values; crop it, or leave out --save-probabilities"
            )
        values = np.empty((*self.shape, classes), np.float32, order="F")
        stack.push(lambda error, *_: None if error else self._write(path, values, "none"))
        return lambda window, block: values.__setitem__(window, np.moveaxis(block, 0, -1))

    @classmethod
    def read_maps(cls, paths: Mapping[str, Path]) -> Iterator[tuple[Window, dict[str, np.ndarray]]]:
        yield (), {map: cls(path).read()[0][..., 0] for map, path in paths.items()}

    def _write(self, path: Path, values: np.ndarray, intent: str) -> None:
        nibabel, header = import_extra("nibabel", "medical"), self.geometry.header
        kind = nibabel.Nifti2Image if isinstance(header, nibabel.Nifti2Header) else nibabel.Nifti1Image
        # Only the geometry is kept: the scan's scaling, display range and notes are not true of a result.
        image = kind(values, None)
        for key in (
            *("qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
            *("sform_code", "srow_x", "srow_y", "srow_z", "xyzt_units"),
        ):
            image.header[key] = header[key]
        image.header["pixdim"][:4] = header["pixdim"][:4]
        image.header.set_intent(intent)
        with atomic_path(path) as partial:
            image.to_filename(partial)

    def _check_stored(self) -> None:
        """nibabel takes the memory that the header asks for, and only then finds the file too short."""
        end = self._voxels.offset + math.prod(map(int, self._voxels.shape)) * self._voxels.dtype.itemsize
        size = self.path.stat().st_size
        if self.path.suffix.lower() == ".gz":
            if end <= max(_SMALL, size * _USUAL_RATIO):
                return
            with gzip.open(self.path) as file:
                size = file.seek(end)
        if size < end and self.path.suffix.lower() in (".nii", ".gz"):
            raise ValueError(f"it holds {size:,} bytes, and its header claims {end:,}")

    def _decode(self) -> Pixels:
        self._check_stored()
        voxels = np.asanyarray(self._voxels)
        if voxels.dtype.names:
            voxels = structured_to_unstructured(voxels)
        if self._mask and self._voxels.slope != 1:
            # Ids saved through a scale factor come back a little off.
            voxels = np.where(
                np.abs(voxels - voxels.round()) <= abs(self._voxels.slope), voxels.round(), voxels
            )
        voxels = np.ascontiguousarray(voxels, self.dtype).reshape(*self.shape, self.channels)
        return voxels, find_valid(voxels)


def _steps_in_mm(header: Any, affine: np.ndarray) -> np.ndarray | None:
    """A column for a step along each axis. A placed scan that names no unit is in mm, as viewers take it."""
    unit = {1: 1000.0, 2: 1.0, 3: 0.001}.get(int(header["xyzt_units"]) % 8)
    # An array that was saved with no place has no code, or the identity.
    placed = (header["qform_code"] or header["sform_code"]) and not np.array_equal(affine, np.eye(4))
    steps = affine[:3, :3] * (unit or 1.0)
    return steps if (unit or placed) and np.isfinite(steps).all() and np.linalg.det(steps) else None
