"""NIfTI volumes."""

import gzip
import math
from pathlib import Path

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.data.formats.hounsfield import CtWindow, declared_window
from seg_uncertainty.data.formats.no_data import find_valid
from seg_uncertainty.data.formats.scan import Scan, VolumeGeometry, library
from seg_uncertainty.data.formats.source import Pixels

# A compressed file that claims more bytes than this, and more than this many times its own, is counted first.
_SMALL, _USUAL_RATIO = 2**26, 16
_WIDEST_WINDOW = 2000
_MILLIMETRES = {1: 1000.0, 2: 1.0, 3: 0.001}  # by NIfTI's codes for m, mm and µm


class NiftiSource(Scan):
    """A NIfTI volume, with its axes as stored and its scaling applied. Axes beyond the third are channels."""

    extensions: tuple[str, ...] = (".nii", ".nii.gz")
    kind = "volume"

    def __init__(self, path: Path, *, mask: bool = False) -> None:
        super().__init__(path, mask=mask)
        nibabel = library("nibabel", path, "a NIfTI volume")
        # nibabel would look for the file under another spelling.
        if not {".nii", ".NII"} & set(path.suffixes[-2:]):
            raise InputError(f"{path} has its extension in mixed letter case; rename it to .nii or .nii.gz")
        image = nibabel.load(path, mmap=False)
        self._voxels = image.dataobj
        stored = image.get_data_dtype()
        # An array that was saved with no place has no code, or the identity.
        coded = image.header["qform_code"] or image.header["sform_code"]
        placed = bool(coded) and not np.array_equal(image.affine, np.eye(4))
        unit = _MILLIMETRES.get(int(image.header["xyzt_units"]) % 8)
        self.geometry = VolumeGeometry(image.affine, placed, image.header, unit)
        self.shape = tuple(int(size) for size in (*image.shape, 1, 1)[:3])
        # NIfTI's colour types are records of bytes.
        self.channels = math.prod(map(int, image.shape[3:])) * (len(stored.names) if stored.names else 1)
        scaled = (self._voxels.slope, self._voxels.inter) != (1, 0)
        self.dtype = np.dtype("uint8" if stored.names else "float32" if scaled else stored.name)
        self.check_size("crop or resample it")
        # A placed scan that names no unit is in mm, as viewers take it.
        self._measure(image.header.get_zooms(), unit or (1.0 if placed else None))

    def ct_window(self) -> CtWindow | None:
        low, high = (float(self.geometry.header[field]) for field in ("cal_min", "cal_max"))
        usual = super().ct_window()
        # Many programs put the range of all the values there, which is no window.
        if usual is None or high - low > _WIDEST_WINDOW:
            return usual
        return declared_window((low + high) / 2, high - low) or usual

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
