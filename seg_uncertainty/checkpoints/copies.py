"""Writing a loaded checkpoint to a new file, after its network was changed."""

import os
import tempfile
from pathlib import Path

from seg_uncertainty.checkpoints.checkpoint import Checkpoint, write_network
from seg_uncertainty.checkpoints.record import Record
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.models.blueprint import Blueprint


def check_new(out: Path) -> None:
    """Refuse a place that cannot be written or holds anything, since weights cannot be made again."""
    if out.is_dir():
        raise InputError(f"--out {out} is a folder; name a file, such as {out / 'placed.safetensors'}")
    if os.path.lexists(out):
        raise InputError(f"{out} exists, and is never replaced; remove it or choose another --out")
    out.parent.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=out.parent).close()


def save_copy(checkpoint: Checkpoint, out: Path) -> bool:
    """Returns whether the file can build its network without the user's code."""
    record = Record(
        blueprint=Blueprint.of(checkpoint.model),
        classes=checkpoint.classes,
        normalization=checkpoint.normalization,
        ignore_index=checkpoint.ignore_index,
        in_channels=checkpoint.in_channels,
        resize=checkpoint.resize,
        output_key=checkpoint.output_key,
        orientation=checkpoint.orientation,
    )
    check_new(out)
    write_network(checkpoint.model, record, out)
    return record.blueprint.architecture is not None
