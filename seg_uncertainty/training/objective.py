"""What a step minimises: cross-entropy or the noise head's loss, plus the KL of any Bayesian weights."""

import torch
from torch import Tensor
from torch.nn import functional

from seg_uncertainty.core.options.training import TrainOptions
from seg_uncertainty.models.bayesian import kl_divergence, variational_parameters
from seg_uncertainty.models.losses import cross_entropy, median_frequency_weights
from seg_uncertainty.models.noise import sampled_noise_loss
from seg_uncertainty.training.forward import Forward, each_part
from seg_uncertainty.training.statistics import SplitStatistics

_POWERS = {"none": 0.0, "sqrt-median-frequency": 0.5, "median-frequency": 1.0}


class Objective:
    """A batch's loss. That is a mean over pixels, so the KL is divided by all the labelled pixels."""

    def __init__(
        self, forward: Forward, size: tuple[int, ...], statistics: SplitStatistics, settings: TrainOptions
    ) -> None:
        self._forward, self._size = forward, size
        power = _POWERS[settings.class_weights]
        pixels, present = (
            each.reshape(statistics.parts, -1)
            for each in (statistics.pixels, statistics.pixels_where_present)
        )
        weights = [median_frequency_weights(a, b, power) for a, b in zip(pixels, present, strict=True)]
        self.weights = torch.cat(weights).to(forward.device)
        self._kl_factor = settings.kl_temperature / int(statistics.pixels.sum())
        self._rhos = variational_parameters(forward.model)[1]

    def __call__(self, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """`loss`, in nats per pixel. With Bayesian weights also `likelihood`, and `kl` in nats in all."""
        logits, log_variance = self._forward(images, self._size)
        losses = [
            cross_entropy(own, truth, weights)
            if log_variance is None
            else sampled_noise_loss(own, log_variance, truth, weight=weights)
            for own, truth, weights in each_part(logits, labels.to(logits.device), self.weights)
        ]
        likelihood = torch.stack(losses).mean()
        if not self._rhos:
            return {"loss": likelihood}
        kl = kl_divergence(self._forward.model)
        return {"loss": likelihood + self._kl_factor * kl, "likelihood": likelihood, "kl": kl}

    def median_sigma(self) -> dict[str, float]:
        """Over all Bayesian weights; empty where there are none."""
        if not self._rhos:
            return {}
        median = torch.cat([rho.detach().flatten() for rho in self._rhos]).median()
        return {"median_sigma": functional.softplus(median).item()}
