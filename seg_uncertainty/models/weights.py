"""Telling networks apart by their weights."""

import hashlib
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from seg_uncertainty.models import methods


def named_weights(models: Sequence[nn.Module]) -> list[tuple[str, Tensor]]:
    entries = (entry for model in models for entry in sorted(methods.call(model, "state_dict").items()))
    return [(name, tensor) for name, tensor in entries if isinstance(tensor, Tensor)]


def weights_sha256(models: Sequence[nn.Module]) -> str:
    digest = hashlib.sha256()
    for name, tensor in named_weights(models):
        digest.update(f"{name}{tuple(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
