"""What the formats of scans share: a place in the patient, and results in a file for each map."""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from seg_uncertainty.core.errors import InputError, import_extra
from seg_uncertainty.core.limits import MAX_VALUES
from seg_uncertainty.core.windows import Window
from seg_uncertainty.data.formats.source import ImageSource, Maps, ResultFiles, WriteBands

# DICOM and ITK count towards the patient's left and back, and NIfTI towards the right and front.
LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
_SCANNER = 1  # NIfTI's code


@dataclass(frozen=True, eq=False)
class VolumeGeometry:
    """The `(4, 4)` affine from voxels to RAS, whether the file really says so, and nibabel's header."""

    affine: np.ndarray
    placed: bool
    header: Any = None

    @property
    def placement(self) -> np.ndarray:
        """The affine by which ITK and 3D Slicer place it, and so any mask that they save in another format.

        Unlike nibabel, they prefer a qform to an sform that is not the scanner's, and centre nothing.
        """
        header = self.header
        if header is not None and not (header["qform_code"] or header["sform_code"]):
            return LPS_TO_RAS @ np.diag([*header["pixdim"][1:4], 1.0])
        if header is not None and header["qform_code"] and header["sform_code"] != _SCANNER:
            with suppress(ValueError):
                return header.get_qform()
        return self.affine

    def matches(self, other: "VolumeGeometry", shape: tuple[int, ...]) -> bool:
        """Whether the corners of two grids of this shape lie within half a voxel."""
        corners = np.vstack([np.c_[np.zeros(3), np.diag(shape)], np.ones(4)])
        voxel = np.linalg.norm(self.affine[:3, :3], axis=0).min()
        return bool(np.abs((self.affine - other.affine) @ corners).max() <= voxel / 2)


class Scan(ImageSource):
    """A volume, whose first axis is the one that varies fastest in its file. A format adds `_write`."""

    geometry: VolumeGeometry
    _millilitres: float | None = None

    @property
    def unit(self) -> str:
        return "mL" if self._millilitres else "voxels"

    def pixel_size(self, window: Window) -> float:
        return self._millilitres or 1.0

    @property
    def axis_codes(self) -> str | None:
        if not self._oriented() or not np.isfinite(self.geometry.affine).all():
            return None
        codes = import_extra("nibabel", "medical").aff2axcodes(self.geometry.affine)
        return "".join(codes) if all(codes) else None

    def write_results(self, files: ResultFiles, labels: np.ndarray, maps: Maps) -> None:
        self._write(files.labels, files.code.encode(labels))
        for map, values in maps.items():
            self._write(files.maps[map], values.astype(np.float32, copy=False))

    def write_probabilities(self, path: Path, classes: int, dtype: np.dtype, stack: ExitStack) -> WriteBands:
        if math.prod(self.shape) * classes > MAX_VALUES:
            raise InputError(
                f"{self.path} has {classes} classes for each voxel, above the limit of {MAX_VALUES:,} "
                "values; crop it, or leave out --save-probabilities"
            )
        values = np.empty((*self.shape, classes), np.float32, order="F")
        stack.push(lambda error, *_: None if error else self._write(path, values))
        return lambda window, block: values.__setitem__(window, np.moveaxis(block, 0, -1))

    @classmethod
    def read_maps(cls, paths: Mapping[str, Path]) -> Iterator[tuple[Window, dict[str, np.ndarray]]]:
        yield (), {map: cls(path).read()[0][..., 0] for map, path in paths.items()}

    def _write(self, path: Path, values: np.ndarray) -> None:
        """Labels, a map, or the classes' probabilities along a fourth axis."""
        raise NotImplementedError

    def _oriented(self) -> bool:
        return self.geometry.placed

    def _measure(self, sides: Any, millimetres: float | None) -> None:
        """From a voxel's `sides`, and the mm in a unit of the affine, where that is known."""
        first, second = (*sides, 1)[:2]
        if 0 < first < np.inf and second > 0:
            self.aspect = float(np.clip(second / first, 1 / 16, 16))
        steps = self.geometry.affine[:3, :3] * (millimetres or np.nan)
        if np.isfinite(steps).all() and (volume := abs(np.linalg.det(steps))):
            self._millilitres = float(volume) / 1000
            self.spacing = tuple(np.linalg.norm(steps, axis=0).tolist())


def library(module: str, path: Path, what: str) -> ModuleType:
    """One of the extra `medical`, for a file that is `what`."""
    try:
        return import_extra(module, "medical")
    except InputError as error:
        raise InputError(f"{path} is {what}, and {error}") from error
