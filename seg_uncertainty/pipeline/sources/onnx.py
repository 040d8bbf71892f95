"""ONNX models as a source, through ONNX Runtime."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from seg_uncertainty.calibration.calibration import deserialize
from seg_uncertainty.checkpoints.checkpoint import check_channels
from seg_uncertainty.checkpoints.file import CheckpointFile
from seg_uncertainty.checkpoints.networks import (
    ASSUMED,
    check_agreement,
    given_normalization,
    warn_of_shifted_ids,
)
from seg_uncertainty.checkpoints.onnx_file import OnnxFile, is_onnx
from seg_uncertainty.checkpoints.onnx_session import OnnxSession, has_cuda
from seg_uncertainty.checkpoints.record import Record
from seg_uncertainty.core.classes import ClassTable
from seg_uncertainty.core.console import note
from seg_uncertainty.core.errors import InputError, ModelError, about, warn
from seg_uncertainty.core.normalization import PRESETS, Normalization, usual_normalization
from seg_uncertainty.core.options.base import flag_of
from seg_uncertainty.core.options.sampling import USUAL_SIZE_MULTIPLE, SamplingOptions
from seg_uncertainty.core.options.sources import Onnx
from seg_uncertainty.core.resizing import sides_for
from seg_uncertainty.data.classes import load_with_classes
from seg_uncertainty.inference.exported import ExportedPredictor
from seg_uncertainty.inference.exported_member import ExportedMember
from seg_uncertainty.inference.layout import AUTO_TILE, for_each_axis
from seg_uncertainty.inference.onnx import Member, OnnxPredictor
from seg_uncertainty.inference.onnx_member import OnnxMember
from seg_uncertainty.moments.backends import fused_kernels
from seg_uncertainty.pipeline.sources.source import Source, as_flagged

_SETTLED_BY_EXPORT = ("output", "output_key", "size_multiple", "multilabel")


def onnx_source(settings: Onnx, device: torch.device) -> Source:
    paths, sampling = settings.checkpoint, settings.group(SamplingOptions)
    kinds = [is_onnx(path) for path in paths]
    if not all(kinds):
        raise InputError(
            f"{paths[kinds.index(True)]} is an ONNX model and {paths[kinds.index(False)]} is not; "
            "an ensemble cannot mix the two, so export all members or none"
        )
    gpu = (device.index or 0) if settings.device != "cpu" and has_cuda() else None
    members, scalings, records = zip(*(_load_member(path, settings, gpu) for path in paths), strict=True)
    check_agreement(paths, list(map(_interface, members, scalings, records)))
    session, record = members[0].session, records[0]
    exported = isinstance(first := members[0], ExportedMember)
    alone = exported and len(members) == 1
    if exported and not alone:
        note("the files are an ensemble, so no distilled head or calibration in them is used")
    elif alone and record.distilled:
        note(record.distilled.notice)
    held = alone and first.exported.calibration
    if session.device.type == "cpu":
        _explain_cpu(settings.device, device, tried=gpu is not None)
        device = session.device
    fused_kernels(settings.backend, device, 0)  # refuses a backend that cannot run here
    sides = record.resize if exported and settings.resize is None else settings.resize
    resize = sides_for(sides, len(session.sides)) if sides else None
    if resize:
        note(f"images are resized to {' by '.join(map(str, resize))} for the network")
    identity = {
        "checkpoint": [member.session.sha256 for member in members],
        "flips": settings.flips,
        **{name: getattr(settings, name) for name in ("output", "output_key")},
        "size_multiple": settings.size_multiple or USUAL_SIZE_MULTIPLE,
    }
    return Source(
        ExportedPredictor(first, sampling, device) if alone else OnnxPredictor(members, sampling, device),
        *_classes(CheckpointFile(paths[0], {}, record), members[0].boundary.outputs, settings),
        scalings[0],
        session.channels,
        identity,
        resize=resize,
        tile=_tile(members, settings.tile, resize),
        device=session.device,
        sampled=False,
        orientation=record.orientation if record else (),
        mpp=record.mpp if record else None,
        calibration=deserialize(held, paths[0]) if held else None,
    )


def _refuse_settled(settings: Onnx) -> None:
    for name in filter(settings.changed, _SETTLED_BY_EXPORT):
        raise InputError(
            f"{flag_of(name)} does not apply to this ONNX model: that was settled when it was exported"
        )


def _load_member(path: Path, settings: Onnx, gpu: int | None) -> tuple[Member, Normalization, Record | None]:
    file = OnnxFile.read(path)
    record = file.exported.record if file.exported else None
    with about(path, ModelError):
        session = OnnxSession(file, gpu, settings.in_channels)
        note(f"{path}: takes {session}")
        scaling, remark = _normalization(session, settings, record.normalization if record else None)
        note(f"{path}: normalisation: {scaling}{remark}")
        if file.exported and file.exported.intact:
            _refuse_settled(settings)
            return ExportedMember(session, file.exported), scaling, record
        if file.exported:
            warn(f"{path} was changed after its export, so only its probs are read, with no calibration")
        return (
            OnnxMember(session, settings.group(SamplingOptions), scaling, settings.multilabel),
            scaling,
            record,
        )


def _normalization(
    session: OnnxSession, settings: Onnx, stored: Normalization | None
) -> tuple[Normalization, str]:
    """How pixels are scaled, and what to say of where that comes from."""
    given = given_normalization(settings)
    if session.dtype != torch.uint8:
        scaling = given or stored or usual_normalization(session.channels, len(session.sides))
        remark = "" if given or stored else ASSUMED
    elif given is None or settings.normalization == "none":
        scaling, remark = PRESETS["none"], " (raw pixels, as the model takes uint8)"
    else:
        raise ModelError("the model takes raw uint8 pixels; leave out --normalization, --mean and --std")
    bgr = bool(stored and stored.bgr) if settings.bgr is None else settings.bgr
    scaling = replace(scaling, max_value=settings.max_value or scaling.max_value, bgr=bgr)
    check_channels(scaling, session.channels)
    return scaling, remark


def _interface(member: Member, scaling: Normalization, record: Record | None) -> dict[str, object]:
    return {
        "classes": member.boundary.outputs,
        "stored classes": record and list(zip(record.classes.ids, record.classes.names, strict=True)),
        "stored size": record and record.resize,
        "µm per pixel": record and record.mpp,
        "input channels": member.session.channels,
        "spatial dimensions": len(member.session.sides),
        "normalisation": scaling,
        "data-noise head": member.has_noise,
        "device": member.session.device,
    }


def _explain_cpu(asked: str, device: torch.device, *, tried: bool) -> None:
    """The model is on the CPU. That is an error if a GPU was asked for, and a warning if one was in sight."""
    if tried:
        cause = "ONNX Runtime could not start its CUDA provider; check the driver, and its CUDA and cuDNN"
    elif device.type == "cuda":
        cause = "this ONNX Runtime has no CUDA provider; uninstall onnxruntime, then install onnxruntime-gpu"
    else:
        return
    if asked != "auto":
        raise InputError(f"--device {asked} cannot be used: {cause}, or use --device cpu")
    warn(f"the model runs on the CPU: {cause}, or confirm it with --device cpu")


def _classes(file: CheckpointFile, count: int, settings: Onnx) -> tuple[ClassTable, int | None]:
    def fitting(given: ClassTable | None, ignore: int | None) -> tuple[ClassTable, int | None]:
        table, record = (
            file.classes(count, given and as_flagged(given, settings), ignore, settings.multilabel),
            file.record,
        )
        if given and not (record and record.classes.ids == given.ids):
            warn_of_shifted_ids(given, ignore)
        return table, record.ignore_index if record and ignore is None else ignore

    return load_with_classes(fitting, settings.classes, settings.ignore)


def _tile(
    members: Sequence[Member], asked: tuple[int, ...], resize: tuple[int, ...] | None
) -> tuple[int, ...]:
    """The tile that fits every member of fixed size, or else the one that was asked for."""
    axes = zip(*(member.session.sides for member in members), strict=True)
    fixed = tuple(min(filter(None, sides), default=None) for sides in axes)
    if not any(fixed):
        return asked
    size = " by ".join(str(side or "any") for side in fixed)
    if not resize:
        note(f"the size is fixed at {size}: images are padded or tiled, and resized only with --resize")
    if not asked:
        return tuple(side or AUTO_TILE[len(fixed)] for side in fixed)
    if any(
        side and side < tile
        for side, tile in zip(fixed, for_each_axis("tile", asked, len(fixed)), strict=True)
    ):
        raise InputError(f"--tile is larger than the model's fixed size, {size}; leave it out")
    return asked
