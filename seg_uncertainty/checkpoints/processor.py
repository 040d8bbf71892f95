"""What the image processor of a Hugging Face folder does, read from its config alone."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from seg_uncertainty.checkpoints.foreign import config_beside
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.input_spec import InputSpec
from seg_uncertainty.core.normalization import Normalization
from seg_uncertainty.core.resize_rule import ResizeRule

PREPROCESSOR = "preprocessor_config.json"
_QUERY_PROCESSORS = ("MaskFormer", "Mask2Former")
# For these, a size of one number is the shorter side. For the others it is both.
_IN_PROPORTION = (*_QUERY_PROCESSORS, "MobileViT", "MobileNet")
# Pillow's numbers for Lanczos and bicubic resampling.
_CUBIC = (1, 3)


def saved_preprocessing(weights: Path, asked: InputSpec) -> InputSpec:
    """How it scales and resizes images. What the caller has `asked` for need not be readable."""
    try:
        config = config_beside(weights, PREPROCESSOR) or {}
    except InputError:
        if asked.normalization is None:
            raise
        return InputSpec()
    file = weights.with_name(PREPROCESSOR)
    scaling = None
    resize = None
    try:
        scaling = _normalization(config)
    except (TypeError, ValueError, ArithmeticError) as error:
        if asked.normalization is None:
            raise InputError(
                f"{file} holds no usable normalisation; give --normalization, or --mean and --std "
                "(normalization= in Python)"
            ) from error
    try:
        resize = _resize(config, scaling)
    except (TypeError, ValueError, ArithmeticError) as error:
        if asked.resize is None:
            raise InputError(
                f"{file} resizes images in a way that cannot be followed ({error}); give a size with "
                "--resize, or --resize 0 to keep each image's own (resize= in Python)"
            ) from error
    return InputSpec(normalization=scaling, resize=resize)


def reduces_labels(weights: Path) -> bool:
    """Whether it takes 1 from the masks' values, and makes 0 void."""
    with suppress(InputError):  # then `saved_preprocessing` reports it, if it is needed
        config = config_beside(weights, PREPROCESSOR) or {}
        return any(config.get(key) is True for key in ("do_reduce_labels", "reduce_labels"))
    return False


def _normalization(config: dict[str, Any]) -> Normalization | None:
    # MobileViT's processor takes blue first, and has no mean.
    if config.get("do_normalize", "do_flip_channel_order" not in config):
        if config.get("image_mean") is None or config.get("image_std") is None:
            return None
        scaling = Normalization.of((config["image_mean"], config["image_std"]))
    else:
        scaling = Normalization()
    full = 1 / config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1.0
    scaling = replace(scaling, max_value=None if abs(full - 255) < 0.01 else full)
    return scaling.blue_first() if config.get("do_flip_channel_order") else scaling


def _resize(config: dict[str, Any], scaling: Normalization | None) -> ResizeRule | None:
    """A crop of the centre is not followed, since every pixel needs a label."""
    if config.get("size") is None or not config.get("do_resize", True):
        return None
    kind = str(config.get("image_processor_type") or config.get("feature_extractor_type"))
    size = _size(config, kind)
    has_queries = kind.startswith(_QUERY_PROCESSORS)
    pads = config.get("do_pad") and kind.startswith(("DPT", "Eomt", "Sapiens"))
    if pads or config.get("pad_size") or config.get("keep_aspect_ratio"):
        raise ValueError("it sets do_pad, pad_size or keep_aspect_ratio")
    multiple = (config.get("size_divisor", 32) or 1) if has_queries else 1
    rule = partial(
        ResizeRule, multiple=multiple, cubic=config.get("resample") in _CUBIC, rounds_under=scaling
    )
    if size.get("shortest_edge"):
        return rule(shortest=size["shortest_edge"], longest=size.get("longest_edge"))
    if not {"height", "width"} <= size.keys():
        raise ValueError("its size has neither height and width nor shortest_edge")
    step = config.get("ensure_multiple_of") or 1
    return rule(sides=tuple(round(size[name] / step) * step for name in ("height", "width")))


def _size(config: dict[str, Any], kind: str) -> dict[str, Any]:
    """Older releases of the library saved one number, or a pair."""
    size = config["size"]
    if isinstance(size, dict):
        return size
    if isinstance(size, list):
        return dict(zip(("height", "width"), size, strict=True))
    if kind.startswith(_IN_PROPORTION):
        return {"shortest_edge": size, "longest_edge": config.get("max_size")}
    return {"height": size, "width": size}
