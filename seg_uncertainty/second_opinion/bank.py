"""Novelty: one less the mean cosine similarity to the nearest reference patches.

After Galesso, Argus and Brox, arXiv 2211.06660.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

_SIZE, _CANDIDATES, _ROUNDS = 2**13, 2**15, 8
_NEAREST = 3
_AT_ONCE = 2**10


def novelty(bank: Tensor, features: Tensor) -> Tensor:
    """For `(..., D)` features, against `(N, D)` of unit length."""
    rows, count = F.normalize(features.flatten(0, -2).float(), dim=1), min(_NEAREST, len(bank))
    near = [(some @ bank.T).topk(count, sorted=False).values.mean(dim=1) for some in rows.split(_AT_ONCE)]
    return (1 - torch.cat(near)).clamp_min_(0).view(features.shape[:-1])


def choose_bank(features: Tensor, generator: torch.Generator) -> Tensor:
    """Which of `(N, D)` patches to keep: half at random, and half for being far from those before them."""
    candidates = torch.randperm(len(features), generator=generator)[:_CANDIDATES]
    if len(candidates) <= _SIZE:
        return candidates
    rows = F.normalize(features[candidates].float(), dim=1)
    chosen, nearest = [torch.arange(_SIZE // 2)], torch.full((len(rows),), -1.0)
    for _ in range(_ROUNDS):
        latest = rows[chosen[-1]].T
        nearest = nearest.maximum(torch.cat([(some @ latest).amax(dim=1) for some in rows.split(_AT_ONCE)]))
        # By chance, not the very farthest: those are often many copies of one thing.
        chances = (1 - nearest).clamp_min(0) ** 4 + 1e-30
        chosen.append(torch.multinomial(chances, _SIZE // 2 // _ROUNDS, generator=generator))
    return candidates[torch.cat(chosen)]
