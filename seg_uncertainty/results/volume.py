"""Results of a NIfTI volume."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from seg_uncertainty.core.atomic import atomic_path
from seg_uncertainty.core.errors import import_extra
from seg_uncertainty.core.label_code import LabelCode
from seg_uncertainty.data.images import Window, open_image
from seg_uncertainty.results.fields import Fields
from seg_uncertainty.results.folder import ResultFolder


def write_volume(folder: ResultFolder, name: str, fields: Fields, header: Any, code: LabelCode) -> None:
    """`header` is the input's NIfTI header."""
    _write(folder.labels(name, "volume"), code.encode(fields.labels), header, "label")
    for map, values in fields.maps.items():
        _write(folder.maps(name, "volume", map), values, header, "none")


def read_volume_maps(
    folder: ResultFolder, name: str, maps: Sequence[str]
) -> Iterator[tuple[Window, dict[str, np.ndarray]]]:
    volumes = {}
    for map in maps:
        with open_image(folder.maps(name, "volume", map)) as saved:
            volumes[map] = saved.read()[0][..., 0]
    yield (slice(None),) * 3, volumes


def voxel_aspect(header: Any) -> float:
    """A voxel's extent along the second axis over that along the first, within reason."""
    first, second = header.get_zooms()[:2]
    return float(np.clip(second / first, 1 / 16, 16)) if 0 < first < np.inf and second > 0 else 1.0


def _write(path: Path, values: np.ndarray, header: Any, intent: str) -> None:
    nibabel = import_extra("nibabel", "medical")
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
