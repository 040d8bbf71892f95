"""The frozen, self-supervised encoder that gives a feature for each patch, and the tiles that it sees."""

import hashlib
import itertools
import math
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from seg_uncertainty.core.errors import InputError, import_extra
from seg_uncertainty.core.normalization import PRESETS
from seg_uncertainty.core.windows import Window, whole, widened
from seg_uncertainty.models.hugging_face import quietly

DEFAULT_ENCODER = "facebook/dinov2-small"
# A commit on the hub, so that a later upload under the same name changes nothing.
DEFAULT_REVISION = "ed25f3a31f01632728cabb09d1542f84ab7b0056"
_FAMILIES = ("dinov2", "dinov2_with_registers")
_HUB_FILES = ["config.json", "model*.safetensors", "model.safetensors.index.json"]
# Earlier layers know where edges run, and later ones what lies between them.
_DEPTHS = (1 / 2, 2 / 3, 5 / 6, 1)
# In patches: the most that a tile answers for along an axis, and what it sees beyond that.
_SIDE, _MARGIN = 40, 4
# A typical picture is enlarged, by at most 4, or reduced, until it has so many patches.
_LEAST_PATCHES, _MOST_PATCHES, _MOST_ENLARGEMENT = 800, 3000, 4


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
        patch: A patch's side, in the pixels that it sees.
        width: The features of one layer.
    """

    def __init__(
        self, name: str, device: torch.device, dtype: torch.dtype, revision: str | None = None
    ) -> None:
        folder = Path(name).expanduser()
        is_local = folder.is_dir()
        if is_local:
            name = str(folder.absolute())
        with _explaining_failure(name):
            if not is_local:
                folder = _hub_snapshot(name, revision)
            model = _load(folder, name)
        weights = dict(model.named_parameters())
        self._hashes = [_hash(_with_split_gates(weights))]
        if model.config.use_swiglu_ffn:
            self._hashes.append(_hash(_with_fused_gates(weights)))
        self.id = EncoderId(name, self._hashes[0], None if is_local else folder.name)
        self.device = device
        self.patch: int = model.config.patch_size
        self.width: int = model.config.hidden_size
        self._layers = sorted({max(1, round(depth * model.config.num_hidden_layers)) for depth in _DEPTHS})
        if device.type == "cpu" and dtype == torch.bfloat16:
            import_extra("transformers", "opinion").AttentionInterface.register("by_head", _attend_by_head)
            model.set_attn_implementation("by_head")
        self._model = model.to(device, dtype).eval().requires_grad_(False)
        self._dtype = dtype

    def has_weights(self, sha256: str) -> bool:
        """Releases of transformers lay out a SwiGLU model in one of two ways, and the hash of either fits."""
        return sha256 in self._hashes

    def features(self, pictures: Tensor, patches: tuple[int, int]) -> Tensor:
        """`(B, 3, H, W)` from 0 to 1, resized to so many patches, to `(B, *patches, layers × width)`."""
        scaling = PRESETS["imagenet"]
        mean = pictures.new_tensor(scaling.mean).view(3, 1, 1)
        std = pictures.new_tensor(scaling.std).view(3, 1, 1)
        size = [count * self.patch for count in patches]
        pixels = F.interpolate((pictures - mean) / std, size, mode="bilinear", antialias=True)
        with torch.no_grad():
            states = self._model(pixels.to(self._dtype), output_hidden_states=True).hidden_states
            # The class token and any registers come first.
            layers = [self._model.layernorm(states[n][:, -math.prod(patches) :]) for n in self._layers]
        return torch.cat(layers, dim=-1).unflatten(1, patches).float()


def _attend_by_head(
    _module: object, query: Tensor, key: Tensor, value: Tensor, _mask: object, scaling: float, **_: object
) -> tuple[Tensor, None]:
    """On a CPU, plain products of bf16 matrices take half the time of torch's fused attention."""
    heads = zip(*(each.flatten(0, 1) for each in (query * scaling, key, value)), strict=True)
    outputs = torch.stack([(queries @ keys.T).softmax(dim=1) @ values for queries, keys, values in heads])
    return outputs.unflatten(0, query.shape[:2]).transpose(1, 2).contiguous(), None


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


def _load(folder: Path, name: str) -> Any:
    transformers = import_extra("transformers", "opinion")
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if config.model_type not in _FAMILIES:
        raise InputError(f"{name} is a {config.model_type} model; --opinion-model takes one of DINOv2")
    with quietly():
        model, report = transformers.AutoModel.from_pretrained(
            folder,
            use_safetensors=True,
            dtype=torch.float32,
            output_loading_info=True,
            trust_remote_code=False,
        )
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"the encoder {name} lacks the weights {missing[0]}; download it again")
    return model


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
    digests = sorted(hashlib.sha256(each.detach().numpy().tobytes()).digest() for each in tensors)
    return hashlib.sha256(b"".join(digests)).hexdigest()


def _with_split_gates(weights: Mapping[str, Tensor]) -> Iterator[Tensor]:
    """The weights, with the gate and the values of each SwiGLU layer as two tensors."""
    for name, tensor in weights.items():
        yield from tensor.chunk(2) if ".weights_in." in name else [tensor]


def _with_fused_gates(weights: Mapping[str, Tensor]) -> Iterator[Tensor]:
    """The weights, with those two as one tensor."""
    for name, tensor in weights.items():
        if ".gate_proj." in name:
            yield torch.cat([tensor, weights[name.replace(".gate_proj.", ".up_proj.")]])
        elif ".up_proj." not in name:
            yield tensor


class EncoderTile(NamedTuple):
    """The encoder sees the window `seen` as so many `patches`, and answers for the `core` within it."""

    core: Window
    seen: Window
    patches: tuple[int, int]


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
