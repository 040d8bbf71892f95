"""The encoder's features, kept on disk at 8 bits, so that no picture is encoded twice."""

import hashlib
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from seg_uncertainty.core.atomic import as_safetensors, parse_safetensors, write_bytes

# With the default encoder, this holds about 1,500 pictures of 480×360.
MAX_KEPT_BYTES = 2**31
_SET_ASIDE = "earlier"

Encode = Callable[[Tensor, tuple[int, int]], Tensor]


def digest_of(pictures: Tensor, patches: tuple[int, int]) -> bytes:
    return hashlib.sha256(f"{pictures.shape}{patches}".encode() + pictures.cpu().numpy().tobytes()).digest()


class KeptFeatures:
    """Stands in for `encode`. All features are rounded alike, so it changes nothing whether they were kept.

    Args:
        encoder: Tells these features from those of other weights.
        writers: The processes that share the room which is left in the folder.
    """

    def __init__(self, encode: Encode, encoder: str, folder: Path, writers: int = 1) -> None:
        self._encode, self._encoder, self._folder = encode, encoder, folder
        used = sum(path.stat().st_size for path in folder.glob("[!.]*.safetensors"))
        self._room = (MAX_KEPT_BYTES - used) // writers

    def __call__(self, pictures: Tensor, patches: tuple[int, int]) -> Tensor:
        features = []
        for picture in pictures.split(1):
            parts = {name: part.to(pictures.device) for name, part in self._rounded(picture, patches).items()}
            features.append(torch.addcmul(parts["low"], parts["levels"].float(), parts["step"]))
        return torch.stack(features)

    def _rounded(self, picture: Tensor, patches: tuple[int, int]) -> dict[str, Tensor]:
        """Each feature as 256 `levels`, from its `low` in this picture, in its own `step`."""
        name = hashlib.sha256(self._encoder.encode() + digest_of(picture, patches)).hexdigest()[:32]
        path = self._folder / f"{name}.safetensors"
        with suppress(OSError):
            self._take_back(path)
        with suppress(OSError, ValueError):  # one that is missing or damaged is worked out again
            return parse_safetensors(path.read_bytes())[0]
        features = self._encode(picture, patches)[0].cpu()
        low = features.amin(dim=(0, 1))
        step = (features.amax(dim=(0, 1)) - low).clamp_min(1e-6) / 255
        parts = {"levels": ((features - low) / step).round().byte(), "low": low, "step": step}
        content = as_safetensors(parts)
        if len(content) <= self._room:
            write_bytes(path, content)
            self._room -= len(content)
        return parts

    def _take_back(self, path: Path) -> None:
        earlier = self._folder / _SET_ASIDE / path.name
        if (size := earlier.stat().st_size) <= self._room:
            earlier.replace(path)
            self._room -= size


def set_aside(folder: Path) -> None:
    """Free the room of the features in a folder. Until `drop_set_aside`, any that is needed comes back."""
    for path in list(folder.glob("[!.]*.safetensors")):
        (folder / _SET_ASIDE).mkdir(exist_ok=True)
        path.replace(folder / _SET_ASIDE / path.name)


def drop_set_aside(folder: Path) -> None:
    shutil.rmtree(folder / _SET_ASIDE, ignore_errors=True)
