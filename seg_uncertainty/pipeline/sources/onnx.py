"""Finished models as a source: ONNX files, and programs of torch.export and TorchScript."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from seg_uncertainty.calibration.calibration import deserialize
from seg_uncertainty.checkpoints.checkpoint import is_assumed
from seg_uncertainty.checkpoints.file import CheckpointFile
from seg_uncertainty.checkpoints.networks import (
    check_agreement,
    note_feeding,
)
from seg_uncertainty.checkpoints.onnx_file import OnnxFile, is_onnx
from seg_uncertainty.checkpoints.onnx_session import OnnxSession, has_cuda
from seg_uncertainty.checkpoints.program import ProgramSession
from seg_uncertainty.checkpoints.session import Session
from seg_uncertainty.checkpoints.tensors import program_kind
from seg_uncertainty.core.classes import ClassTable
from seg_uncertainty.core.console import note
from seg_uncertainty.core.errors import InputError, ModelError, about, warn
from seg_uncertainty.core.input_spec import InputSpec
from seg_uncertainty.core.limits import AUTO_TILE_PIXELS
from seg_uncertainty.core.normalization import PRESETS, usual_normalization
from seg_uncertainty.core.options.base import flag_of
from seg_uncertainty.core.options.sampling import USUAL_SIZE_MULTIPLE, OutputOptions, SamplingOptions
from seg_uncertainty.core.options.sources import Onnx, OverlapOptions, asks_overlap
from seg_uncertainty.core.resize_rule import Resize
from seg_uncertainty.data.classes import load_with_classes
from seg_uncertainty.inference.onnx import (
    AnyMember,
    ExportedMember,
    ExportedPredictor,
    OnnxMember,
    OnnxPredictor,
)
from seg_uncertainty.inference.tiled import AUTO_TILE, for_each_axis
from seg_uncertainty.moments.backends import fused_kernels
from seg_uncertainty.pipeline.sources.source import Source

_SETTLED_BY_EXPORT = (*OutputOptions.model_fields, *OverlapOptions.model_fields)


class _Loaded(NamedTuple):
    member: AnyMember
    spec: InputSpec
    file: CheckpointFile


def is_finished_model(path: Path) -> bool:
    """Whether a file is run as it is, and not loaded into a network that can be sampled."""
    return is_onnx(path) or program_kind(path) is not None


def onnx_source(options: Onnx, device: torch.device, asked: InputSpec) -> Source:
    paths = options.checkpoint
    kinds = [is_finished_model(path) for path in paths]
    if not all(kinds):
        raise InputError(
            f"{paths[kinds.index(True)]} is an ONNX model or a program, and {paths[kinds.index(False)]} is "
            "not; an ensemble cannot mix the two, so export all members or none"
        )
    uses_runtime = not all(map(program_kind, paths))
    gpu = (device.index or 0) if uses_runtime and options.device != "cpu" and has_cuda() else None
    loaded = [_load_member(path, options, device, gpu, asked) for path in paths]
    check_agreement(paths, list(map(_interface, loaded)))
    members = [each.member for each in loaded]
    first, spec, file = loaded[0]
    if first.session.device.type == "cpu":
        _explain_cpu(options.device, device, tried=gpu is not None)
        device = first.session.device
    fused_kernels(options.backend, device, 0)  # refuses a backend that cannot run here
    sampling, calibration = options.group(SamplingOptions).replace(**asked.reading), None
    if isinstance(first, ExportedMember) and len(members) == 1:
        predictor: OnnxPredictor = ExportedPredictor(first, sampling, device)
        if head := first.exported.metadata.distilled:
            note(head.notice)
        if first.exported.calibration:
            calibration = deserialize(first.exported.calibration, paths[0])
    else:
        predictor = OnnxPredictor(members, sampling, device)
        if isinstance(first, ExportedMember):
            note("the files are an ensemble, so no distilled head or calibration in them is used")
    identity = {
        "checkpoint": [member.session.sha256 for member in members],
        "flips": options.flips,
        "size_multiple": options.size_multiple,
        **asked.reading,
    }
    return Source(
        predictor,
        *_classes(file, first.output_reader.outputs, options),
        spec,
        identity,
        tile=_tile(members, options.tile, spec.resize) or _limited_tile(members, options.size_multiple),
        device=first.session.device,
        sampled=False,
        calibration=calibration,
        trained_on=frozenset().union(
            *(each.file.metadata.trained_on for each in loaded if each.file.metadata)
        ),
    )


def _refuse_settled(options: Onnx) -> None:
    for name in filter(options.changed, _SETTLED_BY_EXPORT):
        raise InputError(
            f"{flag_of(name)} does not apply to this ONNX model: that was settled when it was exported"
        )


def _load_member(
    path: Path, options: Onnx, device: torch.device, gpu: int | None, asked: InputSpec
) -> _Loaded:
    model = None if program_kind(path) else OnnxFile.read(path)
    exported = model.exported if model else None
    file = CheckpointFile(path, {}, exported.metadata if exported else None)
    with about(path, ModelError):
        if model:
            session: Session = OnnxSession(model, gpu, asked.in_channels)
        else:
            session = ProgramSession(path, device, asked.in_channels, trusted=options.trust_code)
        note(f"{path}: takes {session}")
        takes_bytes, dims = session.dtype == torch.uint8, len(session.sides)
        stored = _raw_bytes(asked) if takes_bytes else file.stored_spec(asked)
        assumed = InputSpec(normalization=usual_normalization(session.channels, dims))
        spec = replace(asked.over(stored, assumed), in_channels=session.channels).fitted_to(dims)
        note_feeding(path, spec, assumed=not takes_bytes and is_assumed(file, asked))
        if exported and exported.intact:
            _refuse_settled(options)
            return _Loaded(ExportedMember(session, exported), spec, file)
        if exported:
            warn(f"{path} was changed after its export, so only its probs are read, with no calibration")
            spec = replace(spec, **asked.reading)  # the file's own are those of the network inside it
        sampling = options.group(SamplingOptions).replace(**spec.reading)
        return _Loaded(OnnxMember(session, sampling, spec.scaling, asks_overlap(options)), spec, file)


def _raw_bytes(asked: InputSpec) -> InputSpec:
    """How a model that takes uint8 is fed."""
    raw = PRESETS["none"]
    scaling = asked.normalization or raw
    if scaling.max_value is None or replace(scaling, max_value=1.0, bgr=False) != raw:
        raise ModelError("the model takes raw uint8 pixels; leave out --normalization, --mean and --std")
    return InputSpec(normalization=raw, peak=255)


def _interface(loaded: _Loaded) -> dict[str, object]:
    member, metadata = loaded.member, loaded.file.metadata
    return {
        "classes": member.output_reader.outputs,
        "stored classes": metadata and list(zip(metadata.classes.ids, metadata.classes.names, strict=True)),
        **loaded.spec.shared_by_members(),
        "spatial dimensions": len(member.session.sides),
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


def _classes(file: CheckpointFile, count: int, options: Onnx) -> tuple[ClassTable, int | None]:
    def fitting(given: ClassTable | None, ignore: int | None) -> tuple[ClassTable, int | None]:
        flagged = options.as_flagged(given) if given else None
        return file.classes_and_void(count, flagged, ignore, asks_overlap(options))

    return load_with_classes(fitting, options.classes, options.ignore)


def _tile(members: Sequence[AnyMember], asked: tuple[int, ...], resize: Resize | None) -> tuple[int, ...]:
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


def _limited_tile(members: Sequence[AnyMember], multiple: int | None) -> tuple[int, ...]:
    """For models whose sides are free up to a limit."""
    limited = [member.session for member in members if member.session.longest_side]
    if not limited:
        return ()
    dims = len(limited[0].sides)
    largest = round(AUTO_TILE_PIXELS ** (1 / dims))
    side = min(session.within_limit(largest, multiple or USUAL_SIZE_MULTIPLE) for session in limited)
    note(f"the model limits the size of its input, so images with a side above {side} are tiled")
    return (side,) * dims
