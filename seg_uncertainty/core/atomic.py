"""Files as a whole: writes that finish or leave the earlier file as it was, and tensors from one read."""

import json
import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

PARTIAL_PREFIX = ".partial-"


@contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a hidden path beside `path`, with the same extensions, and move it into place on success."""
    target = Path(path)
    if not os.path.isdir(target.parent):
        target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f"{PARTIAL_PREFIX}{uuid.uuid4().hex}{''.join(target.suffixes[-2:])[-32:]}")
    try:
        yield partial
        partial.replace(target)
    except OSError as error:
        if error.errno is None or str(error.filename) not in ("None", str(partial)):
            raise
        # The user knows the target's name, not the partial file's.
        raise OSError(error.errno, error.strerror, str(target)) from error
    finally:
        partial.unlink(missing_ok=True)


def check_writable(out: Path) -> None:
    """Make the folder of `out`, and fail before the work if it takes no file."""
    out.parent.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=out.parent).close()


def write_bytes(path: str | os.PathLike[str], content: bytes) -> None:
    with atomic_path(path) as partial:
        partial.write_bytes(content)


def write_text(path: str | os.PathLike[str], content: str) -> None:
    write_bytes(path, content.encode("utf-8", errors="backslashreplace"))


def as_safetensors(tensors: dict[str, "Tensor"], metadata: dict[str, str] | None = None) -> bytes:
    import safetensors.torch  # `EpistemicEvaluator.predict` must work without it

    return safetensors.torch.save(tensors, metadata)


def parse_safetensors(content: bytes) -> tuple[dict[str, "Tensor"], dict[str, str]]:
    """The tensors by name, and the metadata. Raises ValueError for anything else.

    It takes bytes and no path, so that a checksum of those bytes describes exactly what was loaded.
    """
    import safetensors.torch  # `EpistemicEvaluator.predict` must work without it

    try:
        tensors = safetensors.torch.load(content)
    except (safetensors.SafetensorError, KeyError, RuntimeError) as error:
        raise ValueError("not safetensors") from error
    # The library gives the metadata only for a path. The header follows its own length, in 8 bytes.
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    return dict(sorted(tensors.items())), header.get("__metadata__") or {}
