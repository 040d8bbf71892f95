"""The results of a scan: a volume of labels, and one for each map.

Only the geometry is taken from the scan's header. Its scaling is not true of a result, and its notes may
name the patient.
"""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from isal import igzip

from seg_uncertainty.core.atomic import atomic_path
from seg_uncertainty.core.errors import InputError, import_extra
from seg_uncertainty.core.limits import MAX_VALUES
from seg_uncertainty.core.windows import Window
from seg_uncertainty.data.formats.itk import MetaImageSource, NrrdSource, write_metaimage, write_nrrd
from seg_uncertainty.data.formats.nifti import NiftiSource
from seg_uncertainty.data.formats.scan import VolumeGeometry
from seg_uncertainty.data.formats.source import ImageSource
from seg_uncertainty.data.result_formats.base import MapBlocks, Maps, ResultFiles, ResultFormat, WriteBands
from seg_uncertainty.data.result_formats.dicom_seg import write_seg

_NIFTI_GEOMETRY = (
    *("qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
    *("sform_code", "srow_x", "srow_y", "srow_z", "xyzt_units"),
)


class ScanResults(ResultFormat):
    def write_results(self, source: ImageSource, files: ResultFiles, labels: np.ndarray, maps: Maps) -> None:
        self._write(files.labels, files.code.encode(labels), source.geometry)
        for name, values in maps.items():
            self._write(files.maps[name], values.astype(np.float32, copy=False), source.geometry)

    def write_probabilities(
        self, source: ImageSource, path: Path, classes: int, dtype: np.dtype, stack: ExitStack
    ) -> WriteBands:
        if math.prod(source.shape) * classes > MAX_VALUES:
            raise InputError(
                f"{source.path} has {classes} classes for each voxel, above the limit of {MAX_VALUES:,} "
                "values; crop it, or leave out --save-probabilities"
            )
        values = np.empty((*source.shape, classes), np.float32, order="F")

        def gather(window: Window, block: np.ndarray) -> None:
            values[window] = np.moveaxis(block, 0, -1)

        def finish(error: type[BaseException] | None, *_: object) -> None:
            if error is None:
                self._write(path, values, source.geometry)

        stack.push(finish)
        return gather

    def read_maps(self, paths: Mapping[str, Path]) -> MapBlocks:
        yield (), {name: self.reader(path).read()[0][..., 0] for name, path in paths.items()}

    def _write(self, path: Path, values: np.ndarray, geometry: VolumeGeometry) -> None:
        """Labels, a map, or the classes' probabilities along a fourth axis."""
        raise NotImplementedError


class NiftiResults(ScanResults):
    reader = NiftiSource
    label_suffix, map_suffix, marker_suffix = ".nii.gz", ".{map}.nii.gz", ".vol"
    probability_suffix = ".nii.gz"

    def _write(self, path: Path, values: np.ndarray, geometry: VolumeGeometry) -> None:
        nibabel, header = import_extra("nibabel", "medical"), geometry.header
        version = nibabel.Nifti2Image if isinstance(header, nibabel.Nifti2Header) else nibabel.Nifti1Image
        image = version(values, None)
        for key in _NIFTI_GEOMETRY:
            image.header[key] = header[key]
        image.header["pixdim"][:4] = header["pixdim"][:4]
        image.header.set_intent("label" if values.dtype.kind == "u" else "none")
        with (
            atomic_path(path) as partial,
            partial.open("wb") as file,
            igzip.IGzipFile("", "wb", fileobj=file, mtime=0) as packed,
        ):
            image.to_stream(packed)


class SeriesResults(NiftiResults):
    """A DICOM series has NIfTI results, and on request its labels as a SEG too."""

    marker_suffix, copy_suffixes = ".ser", (".seg.dcm",)

    def write_results(self, source: ImageSource, files: ResultFiles, labels: np.ndarray, maps: Maps) -> None:
        super().write_results(source, files, labels, maps)
        if files.dicom_seg:
            name = files.labels.name.removesuffix(self.label_suffix) + self.copy_suffixes[0]
            write_seg(files.labels.with_name(name), labels, files.code.classes, source)


class NrrdResults(ScanResults):
    reader = NrrdSource
    label_suffix, map_suffix, marker_suffix = ".nrrd", ".{map}.nrrd", ".nrd"
    probability_suffix = ".nrrd"

    def _write(self, path: Path, values: np.ndarray, geometry: VolumeGeometry) -> None:
        write_nrrd(path, values, geometry.affine, millimetres=geometry.millimetres)


class MetaImageResults(ScanResults):
    reader = MetaImageSource
    label_suffix, map_suffix, marker_suffix = ".mha", ".{map}.mha", ".mha"
    probability_suffix = ".mha"

    def _write(self, path: Path, values: np.ndarray, geometry: VolumeGeometry) -> None:
        write_metaimage(path, values, geometry.affine)
