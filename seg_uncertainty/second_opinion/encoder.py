"""The frozen, self-supervised encoder that gives a feature for each patch, and the tiles that it sees."""

import hashlib
import itertools
import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F

from seg_uncertainty.core.errors import InputError, import_extra
from seg_uncertainty.core.hardware import PRECISIONS, computes_natively
from seg_uncertainty.core.normalization import PRESETS
from seg_uncertainty.core.windows import Window, whole, widened
from seg_uncertainty.second_opinion.dinov2 import Dinov2, read_dinov2

DEFAULT_ENCODER = "facebook/dinov2-small"
# A commit on the hub, so that a later upload under the same name changes nothing.
DEFAULT_REVISION = "ed25f3a31f01632728cabb09d1542f84ab7b0056"
_HUB_FILES = ["config.json", "model*.safetensors", "model.safetensors.index.json"]
# Earlier layers know where edges run, and later ones what lies between them.
_DEPTHS = (1 / 2, 2 / 3, 5 / 6, 1)
# In patches: the most that a tile answers for along an axis, and what it sees beyond that.
_SIDE, _MARGIN = 40, 4
# A typical picture is enlarged, by at most 4, or reduced, until it has so many patches.
_LEAST_PATCHES, _MOST_PATCHES, _MOST_ENLARGEMENT = 800, 3000, 4
# The tiles in one pass. On a CPU each runs alone, so that not even its rounding depends on the others.
_AT_ONCE = {"cpu": 1, "cuda": 16}

T = TypeVar("T")


@dataclass(frozen=True)
class EncoderId:
    """Which encoder something was fitted with.

    Attributes:
        name: Its hub name, or its folder's absolute path.
        sha256: Of its weights.
        revision: The hub's commit, where that is known.
    """

    name: str
    sha256: str
    revision: str | None = None


class Encoder:
    """A DINOv2 model, from the hub or from a folder. Loading runs no code that comes with it.

    Attributes:
        precision: The one that was asked for, or fp32 where the hardware lacks that.
        patch: A patch's side, in the pixels that it sees.
        width: The features of one layer.
    """

    def __init__(
        self, name: str, device: torch.device, precision: str = "bf16", revision: str | None = None
    ) -> None:
        folder = Path(name).expanduser()
        is_local = folder.is_dir()
        if is_local:
            name = str(folder.absolute())
        self.device = device
        self.precision = precision if computes_natively(device, PRECISIONS[precision]) else "fp32"
        with _explaining_failure(name):
            if not is_local:
                folder = _hub_snapshot(name, revision)
            config, weights = read_dinov2(folder, name)
        self._depths = {max(1, round(depth * config.num_hidden_layers)) for depth in _DEPTHS}
        try:
            self._model = Dinov2(config, weights, device, PRECISIONS[self.precision])
            self.patch, self.width = self._model.patch, self._model.width
            list(self._model.layers(torch.zeros(1, 3, self.patch, self.patch, device=device), self._depths))
        except KeyError as error:
            raise InputError(
                f"the encoder {name} lacks the weights {error.args[0]}; download it again"
            ) from None
        self._hashes = [_hash(_with_split_gates(weights))]
        if config.use_swiglu_ffn:
            self._hashes.append(_hash(weights.values()))
        self.id = EncoderId(name, self._hashes[0], None if is_local else folder.name)

    def has_weights(self, sha256: str) -> bool:
        """Releases of transformers lay out a SwiGLU model in one of two ways, and the hash of either fits."""
        return sha256 in self._hashes

    def features(self, pictures: Tensor, patches: tuple[int, int]) -> Tensor:
        """`(B, 3, H, W)` from 0 to 1, resized to so many patches, to `(B, *patches, layers × width)`.

        The pictures may be anywhere, and the features are on the encoder's device.
        """
        pictures, scaling = pictures.to(self.device), PRESETS["imagenet"]
        mean = pictures.new_tensor(scaling.mean).view(3, 1, 1)
        std = pictures.new_tensor(scaling.std).view(3, 1, 1)
        size = [count * self.patch for count in patches]
        pixels = F.interpolate((pictures - mean) / std, size, mode="bilinear", antialias=True)
        with torch.no_grad():
            layers = list(self._model.layers(pixels, self._depths))
        return torch.cat(layers, dim=-1).unflatten(1, patches).float()


def batches_of(tiles: Iterable[T], size_of: Callable[[T], object], device: torch.device) -> Iterator[list[T]]:
    """Neighbours of one size, as many as it pays to encode at once."""
    for _, alike in itertools.groupby(tiles, size_of):
        while batch := list(itertools.islice(alike, _AT_ONCE[device.type])):
            yield batch


def _hub_snapshot(name: str, revision: str | None) -> Path:
    """The model's folder in the hub's cache, named by its commit. The hub is asked only if it is missing."""
    hub = import_extra("huggingface_hub", "opinion")
    if revision is None and name == DEFAULT_ENCODER:
        revision = DEFAULT_REVISION
    with suppress(OSError):
        cached = Path(
            hub.snapshot_download(name, revision=revision, allow_patterns=_HUB_FILES, local_files_only=True)
        )
        if (cached / "config.json").is_file() and any(cached.glob("*.safetensors")):
            return cached
    return Path(hub.snapshot_download(name, revision=revision, allow_patterns=_HUB_FILES))


@contextmanager
def _explaining_failure(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # the hub's client and safetensors raise many types
        wanted = DEFAULT_ENCODER if Path(name).is_absolute() else name
        raise InputError(
            f"cannot load the second opinion's encoder {name} ({str(error).partition('. ')[0][:160]}); where "
            f"there is a network, run `hf download {wanted} --local-dir DIR`, and give --opinion-model DIR"
        ) from error


def _hash(tensors: Iterable[Tensor]) -> str:
    """By content alone, since releases of transformers rename the layers."""
    digests = sorted(hashlib.sha256(each.numpy().tobytes()).digest() for each in tensors)
    return hashlib.sha256(b"".join(digests)).hexdigest()


def _with_split_gates(weights: Mapping[str, Tensor]) -> Iterator[Tensor]:
    """The weights, with the gate and the values of each SwiGLU layer as two tensors."""
    for name, tensor in weights.items():
        yield from tensor.chunk(2) if ".weights_in." in name else [tensor]


class EncoderTile(NamedTuple):
    """The encoder sees the window `seen` as so many `patches`, and answers for the `core` within it."""

    core: Window
    seen: Window
    patches: tuple[int, int]

    @property
    def size(self) -> tuple[int, ...]:
        """Tiles of one size can share a batch."""
        return (*(span.stop - span.start for span in self.seen), *self.patches)


@dataclass(frozen=True)
class PatchScale:
    """How large a patch is: `side` pixels of the input or, where there is an `area`, of one of that area."""

    side: float
    area: float | None = None

    @classmethod
    def suited_to(
        cls, planes: Sequence[Sequence[int]], patch: int, *, resized: bool, maps: bool
    ) -> "PatchScale":
        """`resized` pictures are whole scenes at any resolution. Large `maps` show more ground, not less."""
        area = statistics.median(map(math.prod, planes))
        side = max(min(patch, math.sqrt(area / _LEAST_PATCHES)), patch / _MOST_ENLARGEMENT)
        if resized or not maps:
            side = max(side, math.sqrt(area / _MOST_PATCHES))
        return cls(side, area if resized else None)

    def side_in(self, plane: Sequence[int]) -> float:
        """A patch's side, in the pixels of an input of this size."""
        return self.side * math.sqrt(math.prod(plane) / self.area) if self.area else self.side

    def tiles(self, plane: Sequence[int], within: Window | None = None) -> list[EncoderTile]:
        """Those that touch a window, or all. Their cores cover the plane once, whatever the window."""
        side = self.side_in(plane)
        axes = []
        for size, span in zip(plane, within or whole(plane), strict=True):
            count = min(size, max(1, math.ceil((size / side - 2 * _MARGIN) / _SIDE)))
            first = ((span.start + 1) * count - 1) // size
            last = (span.stop * count - 1) // size
            axes.append([slice(n * size // count, (n + 1) * size // count) for n in range(first, last + 1)])
        tiles = []
        for core in itertools.product(*axes):
            seen = widened(core, math.ceil(_MARGIN * side), plane)
            rows, columns = (max(1, round((span.stop - span.start) / side)) for span in seen)
            tiles.append(EncoderTile(core, seen, (rows, columns)))
        return tiles
