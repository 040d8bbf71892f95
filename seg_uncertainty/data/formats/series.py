"""A DICOM series as one volume."""

import os
import tempfile
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from seg_uncertainty.core.errors import InputError, import_extra
from seg_uncertainty.data.formats.dicom_files import (
    CONVERT,
    Slice,
    dicom_files,
    is_dicom,
    is_mask,
    is_series,
    read_header,
    reading_dicom,
    slices_of,
    sort_folder,
    stacked,
)
from seg_uncertainty.data.formats.hounsfield import CtWindow, declared_window
from seg_uncertainty.data.formats.itk import itk_reader
from seg_uncertainty.data.formats.no_data import find_valid
from seg_uncertainty.data.formats.scan import LPS_TO_RAS, Scan, VolumeGeometry, library
from seg_uncertainty.data.formats.source import ImageSource, Pixels

# All that a decoder needs of a header.
_PIXEL_TAGS = (
    *("Rows", "Columns", "NumberOfFrames", "SamplesPerPixel", "PlanarConfiguration", "PixelRepresentation"),
    *("PhotometricInterpretation", "BitsAllocated", "BitsStored", "HighBit", "PixelData"),
)


class SeriesSource(Scan):
    """The slices, rescaled and in order of position. The axes are columns, rows and slices, as in ITK."""

    kind = "series"

    @classmethod
    def open(cls, path: Path, mask: bool) -> ImageSource | None:
        return SeriesSource(path, mask=mask) if is_series(path) or is_dicom(path) else None

    @classmethod
    def files(cls, path: Path) -> list[Path]:
        """With those of any other series in its folder, since only their headers would tell them apart."""
        return dicom_files(_folder(path)) if is_series(path) else []

    def __init__(self, path: Path, *, mask: bool = False) -> None:
        super().__init__(path, mask=mask)
        for name in ("pydicom", "SimpleITK", "highdicom"):
            library(name, path, "DICOM")
        nibabel = library("nibabel", path, "DICOM")
        self.slices, affine = stacked(path, _slices(path))
        columns, rows, self.channels = self.slices[0].size
        self.shape = (columns, rows, len(self.slices))
        self.dtype = np.result_type(*{slice.dtype for slice in self.slices})
        self.check_size("convert it to NIfTI, and crop or resample that")
        header, affine = nibabel.Nifti1Header(), LPS_TO_RAS @ affine
        header.set_xyzt_units("mm")
        header.set_sform(affine, "scanner")
        header.set_qform(affine, "scanner")
        if not np.allclose(header.get_qform(), affine, atol=1e-2):
            header["qform_code"] = 0  # it cannot hold the shear of a tilted gantry
        self.geometry = VolumeGeometry(affine, True, header, millimetres=1.0)
        self._measure(self.slices[0].sides, 1.0)

    def ct_window(self) -> CtWindow | None:
        """That of the middle slice. Of several, a file gives the usual one first."""
        middle = self.slices[len(self.slices) // 2]
        with reading_dicom(middle.path):
            header = read_header(middle.path)
        if header.get("Modality") != "CT" or self.channels > 1:
            return None
        declared = None
        with suppress(LookupError, TypeError, ValueError):
            shared = (header.get("SharedFunctionalGroupsSequence") or [{}])[0]
            stated = (shared.get("FrameVOILUTSequence") or [header])[0]
            tags = ("WindowCenter", "WindowWidth")
            declared = declared_window(*(float(np.ravel(stated[tag].value)[0]) for tag in tags))
        return declared or super().ct_window()

    def _decode(self) -> Pixels:
        columns, rows, count = self.shape
        voxels = np.empty((count, rows, columns, self.channels), self.dtype)
        by_file = defaultdict(list)
        for index, slice in enumerate(self.slices):
            by_file[slice.path].append((index, slice))
        for path, slices in by_file.items():
            with reading_dicom(path):
                frames = _stored_frames(path).reshape(-1, *voxels.shape[1:])
                for index, slice in slices:
                    voxels[index] = frames[slice.frame] * slice.slope + slice.intercept
        voxels = np.ascontiguousarray(voxels.swapaxes(0, 2))
        return voxels, find_valid(voxels)


def _stored_frames(path: Path) -> np.ndarray:
    """A file's numbers, before their rescaling."""
    pydicom = import_extra("pydicom", "medical")
    file = pydicom.dcmread(path, force=True, specific_tags=list(_PIXEL_TAGS))
    if "TransferSyntaxUID" not in file.file_meta:
        implicit, _ = file.original_encoding
        syntax = pydicom.uid.ImplicitVRLittleEndian if implicit else pydicom.uid.ExplicitVRLittleEndian
        file.file_meta.TransferSyntaxUID = syntax
    if file.file_meta.TransferSyntaxUID.is_compressed or file.PhotometricInterpretation == "MONOCHROME1":
        return _decoded_by_itk(file)
    return file.pixel_array


def _decoded_by_itk(pixels: Any) -> np.ndarray:
    """ITK has every codec, and inverts white-is-zero as its conversions do.

    It gets a copy of the pixels alone, because it refuses a whole file for one optional tag that it dislikes.
    """
    pydicom = import_extra("pydicom", "medical")
    itk = import_extra("SimpleITK", "medical")
    pixels.SOPClassUID = pydicom.uid.MultiFrameGrayscaleWordSecondaryCaptureImageStorage
    pixels.SOPInstanceUID = pydicom.uid.generate_uid()
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "pixels.dcm")
        pixels.save_as(copy, enforce_file_format=True)
        return itk.GetArrayFromImage(itk_reader(copy, "GDCMImageIO").Execute())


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
        header = read_header(path)
        if is_mask(header):
            raise InputError(f"{path} is a DICOM mask; give it as --masks, and its series as --images")
        if slices := slices_of(path, header):
            return slices
    raise InputError(f"{path} is not a slice with a position in the patient; {CONVERT}")
