"""The segmentation networks of Hugging Face's Transformers, built from a config and never from its code."""

import itertools
import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seg_uncertainty.core.errors import ModelError, import_extra
from seg_uncertainty.models.outputs import resize_to

HUGGING_FACE = "transformers"
_BY_FACTORY = "build the network yourself, and pass it with --model-factory (model= in Python)"
_BY_OUTPUTS = "save its probabilities with its own processor, and give them as --probabilities"
# These predict a class and a mask for each query. EoMT takes only squares of one size.
_SQUARE_TYPES = ("eomt", "eomt_dinov3")
_QUERY_TYPES = ("mask2former", "maskformer", *_SQUARE_TYPES)
# The library adds Mask2Former's masks up at this size, whatever the image's.
_MASK2FORMER_SIDES = (384, 384)
_UNSUPPORTED = {
    "oneformer": "OneFormer, which needs a text prompt beside each image",
    "videomt": "VidEoMT, which takes video clips",
    "detr": "DETR, which detects instances",
}
# Some choose kernels to fetch from the hub. The others would change the type or the form of the output.
_LEFT_OUT = {
    *("attn_implementation", "experts_implementation", "name_or_path", "transformers_version"),
    *("dtype", "torch_dtype", "return_dict", "torchscript", "output_attentions", "output_hidden_states"),
}


class HuggingFaceNetwork(nn.Module):
    """A network of Transformers, from images to logits.

    It takes images unpadded, as from its own processor, because attention sees all padding.
    """

    def __init__(self, network: Any, config: dict[str, Any]) -> None:
        super().__init__()
        self.network, self.config = network, config

    @classmethod
    def build(cls, config: Mapping[str, Any]) -> "HuggingFaceNetwork":
        """With random weights."""
        plain = checked_config(config)
        kind, settings = _class_and_settings(plain)
        return cls(kind(settings), plain)

    @classmethod
    def pretrained(cls, config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> "HuggingFaceNetwork":
        """With the tensors that any release of the library saved. Its own loader knows their older names."""
        plain = checked_config(config)
        try:
            kind, settings = _class_and_settings(plain)
            with quietly(), torch.random.fork_rng(devices=[]):
                network, report = kind.from_pretrained(
                    None,
                    config=settings,
                    state_dict=dict(tensors),
                    dtype=torch.float32,
                    ignore_mismatched_sizes=True,
                    output_loading_info=True,
                )
        except (ModelError, MemoryError):
            raise
        except Exception as error:  # a config's values can fail in almost any way
            raise ModelError(f"its config cannot be built ({' '.join(str(error).split()):.300})") from error
        if missing := sorted(report["missing_keys"]):
            raise ModelError(
                f"it lacks {len(missing)} of the tensors of a {kind.__name__}, such as {missing[0]}; "
                "give a model that was trained for segmentation, and not only its backbone"
            )
        if mismatched := sorted(report["mismatched_keys"]):
            raise ModelError(f"its {mismatched[0][0]} has another shape than its config gives; save it again")
        return cls(network, plain)

    @property
    def outputs(self) -> int:
        return int(self.network.config.num_labels)

    def with_outputs(self, count: int) -> "HuggingFaceNetwork":
        """A copy for so many classes. The tensors whose shape depends on that start afresh."""
        config = {key: value for key, value in self.config.items() if key not in ("label2id", "num_labels")}
        config["id2label"] = {str(index): f"LABEL_{index}" for index in range(count)}
        renewed = self.build(config)
        fresh = renewed.state_dict()
        if fresh.keys() != self.state_dict().keys():
            raise ModelError("the classifier of a network with Bayesian layers cannot be replaced")
        kept = {key: value for key, value in self.state_dict().items() if value.shape == fresh[key].shape}
        renewed.load_state_dict(fresh | kept)
        return renewed.train(self.training)

    def forward(self, images: Tensor) -> Tensor:
        kind = self.config["model_type"]
        if kind not in _QUERY_TYPES:
            return self.network(pixel_values=images).logits
        scores = self._scores_by_squares(images) if kind in _SQUARE_TYPES else self._scores(images)
        scores = scores.clamp_min(1e-30)
        # One class has one logit, against what no query claims.
        return scores.logit(1e-6) if self.outputs == 1 else scores.log().log_softmax(dim=1)

    def _scores(self, images: Tensor) -> Tensor:
        """For each class, the sum of the queries' masks, each weighted by its chance of that class."""
        output, kind = self.network(pixel_values=images), self.config["model_type"]
        masks = output.masks_queries_logits.float()
        if kind == "mask2former":
            masks = resize_to(masks, _MASK2FORMER_SIDES)
        elif kind in _SQUARE_TYPES:
            masks = resize_to(masks, images.shape[2:])
        # The last class of a query is "no object".
        classes = output.class_queries_logits.float().softmax(dim=-1)[..., :-1]
        scores = torch.einsum("bqk,bqhw->bkhw", classes, masks.sigmoid())
        return resize_to(scores.float(), images.shape[2:])

    def _scores_by_squares(self, images: Tensor) -> Tensor:
        """The mean over evenly spaced squares, as EoMT's processor cuts them."""
        side, (height, width) = self.network.config.image_size, images.shape[2:]
        images = F.pad(images, (0, max(side - width, 0), 0, max(side - height, 0)))
        total = images.new_zeros(len(images), self.outputs, *images.shape[2:], dtype=torch.float32)
        count = total.new_zeros(images.shape[2:])
        for rows, columns in itertools.product(_spans(height, side), _spans(width, side)):
            total[..., rows, columns] += self._scores(images[..., rows, columns])
            count[rows, columns] += 1
        return (total / count)[..., :height, :width]


def _spans(length: int, side: int) -> list[slice]:
    """The fewest of this side that cover a length."""
    gaps = math.ceil(length / side) - 1
    starts = [index * (length - side) // gaps for index in range(1, gaps + 1)]
    return [slice(start, start + side) for start in (0, *starts)]


def checked_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config of a network that we can run, without what would make the library fetch or run anything."""
    kind = str(config.get("model_type"))
    if kind in _UNSUPPORTED:
        raise ModelError(f"it is {_UNSUPPORTED[kind]}, and that is not supported; {_BY_OUTPUTS}")
    plain = _without_loading_options(json.loads(json.dumps(config)))
    if kind not in _QUERY_TYPES and kind not in _semantic_classes():
        raise ModelError(
            f"it is a model of the type {kind:.40}, for which Transformers has no semantic segmentation; "
            f"the types are {', '.join(sorted([*_semantic_classes(), *_QUERY_TYPES]))}"
        )
    return plain


def _without_loading_options(config: dict[str, Any]) -> dict[str, Any]:
    if config.get("auto_map"):
        raise ModelError(f"it comes with code of its own, which is never run; {_BY_FACTORY}")
    if config.get("quantization_config"):
        raise ModelError("it is quantised; give the model that it was made from")
    names_backbone = config.get("backbone") and not config.get("backbone_config")
    if names_backbone or str(config.get("model_type")).startswith("timm"):
        raise ModelError(f"its backbone is defined by other files, which are never fetched; {_BY_FACTORY}")
    plain = {key: value for key, value in config.items() if key not in _LEFT_OUT and not key.startswith("_")}
    for key, part in plain.items():
        if isinstance(part, dict) and key not in ("id2label", "label2id"):
            if key == "decoder_config":  # MaskFormer's is that of a whole DETR, whose backbone is not built
                part = {name: value for name, value in part.items() if "backbone" not in name}
            plain[key] = _without_loading_options(part)
    return plain


def _library() -> ModuleType:
    return import_extra("transformers", "huggingface")


def _semantic_classes() -> Mapping[str, str]:
    """What `AutoModelForSemanticSegmentation` chooses from."""
    _library()
    from transformers.models.auto.modeling_auto import MODEL_FOR_SEMANTIC_SEGMENTATION_MAPPING_NAMES

    return MODEL_FOR_SEMANTIC_SEGMENTATION_MAPPING_NAMES


def _class_and_settings(config: dict[str, Any]) -> tuple[Any, Any]:
    library, kind = _library(), config["model_type"]
    with quietly():
        # It takes the dictionary apart.
        settings = library.CONFIG_MAPPING[kind].from_dict(json.loads(json.dumps(config)))
    if kind in _QUERY_TYPES:
        return library.MODEL_FOR_UNIVERSAL_SEGMENTATION_MAPPING[type(settings)], settings
    return library.MODEL_FOR_SEMANTIC_SEGMENTATION_MAPPING[type(settings)], settings


@contextmanager
def quietly() -> Iterator[None]:
    """Without the library's bars and reports.

    The bars go by a hook, since `disable_progress_bar` also overwrites the user's choice for the hub's.
    """
    logging = _library().logging
    verbosity = logging.get_verbosity()
    hook = logging.set_tqdm_hook(lambda bar, args, options: bar(*args, **options | {"disable": True}))
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)
