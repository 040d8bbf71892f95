"""Writing a loaded checkpoint to a new file, after its network was changed."""

import os
import shlex
from pathlib import Path

from seg_uncertainty.checkpoints.checkpoint import Checkpoint, write_checkpoint
from seg_uncertainty.core.atomic import check_writable
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.options.sources import Network


def check_new(out: Path) -> None:
    """Refuse a place that cannot be written or holds anything, since weights cannot be made again."""
    if out.is_dir():
        raise InputError(f"--out {out} is a folder; name a file, such as {out / 'new.safetensors'}")
    if os.path.lexists(out):
        raise InputError(f"{out} exists, and is never replaced; remove it or choose another --out")
    check_writable(out)


def save_copy(checkpoint: Checkpoint, out: Path) -> bool:
    """Returns whether the file can build its network without the user's code."""
    check_new(out)
    return write_checkpoint(checkpoint, out).blueprint.architecture is not None


def flags_for(settings: Network, out: Path, stands_alone: bool) -> str:
    """The new checkpoint, and what it cannot remember, ready to paste into a shell."""
    words = ["--checkpoint", str(out)]
    if not stands_alone and isinstance(settings.model_factory, str):
        words += ["--model-factory", settings.model_factory]
    if settings.size_multiple:
        words += ["--size-multiple", str(settings.size_multiple)]
    return shlex.join(words) + ("" if stands_alone or "--model-factory" in words else ", and model=")
