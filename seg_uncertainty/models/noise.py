"""Data noise (Kendall and Gal, arXiv 1703.04977): the network also predicts the variance of its logits.

Training minimises −log (1/T) Σₜ softmax(logits + σ·εₜ)[label], with one σ for each pixel.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from seg_uncertainty.core.classes import VOID
from seg_uncertainty.core.errors import InputError, ModelError
from seg_uncertainty.models.bayesian import CONVOLUTIONS, Network
from seg_uncertainty.models.mixins import mix_in

# Small enough to leave a trained network's answers alone, large enough to have a gradient.
_FIRST_LOG_VARIANCE = -2.0
# Keeps the variance within float32 on inputs that are far from the training data.
_MAX_LOG_VARIANCE = 20.0


class WithNoise(nn.Module):
    """Mixed into a network whose last convolution has one channel more than there are classes."""

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """`out` is the logits `(B, K, *spatial)`, and `log_variance` is `(B, 1, *spatial)`."""
        both = super().forward(images)
        return {"out": both[:, :-1], "log_variance": both[:, -1:].clamp(max=_MAX_LOG_VARIANCE)}


def has_noise_head(model: nn.Module) -> bool:
    return isinstance(model, WithNoise)


def add_noise_head(model: Network) -> Network:
    """Widen the last convolution by one channel for the log variance, in place. Returns `model`.

    The logits and the `state_dict` keys stay the same. Call it before making the optimiser.
    """
    if has_noise_head(model):
        return model
    layer, before = _probe(model)
    original = dict(layer._parameters)
    axis = int(layer.transposed)
    for name, parameter in original.items():
        if parameter is not None:
            layer._parameters[name] = _widened(name, parameter, axis if name.startswith("weight") else 0)
    layer.out_channels += 1
    try:
        after = _probe(model)[1]
        if after[:, :-1].shape != before.shape or not torch.allclose(after[:, :-1], before, 1e-2, 1e-3):
            raise _unsuitable("the output changes when that convolution gains a channel")
    except ModelError:
        layer._parameters.update(original)
        layer.out_channels -= 1
        raise
    mix_in(model, WithNoise)
    return model


def sampled_noise_loss(
    logits: Tensor,
    log_variance: Tensor,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    ignore_index: int = VOID,
    samples: int = 8,
) -> Tensor:
    """The loss above in nats, averaged over labelled pixels as `cross_entropy` does; 0 if there are none.

    `logits` is `(B, K, *spatial)` with K ≥ 2, `log_variance` `(B, 1, *spatial)`, `target` `(B, *spatial)`
    and the class weights `weight` are `(K,)`.
    """
    if samples < 2 or samples % 2:
        raise InputError(
            f"the noise loss draws in pairs, so samples must be even and positive, not {samples}"
        )
    known = target != ignore_index
    labels = target.long().where(known, 0)[:, None]
    logits, sigma = logits.float(), (log_variance.float() / 2).exp()
    picked = []
    for _ in range(samples // 2):
        # With ε and −ε the terms that are linear in σ cancel. They are pure noise in σ's small gradient.
        noise = sigma * torch.randn(logits.shape, device=logits.device)
        picked += [noisy.log_softmax(dim=1).gather(1, labels) for noisy in (logits + noise, logits - noise)]
    losses = math.log(samples) - torch.cat(picked, dim=1).logsumexp(dim=1)
    shares = known.float() if weight is None else weight[labels[:, 0]] * known
    total = shares.sum()
    return (losses * shares).sum() / total.where(total > 0, 1)


def _widened(name: str, parameter: Tensor, axis: int) -> nn.Parameter:
    """A Bayesian layer's ρ repeats its last channel."""
    extra = parameter.detach().narrow(axis, -1, 1)
    if name in ("weight", "bias"):
        extra = torch.full_like(extra, _FIRST_LOG_VARIANCE if name == "bias" else 0.0)
    return nn.Parameter(torch.cat([parameter.detach(), extra], dim=axis), parameter.requires_grad)


def _probe(model: nn.Module) -> tuple[Any, Tensor]:
    """The convolution that runs last, and the output for a small fixed image."""
    layers = [layer for layer in model.modules() if isinstance(layer, CONVOLUTIONS)]
    if not layers:
        raise _unsuitable("it has no convolution")
    called: list[nn.Module] = []
    hooks = [layer.register_forward_hook(lambda layer, *_: called.append(layer)) for layer in layers]
    modes = {module: module.training for module in model.modules()}
    dims = len(layers[0].kernel_size)
    shape = (1, layers[0].in_channels, *[32 if dims == 3 else 64] * dims)
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            output = model.eval()(torch.randn(shape).to(layers[0].weight))
    except (RuntimeError, ValueError) as error:
        raise _unsuitable(f"it fails on an input of shape {shape} ({str(error).splitlines()[0]})") from error
    finally:
        for hook in hooks:
            hook.remove()
        for module, mode in modes.items():
            module.training = mode
    if not called or not isinstance(output, Tensor):
        raise _unsuitable("it does not return one tensor made by a convolution")
    return called[-1], output


def _unsuitable(reason: str) -> ModelError:
    return ModelError(f"a noise head needs a network that ends in a convolution giving logits, but {reason}")
