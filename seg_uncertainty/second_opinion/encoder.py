"""The frozen, self-supervised encoder that gives a feature for each patch of a picture."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from seg_uncertainty.core.errors import InputError, import_extra
from seg_uncertainty.core.normalization import PRESETS

DEFAULT_ENCODER = "facebook/dinov2-small"
# Earlier layers know where edges run, and later ones what lies between them.
_DEPTHS = (1 / 2, 2 / 3, 5 / 6, 1)
_FAMILIES = ("dinov2", "dinov2_with_registers")


class Encoder:
    """A DINOv2 model, from the hub or from a folder. Loading runs no code that comes with it.

    Attributes:
        name: Its hub name, or its folder's absolute path.
        sha256: Of its weights.
        patch: A patch's side, in the pixels that it sees.
        width: The features of one layer.
    """

    def __init__(self, name: str, device: torch.device, dtype: torch.dtype) -> None:
        folder = Path(name).expanduser()
        self.name, self.device = str(folder.absolute()) if folder.is_dir() else name, device
        model = _load(self.name)
        digest = hashlib.sha256()
        # By content alone, since releases of transformers rename the layers.
        for each in sorted(hashlib.sha256(p.detach().numpy().tobytes()).digest() for p in model.parameters()):
            digest.update(each)
        config = model.config
        self.sha256 = digest.hexdigest()
        self.patch: int = config.patch_size
        self.width: int = config.hidden_size
        self._layers = sorted({max(1, round(depth * config.num_hidden_layers)) for depth in _DEPTHS})
        self._model, self._dtype = model.to(device, dtype).eval().requires_grad_(False), dtype

    def features(self, pictures: Tensor, patches: tuple[int, int]) -> Tensor:
        """`(B, 3, H, W)` from 0 to 1, resized to so many patches, to `(B, *patches, layers × width)`."""
        scaling, size = PRESETS["imagenet"], [count * self.patch for count in patches]
        mean, std = (pictures.new_tensor(values).view(3, 1, 1) for values in (scaling.mean, scaling.std))
        pixels = F.interpolate((pictures - mean) / std, size, mode="bilinear", antialias=True)
        with torch.no_grad():
            states = self._model(pixels.to(self._dtype), output_hidden_states=True).hidden_states
            # The class token and any registers come first.
            layers = [self._model.layernorm(states[n][:, -patches[0] * patches[1] :]) for n in self._layers]
        return torch.cat(layers, dim=-1).unflatten(1, patches).float()


def _load(name: str) -> Any:
    transformers = import_extra("transformers", "opinion")
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        if config.model_type not in _FAMILIES:
            raise InputError(f"{name} is a {config.model_type} model; --opinion-model takes one of DINOv2")
        with _without_bars(transformers.logging):
            model, report = transformers.AutoModel.from_pretrained(
                name,
                use_safetensors=True,
                dtype=torch.float32,
                output_loading_info=True,
                trust_remote_code=False,
            )
    except InputError:
        raise
    except Exception as error:  # the hub's client and safetensors raise many types
        wanted = DEFAULT_ENCODER if Path(name).is_absolute() else name
        raise InputError(
            f"cannot load the second opinion's encoder {name} ({str(error).partition('. ')[0][:160]}); where "
            f"there is a network, run `hf download {wanted} --local-dir DIR`, and give --opinion-model DIR"
        ) from error
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"the encoder {name} lacks the weights {missing[0]}; download it again")
    return model


@contextmanager
def _without_bars(logging: Any) -> Iterator[None]:
    """By a hook, since `disable_progress_bar` also overwrites the user's choice for the hub's bars."""
    earlier = logging.set_tqdm_hook(lambda bar, args, options: bar(*args, **options | {"disable": True}))
    try:
        yield
    finally:
        logging.set_tqdm_hook(earlier)
