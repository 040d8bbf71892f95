"""Bayes by Backprop (Blundell et al., arXiv 1505.05424): every weight is μ + softplus(ρ)·ε.

Training minimises KL(q(w) ‖ p(w)) − log p(D|w), with w drawn afresh at each step.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from seg_uncertainty.core.errors import InputError, ModelError, warn
from seg_uncertainty.models import methods
from seg_uncertainty.models.inspection import CONVOLUTIONS, Network, check_network, unwrap
from seg_uncertainty.models.mixins import mix_in

_PRIORS = ("gaussian", "mixture")
_CONVERTIBLE = (nn.Linear, *CONVOLUTIONS)
_RHO = {"weight": "weight_rho", "bias": "bias_rho"}


@dataclass(frozen=True)
class Prior:
    """The prior on weights: N(0, sigma²), or `wide_share` of that and the rest N(0, narrow_sigma²)."""

    kind: str
    sigma: float
    narrow_sigma: float
    wide_share: float

    def __post_init__(self) -> None:
        if self.kind not in _PRIORS:
            raise InputError(f"the prior {self.kind!r} is not one of {', '.join(_PRIORS)}")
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


class Bayesian(nn.Module):
    """Makes a layer's weights random. It is mixed into the layer, whose own `forward` runs on draws.

    `weight` and `bias` are μ, except during a call in train mode. Optimisers, initialisers and tracers all
    read those attributes and expect the parameters.
    """

    prior: Prior

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not self.training:
            return super().forward(*args, **kwargs)
        draws = {}
        for name, rho_name in _RHO.items():
            if (rho := getattr(self, rho_name, None)) is not None:
                # The draws would otherwise follow the memory format, which the sampler may change.
                noise = torch.randn_like(rho, memory_format=torch.contiguous_format)
                draws[name] = torch.addcmul(getattr(self, name), F.softplus(rho), noise)
        # A replica made by DataParallel keeps its means here, and not in `_parameters`.
        own = self.__dict__
        hidden = {name: own[name] for name in draws if name in own}
        own.update(draws)
        try:
            return super().forward(*args, **kwargs)
        finally:
            for name in draws:
                del own[name]
            own.update(hidden)


def make_bayesian(
    model: Network,
    where: str | Iterable[str] | None = None,
    *,
    sigma_share: float = 0.002,
    prior: str = "gaussian",
    prior_sigma: float = 1.0,
    prior_narrow_sigma: float = 0.0025,
    prior_wide_share: float = 0.5,
) -> Network:
    """Give linear and convolution layers a Gaussian over each weight and bias, in place. Returns `model`.

    The present weights become the means and keep their `state_dict` keys; `weight_rho` and `bias_rho` are
    added. The layers draw new weights at each call in train mode, and use the means in eval mode. Layers that
    are Bayesian already stay as they are. A parent that reads a layer's weight without calling the layer, as
    `nn.MultiheadAttention` does, gets the means.

    Args:
        where: dotted names of layers, or of modules whose layers are all converted. None is everywhere.
        sigma_share: the first σ, as a share of the standard deviation of each layer's weights.
        prior: "gaussian" is N(0, prior_sigma²). "mixture" is `prior_wide_share` of that, and the rest
            N(0, prior_narrow_sigma²).

    >>> [name for name in su.make_bayesian(network, where="0").state_dict() if "rho" in name]
    ['0.weight_rho', '0.bias_rho']
    """
    if not 0 < sigma_share < math.inf:
        raise InputError(f"sigma_share must be positive and finite, not {sigma_share}")
    chosen = Prior(prior, float(prior_sigma), float(prior_narrow_sigma), float(prior_wide_share))
    layers = _select(model, where)
    if any(isinstance(layer, Bayesian) and layer.prior != chosen for layer in layers):
        warn("some layers were Bayesian already, and keep their earlier prior")
    fresh = [layer for layer in layers if not isinstance(layer, Bayesian)]
    _convert(model, {layer: sigma_share * _spread(layer) for layer in fresh}, chosen)
    return model


def kl_divergence(model: nn.Module) -> Tensor:
    """KL(posterior ‖ prior) in nats, summed over the Bayesian weights: a scalar that carries gradients.

    Beside a cross-entropy that is a mean over pixels, divide it by the number of non-void training pixels.
    With the mixture prior it is an unbiased estimate from one draw, and so differs from call to call.

    >>> su.kl_divergence(su.make_bayesian(network)).item() > 0
    True
    """
    check_network(model)
    terms = []
    for mean, rho, prior in _posteriors(model):
        dtype = torch.promote_types(mean.dtype, torch.float32)
        sigma = F.softplus(rho.to(dtype)).clamp_min(torch.finfo(dtype).tiny)
        terms.append(prior.divergence(mean.to(dtype), sigma))
    if not terms:
        raise ModelError("the model has no Bayesian layers; call make_bayesian(model) first")
    return torch.stack([term.to(terms[0].device) for term in terms]).sum()


def variational_parameters(model: nn.Module) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
    """Every μ and, in the same order, every ρ. The prior regularises them, so weight decay must not."""
    posteriors = list(_posteriors(model))
    return [mean for mean, _, _ in posteriors], [rho for _, rho, _ in posteriors]


def bayesian_spec(model: nn.Module) -> dict[str, Any] | None:
    """Which layers are Bayesian, and with what priors, as JSON. None where there are none."""
    groups: dict[Prior, list[str]] = {}
    for name, layer in model.named_modules():
        if isinstance(layer, Bayesian):
            groups.setdefault(layer.prior, []).append(name)
    if not groups:
        return None
    return {"groups": [{"prior": asdict(prior), "layers": names} for prior, names in groups.items()]}


def restore_bayesian(model: nn.Module, spec: Mapping[str, Any]) -> None:
    """Convert the layers that `bayesian_spec` recorded, ready for `load_state_dict` to fill in μ and ρ."""
    modules = dict(model.named_modules())
    try:
        groups = [(Prior(**group["prior"]), list(group["layers"])) for group in spec["groups"]]
        missing = [name for _, names in groups for name in names if not _owns_weights(modules.get(name))]
    except (KeyError, TypeError) as error:
        raise ModelError("the record of Bayesian layers is damaged; save the checkpoint again") from error
    if missing:
        raise ModelError(
            f"the Bayesian layer {missing[0]!r} is not in this network; give the one that was saved"
        )
    for prior, names in groups:
        _convert(model, {modules[name]: 1.0 for name in names}, prior)


def _posteriors(model: nn.Module) -> Iterator[tuple[nn.Parameter, nn.Parameter, Prior]]:
    """μ, ρ and the prior of each weight tensor; tied ones once."""
    seen = set()
    for layer in methods.modules(model):
        if isinstance(layer, Bayesian):
            for name, rho_name in _RHO.items():
                mean, rho = layer._parameters.get(name), layer._parameters.get(rho_name)
                if mean is not None and rho is not None and rho not in seen:
                    seen.add(rho)
                    yield mean, rho, layer.prior


def _owns_weights(layer: nn.Module | None) -> bool:
    """Weight norm, spectral norm and pruning compute the weight from other parameters."""
    return isinstance(layer, _CONVERTIBLE) and layer._parameters.get("weight") is not None


def _select(model: nn.Module, where: str | Iterable[str] | None) -> list[nn.Module]:
    check_network(model)
    if where is None:
        where = ""
    names = [where] if isinstance(where, str) else list(where)
    if not names:
        raise InputError("where is empty; name some modules, or pass None for the whole model")
    roots = unwrap(model), model  # a name inside a wrapper needs no prefix
    modules = {name: module for root in roots for name, module in root.named_modules(remove_duplicate=False)}
    layers: dict[nn.Module, str] = {}
    for name in names:
        if name not in modules:
            top = ", ".join(child for child, _ in roots[0].named_children()) or "nothing"
            raise ModelError(f"the model has no module {name!r}; its top level holds {top}")
        inside = modules[name].named_modules(prefix=name)
        found = {layer: path for path, layer in inside if isinstance(layer, _CONVERTIBLE)}
        if not any(map(_owns_weights, found)):
            raise ModelError(
                f"{repr(name) if name else 'the model'} holds no linear or convolution layer with weights "
                "of its own; scripted, pruned and weight-normalised layers cannot be made Bayesian"
            )
        layers.update(found.items())
    for layer, path in layers.items():
        if any(map(nn.parameter.is_lazy, methods.parameters(layer))):
            raise ModelError(f"the lazy layer {path!r} has no weights yet; run the model once first")
    if computed := [path for layer, path in layers.items() if not _owns_weights(layer)]:
        warn(f"layers that compute their weight from other parameters stay fixed: {', '.join(computed)}")
    return [layer for layer in layers if _owns_weights(layer)]


def _spread(layer: nn.Module) -> float:
    """The weights' standard deviation. Where all are equal, that of a usual initialisation."""
    weight = layer.get_parameter("weight").detach().double()
    spread = weight.std(correction=0).item()
    if not math.isfinite(spread):
        raise ModelError(f"the weights of {layer} are not finite; start from an earlier checkpoint")
    return spread or 1 / math.sqrt(3 * weight[0].numel())


def _convert(model: nn.Module, sigmas: Mapping[nn.Module, float], prior: Prior) -> None:
    rhos = {mean: rho for mean, rho, _ in _posteriors(model)}
    for layer, sigma in sigmas.items():
        if not isinstance(layer, Bayesian):
            start = sigma + math.log(-math.expm1(-sigma))  # The inverse of softplus, without overflow.
            for name, rho_name in _RHO.items():
                if (mean := layer._parameters.get(name)) is not None:
                    if mean not in rhos:
                        rhos[mean] = nn.Parameter(torch.full_like(mean, start))
                    layer.register_parameter(rho_name, rhos[mean])
            mix_in(layer, Bayesian)
        vars(layer)["prior"] = prior
