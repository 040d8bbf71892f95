"""Synthetic predictions whose truth is drawn from known probabilities."""

from dataclasses import replace

import torch

from seg_uncertainty.core.classes import VOID
from seg_uncertainty.core.prediction import derive_prediction, entropy_of, map_tensors


def synthetic(seed=0, images=4, classes=4, shape=(24, 24), sharpness=3.0, temperature=1.0, void=0.1):
    """A prediction, a target and one pass. The truth follows softmax(log probs / temperature)."""
    generator = torch.Generator().manual_seed(seed)
    logits = sharpness * torch.randn(images, classes, *shape, generator=generator)
    noise = min(sharpness, 1.0) * torch.randn(4, *logits.shape, generator=generator)
    samples = (logits + noise).softmax(dim=2)
    prediction = derive_prediction(
        samples.mean(dim=0),
        samples.double().var(dim=0, correction=0).float(),
        expected_entropy=entropy_of(samples, dim=2).mean(dim=0),
    )
    gumbel = -torch.empty_like(logits).exponential_(generator=generator).log()
    target = (prediction.probs.clamp_min(1e-37).log() / temperature + gumbel).argmax(dim=1)
    target[torch.rand(target.shape, generator=generator) < void] = VOID
    return prediction, target, logits.softmax(dim=1)


def part(prediction, images=slice(None), window=()):
    """Some images of a prediction, or a window of them."""
    return map_tensors(prediction, lambda tensor: tensor[images][(..., *window)])


def with_calibrated_fields(prediction, temperature=2.0, threshold=0.1):
    """Fill the fields of a calibration by simple rules, without fitting one."""
    probs = (prediction.probs.clamp_min(1e-37).log() / temperature).softmax(dim=1)
    sets = (probs >= threshold).scatter(1, prediction.labels[:, None], True)
    return replace(prediction, calibrated_probs=probs, error_probability=1 - probs.amax(1), label_sets=sets)


def without_data(prediction, valid):
    """What the evaluator returns when the pixels outside `valid`, `(B, *spatial)`, hold no data."""
    blanks = {torch.int64: VOID, torch.bool: False, torch.float32: torch.nan}
    return map_tensors(
        prediction,
        lambda tensor: tensor.where(
            valid if tensor.ndim == valid.ndim else valid[:, None], blanks[tensor.dtype]
        ),
    )
