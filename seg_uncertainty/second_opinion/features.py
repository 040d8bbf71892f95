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
_HEADER_BYTES = 256

# As `Encoder.features`. Pictures are given where they were read, so that telling them apart waits for no GPU.
Encode = Callable[[Tensor, tuple[int, int]], Tensor]


def digest_of(pictures: Tensor, patches: tuple[int, int]) -> bytes:
    return hashlib.sha256(f"{pictures.shape}{patches}".encode() + pictures.cpu().numpy().tobytes()).digest()


class KeptFeatures:
    """Stands in for `encode`. All features are rounded alike, so it changes nothing whether they were kept.

    Args:
        encoder: Tells these features from those of other weights.
        writers: The processes that share the room which is left in the folder.
    """

    def __init__(
        self, encode: Encode, encoder: str, folder: Path, device: torch.device, writers: int = 1
    ) -> None:
        self._encode, self._encoder, self._folder, self._device = encode, encoder, folder, device
        used = sum(path.stat().st_size for path in folder.glob("[!.]*.safetensors"))
        self._room = (MAX_KEPT_BYTES - used) // writers

    def __call__(self, pictures: Tensor, patches: tuple[int, int]) -> Tensor:
        paths = [self._path_of(picture, patches) for picture in pictures.split(1)]
        found = [self._read(path) for path in paths]
        if missing := [index for index, parts in enumerate(found) if not parts]:
            for index, features in zip(missing, self._encode(pictures[missing], patches), strict=True):
                found[index] = _rounded(features)
                self._keep(paths[index], found[index])
        return torch.stack([_restored(parts, self._device) for parts in found])

    def _path_of(self, picture: Tensor, patches: tuple[int, int]) -> Path:
        name = hashlib.sha256(self._encoder.encode() + digest_of(picture, patches)).hexdigest()[:32]
        return self._folder / f"{name}.safetensors"

    def _read(self, path: Path) -> dict[str, Tensor]:
        """Nothing, if the file is missing or damaged."""
        with suppress(OSError):
            self._take_back(path)
        with suppress(OSError, ValueError):
            return parse_safetensors(path.read_bytes())[0]
        return {}

    def _keep(self, path: Path, parts: dict[str, Tensor]) -> None:
        if sum(part.nbytes for part in parts.values()) + _HEADER_BYTES <= self._room:
            content = as_safetensors({name: part.cpu() for name, part in parts.items()})
            write_bytes(path, content)
            self._room -= len(content)

    def _take_back(self, path: Path) -> None:
        earlier = self._folder / _SET_ASIDE / path.name
        if (size := earlier.stat().st_size) <= self._room:
            earlier.replace(path)
            self._room -= size


def _rounded(features: Tensor) -> dict[str, Tensor]:
    """Each of a picture's features as 256 `levels`, from its `low` in that picture, in its own `step`."""
    low = features.amin(dim=(0, 1))
    step = (features.amax(dim=(0, 1)) - low).clamp_min(1e-6) / 255
    return {"levels": (features - low).div_(step).round_().byte(), "low": low, "step": step}


def _restored(parts: dict[str, Tensor], device: torch.device) -> Tensor:
    low, levels, step = (parts[name].to(device) for name in ("low", "levels", "step"))
    return torch.addcmul(low, levels.float(), step)


def set_aside(folder: Path) -> None:
    """Free the room of the features in a folder. Until `drop_set_aside`, any that is needed comes back."""
    for path in list(folder.glob("[!.]*.safetensors")):
        (folder / _SET_ASIDE).mkdir(exist_ok=True)
        path.replace(folder / _SET_ASIDE / path.name)


def drop_set_aside(folder: Path) -> None:
    shutil.rmtree(folder / _SET_ASIDE, ignore_errors=True)
