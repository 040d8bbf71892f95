"""What a Hugging Face folder's `preprocessor_config.json` says of feeding its network."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from seg_uncertainty.checkpoints.foreign import config_beside
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.normalization import Normalization

NAME = "preprocessor_config.json"


def saved_preprocessing(weights: Path) -> tuple[Normalization | None, tuple[int, ...] | None]:
    """The normalisation, and the height and width that images are resized to; None where it does not say."""
    config = config_beside(weights, NAME) or {}
    try:
        return _normalization(config), _size(config)
    except (TypeError, ValueError, ArithmeticError) as error:
        raise InputError(
            f"{weights.with_name(NAME)} holds no usable normalisation; give --normalization, or --mean and "
            "--std (normalization= in Python)"
        ) from error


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


def _size(config: dict[str, Any]) -> tuple[int, ...] | None:
    size = config.get("size") if config.get("do_resize", True) else None
    sides: Any = (size.get("height"), size.get("width")) if isinstance(size, dict) else (size, size)
    return sides if all(isinstance(side, int) and side > 0 for side in sides) else None
