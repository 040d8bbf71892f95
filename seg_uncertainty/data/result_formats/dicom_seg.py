"""Labels as a DICOM SEG that refers to its series, through highdicom. It names the patient."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from seg_uncertainty.core.atomic import atomic_path
from seg_uncertainty.core.classes import ClassTable
from seg_uncertainty.core.errors import InputError, import_extra
from seg_uncertainty.core.version import __version__
from seg_uncertainty.data.formats.channel_stack import ChannelStack
from seg_uncertainty.data.formats.dicom_files import Slice, read_header, reading_dicom
from seg_uncertainty.data.formats.series import SeriesSource
from seg_uncertainty.data.formats.source import ImageSource

_PROGRAM = "seg-uncertainty"
# These may be empty but must be there, and anonymisers often remove them.
_REQUIRED = "PatientID PatientName PatientBirthDate PatientSex AccessionNumber StudyID StudyDate StudyTime"


def write_seg(path: Path, labels: np.ndarray, classes: ClassTable, series: ImageSource) -> None:
    """The classes other than the background are segments 1, 2 and on. `labels` are channels or VOID."""
    if isinstance(series, ChannelStack):
        series = series.sources[0]
    assert isinstance(series, SeriesSource)
    slices, affine = series.slices, series.geometry.affine
    background = classes.background()
    if background is None and 0 in classes.ids:
        background = classes.ids.index(0)
    channels = [channel for channel in range(len(classes)) if channel != background]
    # VOID is -1, so it picks the last entry.
    numbers = np.zeros(len(classes) + 1, np.min_scalar_type(len(channels)))
    numbers[channels] = np.arange(1, len(channels) + 1)
    # They follow the files, and the frames within each.
    order = sorted(range(len(slices)), key=lambda index: slices[index].frame)
    frames = np.ascontiguousarray(numbers[labels.T[order]])
    if not frames.any():
        channels = channels[:1]  # a SEG must have frames, so an empty one holds all those of one segment
    named = [(classes.names[each], classes.palette[each]) for each in channels]
    spacing = abs(np.linalg.det(affine[:3, :3])) / np.prod(slices[0].sides)
    try:
        with reading_dicom(slices[0].path):
            seg = _segmentation(frames, named, slices, float(spacing))
            with atomic_path(path) as partial:
                seg.save_as(partial)
    except InputError as error:
        if isinstance(error.__cause__, OSError):
            raise error.__cause__ from None
        raise InputError(
            f"{series.path} lacks tags that a SEG needs, or has invalid ones; leave out --dicom-seg to get "
            "its labels as NIfTI alone"
        ) from None


def _segmentation(
    frames: np.ndarray, named: Sequence[tuple[str, Sequence[int]]], slices: Sequence[Slice], spacing: float
) -> Any:
    highdicom = import_extra("highdicom", "medical")
    code = import_extra("pydicom.sr.coding", "medical").Code
    headers = [read_header(path) for path in dict.fromkeys(slice.path for slice in slices)]
    for tag in _REQUIRED.split():
        headers[0].setdefault(tag, "")
    tissue = code("85756007", "SCT", "Tissue")
    algorithm = highdicom.AlgorithmIdentificationSequence(
        _PROGRAM, code("123110", "DCM", "Artificial Intelligence"), __version__
    )
    segments = [
        highdicom.seg.SegmentDescription(
            number,
            segment_label(name),
            tissue,
            tissue,
            "AUTOMATIC",
            algorithm,
            display_color=highdicom.color.CIELabColor.from_rgb(*color),
        )
        for number, (name, color) in enumerate(named, 1)
    ]
    return highdicom.seg.Segmentation(
        headers,
        frames,
        "BINARY",
        segments,
        series_instance_uid=highdicom.UID(),
        series_number=1000 + slices[0].series_number % 10**6,
        sop_instance_uid=highdicom.UID(),
        instance_number=1,
        manufacturer=_PROGRAM,
        manufacturer_model_name=_PROGRAM,
        software_versions=__version__,
        device_serial_number="0",
        content_label="PREDICTION",
        series_description=f"{_PROGRAM} prediction",
        pixel_measures=highdicom.PixelMeasuresSequence(slices[0].sides[::-1], spacing, spacing),
        omit_empty_frames=bool(frames.any()),
        specific_character_set="ISO_IR 192",
    )


def segment_label(name: str) -> str:
    """A class's name as DICOM can hold it."""
    return re.sub(r"[\\\x00-\x1f]", " ", name)[:64]
