"""Priors over one weight, and the divergence of a Gaussian posterior from each."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from seg_uncertainty.core.errors import InputError

KINDS = ("gaussian", "mixture")


@dataclass(frozen=True)
class Prior:
    """The prior on weights: N(0, sigma²), or `wide_share` of that and the rest N(0, narrow_sigma²)."""

    kind: str
    sigma: float
    narrow_sigma: float
    wide_share: float

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise InputError(f"the prior {self.kind!r} is not one of {', '.join(KINDS)}")
        for sigma in (self.sigma, self.narrow_sigma):
            if not 0 < sigma < math.inf:
                raise InputError(f"a prior's standard deviation must be positive and finite, not {sigma}")
        if not 0 < self.wide_share < 1:
            raise InputError(f"the wide Gaussian's share must lie between 0 and 1, not {self.wide_share}")

    def divergence(self, mean: Tensor, sigma: Tensor) -> Tensor:
        """KL(N(mean, sigma²) ‖ prior) in nats, summed over weights.

        It is exact for a Gaussian. For a mixture it is log q(w) − log p(w) at one fresh draw of w, which is
        unbiased in value and in gradient.
        """
        if self.kind == "gaussian":
            ratio = sigma / self.sigma
            return ((ratio.square() + (mean / self.sigma).square() - 1) / 2 - ratio.log()).sum()
        noise = torch.randn_like(sigma)
        squares = (mean + sigma * noise).square()
        # Both densities leave out 1/√(2π). The narrow one underflows a few widths from 0, hence log space.
        log_posterior = -noise.square() / 2 - sigma.log()
        log_prior = torch.logaddexp(
            math.log(self.wide_share / self.sigma) - squares / (2 * self.sigma**2),
            math.log((1 - self.wide_share) / self.narrow_sigma) - squares / (2 * self.narrow_sigma**2),
        )
        return (log_posterior - log_prior).sum()
