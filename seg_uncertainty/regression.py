"""Dropout as a Gaussian process, for regression (Gal and Ghahramani, arXiv 1506.02142).

T is the number of samples, N of examples and D of outputs. `tau` is the precision of the observation noise,
in the inverse square of the targets' unit. `dropout` is the probability of dropping a unit.

>>> su.regression.sample(torch.nn.Dropout(0.5), torch.ones(3, 1), samples=10).shape
torch.Size([10, 3, 1])
"""

import math

import torch
from torch import Tensor, nn

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.hardware import resolve_device
from seg_uncertainty.core.limits import MAX_SAMPLES
from seg_uncertainty.core.options.sampling import SEEDS, whole_number
from seg_uncertainty.models.inspection import check_network
from seg_uncertainty.sampling.plain import sample_outputs

__all__ = [
    "model_precision",
    "objective",
    "predictive_log_likelihood",
    "predictive_moments",
    "sample",
    "weight_penalty",
]


def sample(model: nn.Module, inputs: Tensor, *, samples: int = 100, seed: int = 0) -> Tensor:
    """`(T, N, D)` outputs for `(N, ...)` inputs, with only the random layers switched on.

    Sample t is one network applied to every row, so it is one function drawn from the posterior. The model
    and the global random state are left as they were.
    """
    check_network(model)
    if not isinstance(inputs, Tensor) or not inputs.ndim or not inputs.numel():
        found = tuple(inputs.shape) if isinstance(inputs, Tensor) else f"a {type(inputs).__name__}"
        raise InputError(f"inputs must be a tensor (N, ...) with N at least 1, not {found}")
    resolve_device(inputs.device)  # refuses one whose generator we cannot fork
    samples = whole_number("samples", samples, 2, MAX_SAMPLES)
    seed = whole_number("seed", seed, *SEEDS)
    return sample_outputs(model, inputs, samples, seed).reshape(samples, len(inputs), -1)


def objective(
    model: nn.Module,
    outputs: Tensor,
    targets: Tensor,
    *,
    length_scale: float,
    dropout: float,
    num_examples: int,
    tau: float,
) -> Tensor:
    """The paper's training loss for one batch of `outputs` and `targets`, each `(B, D)` or `(B,)`.

    It is (1/2B) Σ‖y − ŷ‖² + l²(1 − dropout)/(2τN) ‖W‖² + l²/(2τN) ‖b‖², where N is `num_examples`, the size
    of the whole training set. W is every parameter with several axes, and b every other one named a bias.
    """
    on_weights, on_biases = (
        weight_penalty(length_scale=length_scale, dropout=rate, num_examples=num_examples, tau=tau)
        for rate in (dropout, 0.0)
    )
    outputs = outputs[:, None] if outputs.ndim == 1 else outputs
    if outputs.ndim != 2 or not len(outputs):
        raise InputError(f"outputs must be (B, D) or (B,) with B at least 1, not {tuple(outputs.shape)}")
    loss = (outputs - _as_targets(targets, outputs)).square().sum(dim=1).mean() / 2
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1:
            loss = loss + on_weights * parameter.square().sum()
        elif "bias" in name.rpartition(".")[2]:
            loss = loss + on_biases * parameter.square().sum()
    return loss


def weight_penalty(*, length_scale: float, dropout: float, num_examples: int, tau: float) -> float:
    """λ = l²(1 − dropout) / (2Nτ), for the loss (1/2N) Σ‖y − ŷ‖² + λ‖W‖².

    Beside that loss, PyTorch's coupled `weight_decay` is 2λ.
    """
    _check_positive(tau=tau)
    return _penalty_times_tau(length_scale, dropout, num_examples) / tau


def model_precision(*, length_scale: float, dropout: float, num_examples: int, penalty: float) -> float:
    """τ = l²(1 − dropout) / (2Nλ): the inverse of `weight_penalty`."""
    _check_positive(penalty=penalty)
    return _penalty_times_tau(length_scale, dropout, num_examples) / penalty


def predictive_moments(samples: Tensor, tau: float) -> tuple[Tensor, Tensor]:
    """The mean `(N, D)` and covariance `(N, D, D)` of `(T, N, D)` samples, with the noise τ⁻¹I added."""
    _check_positive(tau=tau)
    samples = _as_samples(samples)
    wide = samples.double()
    mean = wide.mean(dim=0)
    centred = wide - mean
    covariance = torch.einsum("tni,tnj->nij", centred, centred) / len(samples)
    covariance.diagonal(dim1=1, dim2=2).add_(1 / float(tau))
    return mean.to(samples.dtype), covariance.to(samples.dtype)


def predictive_log_likelihood(samples: Tensor, targets: Tensor, tau: float) -> Tensor:
    """log p(y) in nats, `(N,)`, under the mixture of T Gaussians of precision τ around `(T, N, D)` samples.

    `targets` is `(N, D)`, or `(N,)` for one output.
    """
    _check_positive(tau=tau)
    samples = _as_samples(samples)
    count, _, outputs = samples.shape
    errors = samples.double() - _as_targets(targets, samples[0])
    exponents = errors.square().sum(dim=2) * (-tau / 2)
    constant = outputs / 2 * math.log(tau / (2 * math.pi)) - math.log(count)
    return (exponents.logsumexp(dim=0) + constant).to(samples.dtype)


def _penalty_times_tau(length_scale: float, dropout: float, num_examples: int) -> float:
    _check_positive(length_scale=length_scale, num_examples=num_examples)
    if not 0 <= dropout < 1:
        raise InputError(f"dropout is the probability of dropping a unit, from 0 to below 1, not {dropout}")
    return length_scale**2 * (1 - dropout) / (2 * num_examples)


def _check_positive(**values: float) -> None:
    for name, value in values.items():
        if not 0 < value < math.inf:
            raise InputError(f"{name} must be positive and finite, not {value}")


def _as_samples(samples: Tensor) -> Tensor:
    samples = torch.as_tensor(samples)
    if samples.ndim != 3 or not len(samples):
        raise InputError(f"samples must be (T, N, D) with T at least 1, not {tuple(samples.shape)}")
    return samples.to(torch.promote_types(samples.dtype, torch.float32))


def _as_targets(targets: Tensor, outputs: Tensor) -> Tensor:
    """Give `targets` the outputs' shape `(N, D)`. Broadcasting `(N,)` would pair each row with all others."""
    targets = torch.as_tensor(targets, device=outputs.device)
    if targets.ndim == 1 and outputs.shape[1] == 1:
        targets = targets[:, None]
    if targets.shape != outputs.shape:
        raise InputError(f"targets must be (N, D) = {tuple(outputs.shape)}, not {tuple(targets.shape)}")
    return targets
