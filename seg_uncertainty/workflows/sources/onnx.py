"""ONNX models as a source, through ONNX Runtime."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch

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
from seg_uncertainty.core.classes import ClassTable
from seg_uncertainty.core.console import note
from seg_uncertainty.core.errors import InputError, ModelError, warn
from seg_uncertainty.core.normalization import PRESETS, Normalization, usual_normalization
from seg_uncertainty.core.resizing import sides_for
from seg_uncertainty.data.classes import load_with_classes
from seg_uncertainty.inference.layout import AUTO_TILE, for_each_axis
from seg_uncertainty.inference.onnx import OnnxPredictor
from seg_uncertainty.inference.onnx_member import OnnxMember
from seg_uncertainty.moments.backends import fused_kernels
from seg_uncertainty.workflows.sources.source import Settings, Source

_OWN_NETWORK = "it holds its own network"
_RUNS_ONCE = "it runs once; for a variance, add --flips or more files, or sample the PyTorch weights"
# The settings that cannot apply, and why.
_REFUSED = {
    **dict.fromkeys(("model", "encoder", "model_factory", "weights_key"), _OWN_NETWORK),
    **dict.fromkeys(("add_dropout", "samples", "draws", "plan"), _RUNS_ONCE),
    "precision": "it computes in the types that it was exported with",
    "memory_budget": "the runtime allocates for itself; --tile makes that less",
}


def onnx_source(settings: Settings, device: torch.device) -> Source | None:
    paths = [Path(os.path.expanduser(path)) for path in settings.checkpoint]
    if not any(kinds := [is_onnx(path) for path in paths]):
        return None
    if not all(kinds):
        raise InputError(
            f"{paths[kinds.index(True)]} is an ONNX model and {paths[kinds.index(False)]} is not; "
            "an ensemble cannot mix the two, so export all members or none"
        )
    _refuse_flags(settings)
    gpu = (device.index or 0) if settings.device != "cpu" and has_cuda() else None
    members, scalings = zip(*(_load_member(path, settings, gpu) for path in paths), strict=True)
    check_agreement(paths, list(map(_interface, members, scalings)))
    session = members[0].session
    if session.device.type == "cpu":
        _explain_cpu(settings.device, device, tried=gpu is not None)
        device = session.device
    fused_kernels(settings.backend, device, 0)  # refuses a backend that cannot run here
    resize = sides_for(settings.resize, len(session.sides)) if settings.resize else None
    if resize:
        note(f"images are resized to {' by '.join(map(str, resize))} for the network")
    identity = {
        "checkpoint": [member.session.sha256 for member in members],
        "flips": settings.flip_kind,
        **{name: getattr(settings, name) for name in ("output", "output_key", "size_multiple")},
    }
    return Source(
        OnnxPredictor(members, settings, device),
        *_classes(paths[0], members[0].boundary.classes, settings),
        scalings[0],
        session.channels,
        identity,
        resize=resize,
        tile=_tile(members, settings.tile, resize),
        device=session.device,
        sampled=False,
    )


def _refuse_flags(settings: Settings) -> None:
    for name, reason in _REFUSED.items():
        value = getattr(settings, name)
        if value != getattr(type(settings), name) and (name, value) != ("samples", 1):
            flag = "--no-plan" if name == "plan" else f"--{name.replace('_', '-')}"
            flag += " (model= in Python)" * (name == "model_factory")
            raise InputError(f"{flag} does not apply to an ONNX model: {reason}")


def _load_member(path: Path, settings: Settings, gpu: int | None) -> tuple[OnnxMember, Normalization]:
    file = OnnxFile.read(path)
    with _naming(path):
        session = OnnxSession(file, gpu, settings.in_channels)
        note(f"{path}: takes {session}")
        scaling, remark = _normalization(session, settings)
        note(f"{path}: normalisation: {scaling}{remark}")
        return OnnxMember(session, settings, scaling), scaling


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from error


def _normalization(session: OnnxSession, settings: Settings) -> tuple[Normalization, str]:
    """How pixels are scaled, and what to say of where that comes from."""
    given = given_normalization(settings)
    if session.dtype != torch.uint8:
        scaling = given or usual_normalization(session.channels, len(session.sides))
        remark = "" if given else ASSUMED
    elif given is None or settings.normalization == "none":
        scaling, remark = PRESETS["none"], " (raw pixels, as the model takes uint8)"
    else:
        raise ModelError("the model takes raw uint8 pixels; leave out --normalization, --mean and --std")
    scaling = replace(scaling, max_value=settings.max_value or scaling.max_value, bgr=bool(settings.bgr))
    check_channels(scaling, session.channels)
    return scaling, remark


def _interface(member: OnnxMember, scaling: Normalization) -> dict[str, object]:
    return {
        "classes": member.boundary.classes,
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


def _classes(path: Path, count: int, settings: Settings) -> tuple[ClassTable, int | None]:
    def fitting(given: ClassTable | None, ignore: int | None) -> tuple[ClassTable, int | None]:
        table = CheckpointFile(path, {}, None).classes(count, given, ignore)
        if given:
            warn_of_shifted_ids(given, ignore)
        return table, ignore

    if settings.classes is None:
        return fitting(None, settings.ignore)
    return load_with_classes(fitting, settings.classes, settings.ignore)


def _tile(
    members: Sequence[OnnxMember], asked: tuple[int, ...], resize: tuple[int, ...] | None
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
