"""Tiny networks and data whose right answers are known."""

import torch
from torch import nn


def pointwise(dims=2, classes=3, channels=2, seed=0):
    """No pixel sees another, and channel dropout draws the same masks at every size."""
    conv, drop = (nn.Conv2d, nn.Dropout2d) if dims == 2 else (nn.Conv3d, nn.Dropout3d)
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = nn.Sequential(conv(channels, 12, 1), nn.Tanh(), drop(0.4), conv(12, classes, 1))
    with torch.no_grad():
        model[-1].weight *= 6
    return model.eval()


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def noisy_labels(model, images, seed=0):
    """Labels drawn from the model's own softmax, so that its errors can be found."""
    with torch.no_grad():
        logits = model(images)
    gumbel = -torch.rand(logits.shape, generator=torch.Generator().manual_seed(seed)).log().neg().log()
    return (logits + gumbel).argmax(dim=1)


def batches_for(model, count=6, shape=(4, 2, 24, 20)):
    images = [noise(*shape, seed=100 + index) for index in range(count)]
    return [(batch, noisy_labels(model, batch, seed)) for seed, batch in enumerate(images)]
