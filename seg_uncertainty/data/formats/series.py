"""A DICOM series as one volume. Its results are NIfTI, and its labels a DICOM SEG too."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.data.formats.dicom_files import (
    CONVERT,
    Slice,
    dicom_files,
    is_dicom,
    is_mask,
    is_series,
    read_header,
    reading_dicom,
    slice_of,
    sort_folder,
)
from seg_uncertainty.data.formats.itk import itk_reader
from seg_uncertainty.data.formats.scan import LPS_TO_RAS, Scan, VolumeGeometry, library
from seg_uncertainty.data.formats.seg_writer import write_seg
from seg_uncertainty.data.formats.source import ImageSource, Maps, Pixels, ResultFiles, find_valid
from seg_uncertainty.data.formats.volume import VolumeSource

# Positions are rounded, so a slice may lie this share of a voxel from its place in an even stack.
_ROUNDING = 0.2


class SeriesFormat(VolumeSource):
    """Opens a series. Called itself, it opens one's results."""

    extensions = ()
    kind, marker_suffix, copy_suffixes = "series", ".ser", (".seg.dcm",)

    @classmethod
    def open(cls, path: Path, mask: bool) -> ImageSource | None:
        return SeriesSource(path, mask=mask) if is_series(path) or is_dicom(path) else None

    @classmethod
    def files(cls, path: Path) -> list[Path]:
        """With those of any other series in its folder, since only their headers would tell them apart."""
        return dicom_files(_folder(path)) if is_series(path) else []


class SeriesSource(SeriesFormat):
    """The slices, rescaled and in order of position. The axes are columns, rows and slices, as in ITK."""

    def __init__(self, path: Path, *, mask: bool = False) -> None:
        Scan.__init__(self, path, mask=mask)
        *_, nibabel = (
            library(name, path, "DICOM") for name in ("pydicom", "SimpleITK", "highdicom", "nibabel")
        )
        self.slices, affine = _stack(path, _slices(path))
        columns, rows, self.channels = self.slices[0].size
        self.shape = (columns, rows, len(self.slices))
        self.dtype = np.result_type(*{slice.dtype for slice in self.slices})
        self._check_size("convert it to NIfTI, and crop or resample that")
        header, affine = nibabel.Nifti1Header(), LPS_TO_RAS @ affine
        header.set_xyzt_units("mm")
        header.set_sform(affine, "scanner")
        header.set_qform(affine, "scanner")
        if not np.allclose(header.get_qform(), affine, atol=1e-2):
            header["qform_code"] = 0  # it cannot hold the shear of a tilted gantry
        self.geometry = VolumeGeometry(affine, True, header)
        self._measure(self.slices[0].sides, 1.0)

    def write_results(self, files: ResultFiles, labels: np.ndarray, maps: Maps) -> None:
        super().write_results(files, labels, maps)
        name = files.labels.name.removesuffix(self.label_suffix) + self.copy_suffixes[0]
        write_seg(files.labels.with_name(name), labels, files.code.classes, self.slices, self.geometry.affine)

    def _decode(self) -> Pixels:
        itk = library("SimpleITK", self.path, "DICOM")
        columns, rows, count = self.shape
        voxels = np.empty((count, rows, columns, self.channels), self.dtype)
        # One at a time, because each has a rescaling of its own, and ITK's series take the first one's type.
        for index, slice in enumerate(self.slices):
            with reading_dicom(slice.path):
                pixels = itk.GetArrayFromImage(itk_reader(slice.path, "GDCMImageIO").Execute())
                voxels[index] = pixels.reshape(voxels.shape[1:])
        voxels = np.ascontiguousarray(voxels.swapaxes(0, 2))
        return voxels, find_valid(voxels)


def _folder(path: Path) -> Path:
    return path if os.path.isdir(path) else path.parent


def _slices(path: Path) -> list[Slice]:
    if is_series(path):
        found = sort_folder(_folder(path)).series
        if path not in found:
            names = ", ".join(each.name for each in list(found)[:5]) or "none"
            raise InputError(f"{path} is not one DICOM series; {_folder(path)} holds {names}")
        return found[path]
    with reading_dicom(path):
        if is_mask(header := read_header(path)):
            raise InputError(f"{path} is a DICOM mask; give it as --masks, and its series as --images")
        if slice := slice_of(path, header):
            return [slice]
    raise InputError(f"{path} is not a slice with a position in the patient; {CONVERT}")


def _stack(path: Path, slices: Sequence[Slice]) -> tuple[list[Slice], np.ndarray]:
    """The slices in order, and the affine from voxels to LPS. Thickness counts only for a lone slice."""
    first = slices[0]
    for other in slices:
        if other.size != first.size or not other.is_parallel(first) or not _like(other.sides, first.sides):
            raise InputError(
                f"{path} is no volume: {first.path.name} and {other.path.name} differ in size or plane; "
                "give each stack of slices a folder of its own, and remove localisers"
            )
    directions = np.reshape(first.directions, (2, 3))
    normal = np.cross(*directions)
    slices = sorted(slices, key=lambda slice: float(normal @ slice.position))
    positions = np.array([slice.position for slice in slices])
    step = normal * (first.thickness or 1.0)
    if len(slices) > 1:
        step = (positions[-1] - positions[0]) / (len(slices) - 1)
        _check_gaps(path, slices, np.diff(positions @ normal))
    affine = np.eye(4)
    affine[:3] = np.column_stack([*(directions * np.array(first.sides)[:, None]), step, positions[0]])
    offsets = np.linalg.solve(affine[:3, :3], (positions - positions[0]).T).T
    offsets[:, 2] -= np.arange(len(slices))
    if (strays := np.abs(offsets).max(axis=1)).max() > _ROUNDING:
        raise InputError(
            f"the slices of {path} are not evenly spaced, most of all {slices[strays.argmax()].path.name}; "
            "resample the series to NIfTI"
        )
    return slices, affine


def _like(sides: Sequence[float], others: Sequence[float]) -> bool:
    return all(abs(side / other - 1) < 1e-3 for side, other in zip(sides, others, strict=True))


def _check_gaps(path: Path, slices: Sequence[Slice], gaps: np.ndarray) -> None:
    def between(index: int) -> str:
        return f"{slices[index].path.name} and {slices[index + 1].path.name}"

    if gaps.min() < 1e-3:
        raise InputError(
            f"{path} has several slices at one position, such as {between(int(gaps.argmin()))}; remove "
            "copies, or give each echo or time a folder of its own"
        )
    usual = np.sort(gaps)[(len(gaps) - 1) // 2]
    # Two slices are evenly spaced whatever lay between them.
    if len(slices) == 2 and abs(slices[0].number - slices[1].number) > 1 and slices[0].thickness:
        usual = max(slices[0].thickness, usual / abs(slices[0].number - slices[1].number))
    if gaps[widest := int(gaps.argmax())] > 1.5 * usual:
        raise InputError(
            f"{path} has a gap of {gaps.max():.4g} mm between {between(widest)}, where {usual:.4g} mm "
            "is expected; add the missing slices, or resample the series to NIfTI"
        )
