"""What the formats of scans share: a place in the patient."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from seg_uncertainty.core.errors import InputError, import_extra
from seg_uncertainty.core.windows import Window
from seg_uncertainty.data.formats.hounsfield import SOFT_TISSUE, CtWindow, is_hounsfield
from seg_uncertainty.data.formats.source import ImageSource

# DICOM and ITK count towards the patient's left and back, and NIfTI towards the right and front.
LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
_SCANNER = 1  # NIfTI's code


@dataclass(frozen=True, eq=False)
class VolumeGeometry:
    """Where a volume lies.

    Attributes:
        affine: `(4, 4)`, from voxels to RAS, in the file's own unit.
        placed: Whether the file really gives a place, and the affine is no mere default.
        header: nibabel's, for a NIfTI or a DICOM series.
        millimetres: The length of the unit that the file declares, if it declares one.
    """

    affine: np.ndarray
    placed: bool
    header: Any = None
    millimetres: float | None = None

    @property
    def oriented(self) -> bool:
        """Whether the file says which way its axes point."""
        if self.header is None:
            return self.placed
        return bool(self.header["qform_code"] or self.header["sform_code"])

    @property
    def placement(self) -> np.ndarray:
        """The affine by which ITK and 3D Slicer place it, and so any mask that they save in another format.

        Unlike nibabel, they prefer a qform to an sform that is not the scanner's, centre nothing, and turn
        a NIfTI's unit into mm. They pass over the unit of a NRRD.
        """
        header, affine = self.header, self.affine
        if header is not None and not self.oriented:
            affine = LPS_TO_RAS @ np.diag([*header["pixdim"][1:4], 1.0])
        elif header is not None and header["qform_code"] and header["sform_code"] != _SCANNER:
            with suppress(ValueError):
                affine = header.get_qform()
        return _scaled(affine, self._itk_factor)

    def placement_beside(self, scan: "VolumeGeometry") -> np.ndarray:
        """Its placement, in the unit of that scan's."""
        if self.millimetres and scan.millimetres:
            factor = self.millimetres / scan.millimetres
        elif self.header is not None and not self.millimetres:
            factor = 1.0  # a NIfTI that was saved with the scan's affine and nothing else
        else:
            return self.placement
        return _scaled(self.placement, factor * scan._itk_factor / self._itk_factor)  # noqa: SLF001

    def matches(self, other: "VolumeGeometry", shape: tuple[int, ...]) -> bool:
        """Whether the corners of two grids of this shape lie within half a voxel."""
        # Programs copy an affine and forget its unit, or convert it.
        pairs = (self.affine, other.affine), (self.placement, other.placement_beside(self))
        corners = np.vstack([np.c_[np.zeros(3), np.diag(shape)], np.ones(4)])
        for own, others in pairs:
            voxel = np.linalg.norm(own[:3, :3], axis=0).min()
            if np.abs((own - others) @ corners).max() <= voxel / 2:
                return True
        return False

    @property
    def _itk_factor(self) -> float:
        return 1.0 if self.header is None else self.millimetres or 1.0


def _scaled(affine: np.ndarray, factor: float) -> np.ndarray:
    return np.diag([factor, factor, factor, 1.0]) @ affine


class Scan(ImageSource):
    """A volume, whose first axis is the one that varies fastest in its file."""

    geometry: VolumeGeometry
    _millilitres: float | None = None

    @property
    def unit(self) -> str:
        return "mL" if self._millilitres else "voxels"

    def pixel_size(self, window: Window) -> float:
        return self._millilitres or 1.0

    def coordinates(self, points: np.ndarray) -> dict[str, np.ndarray]:
        """Towards the patient's right, front and head, as 3D Slicer shows them."""
        if not self.geometry.oriented:
            return {}
        places = self.geometry.placement[:3] @ np.c_[points, np.ones(len(points))].T
        return dict(zip(("ras_x", "ras_y", "ras_z"), places.round(3), strict=True))

    def ct_window(self) -> CtWindow | None:
        return SOFT_TISSUE if is_hounsfield(self.read()[0]) else None

    @property
    def axis_codes(self) -> str | None:
        if not self.geometry.oriented or not np.isfinite(self.geometry.affine).all():
            return None
        codes = import_extra("nibabel", "medical").aff2axcodes(self.geometry.affine)
        return "".join(codes) if all(codes) else None

    def _measure(self, sides: Any, millimetres: float | None) -> None:
        """From a voxel's `sides`, and the mm in a unit of the affine, where that is known."""
        first, second = (*sides, 1)[:2]
        if 0 < first < np.inf and second > 0:
            self.aspect = float(np.clip(second / first, 1 / 16, 16))
        steps = self.geometry.affine[:3, :3] * (millimetres or np.nan)
        volume = abs(np.linalg.det(steps)) if np.isfinite(steps).all() else 0
        if volume:
            self._millilitres = float(volume) / 1000
            self.spacing = tuple(np.linalg.norm(steps, axis=0).tolist())


def library(module: str, path: Path, what: str) -> ModuleType:
    """One of the extra `medical`, for a file that is `what`."""
    try:
        return import_extra(module, "medical")
    except InputError as error:
        raise InputError(f"{path} is {what}, and {error}") from error
