"""What makes two training runs the same one."""

import zlib
from typing import Any

import torch
from torch import nn

from seg_uncertainty.checkpoints.checkpoint import Checkpoint
from seg_uncertainty.checkpoints.model_factory import factory_code
from seg_uncertainty.core.classes import ClassTable
from seg_uncertainty.core.options.training import TrainOptions
from seg_uncertainty.models import methods

# A run may be resumed with other values of these. Files count by their content, so they can move.
_NOT_IDENTITY = {
    *("out", "overwrite", "device", "precision", "workers", "save_every"),
    *("images", "masks", "classes", "label_map", "class_property", "init", "val_images", "val_masks"),
}


def run_identity(
    settings: TrainOptions, classes: ClassTable, checksum: int, init: Checkpoint | None, model: nn.Module
) -> dict[str, Any]:
    identity = {name: value for name, value in settings if name not in _NOT_IDENTITY}
    return identity | {
        "class_names": classes.names,
        "class_ids": classes.ids,
        "multilabel": classes.multilabel or None,
        "data_checksum": checksum,
        "init_checksum": init and _weights_checksum(init.model),
        "code_checksum": factory_code(model, settings.model_factory),
    }


def _weights_checksum(model: nn.Module) -> int:
    checksum = 0
    for tensor in methods.call(model, "state_dict").values():
        checksum = zlib.crc32(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data, checksum)
    return checksum
