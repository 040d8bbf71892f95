"""Data noise (Kendall and Gal, arXiv 1703.04977): the network also predicts the variance of its logits.

Training minimises −log (1/T) Σₜ softmax(logits + σ·εₜ)[label], with one σ for each pixel.
"""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from seg_uncertainty.core.classes import VOID
from seg_uncertainty.core.errors import InputError, ModelError
from seg_uncertainty.models.inspection import Network, check_network, convolutions, on_trial, unwrap
from seg_uncertainty.models.mixins import mix_in
from seg_uncertainty.models.outputs import check_log_variance, main_output, resize_to

# Small enough to leave a trained network's answers alone, large enough to have a gradient.
_FIRST_LOG_VARIANCE = -2.0
# Keeps the variance within float32 on inputs that are far from the training data.
_MAX_LOG_VARIANCE = 20.0


class WithNoise(nn.Module):
    """Splits a network's output into logits and their log variance, which is its last channel."""

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """`out` is the logits `(B, K, *spatial)`, and `log_variance` is `(B, 1, *spatial)`."""
        output = super().forward(images)
        output = output if isinstance(output, Mapping) else {"out": output}
        both = output["out"]
        return {**output, "out": both[:, :-1], "log_variance": both[:, -1:].clamp(max=_MAX_LOG_VARIANCE)}


def has_noise_head(model: nn.Module) -> bool:
    return isinstance(model, WithNoise)


def add_noise_head(model: Network) -> Network:
    """Make a network also predict the noise in its training masks, in place. Returns `model`.

    The convolution that gives the logits gains one channel, so call this before making the optimiser. The
    network then returns a dict: `out` is the same logits `(B, K, *spatial)` as before, and `log_variance`
    is `(B, 1, *spatial)`. Train it with `noise_loss`, and predictions have an `aleatoric` map.

    >>> list(su.add_noise_head(network)(torch.randn(1, 3, 16, 16)))
    ['out', 'log_variance']
    """
    check_network(model)
    network = unwrap(model)
    called, output = _probe(network)
    if "log_variance" not in output:
        logits = output["out"]
        # An auxiliary classifier may run after the main one.
        candidates = [layer for layer in reversed(called) if layer.out_channels == logits.shape[1]][:2]
        if not any(_try_widening(network, layer, logits) for layer in candidates):
            raise _unsuitable("none of its convolutions can gain a channel and leave the logits as they are")
        mix_in(network, WithNoise)
    return model


def noise_loss(
    output: Mapping[str, Tensor],
    target: Tensor,
    *,
    weight: Tensor | None = None,
    ignore_index: int | None = 255,
    samples: int = 8,
) -> Tensor:
    """What replaces cross-entropy for a network with a noise head: a mean over non-void pixels, in nats.

    Args:
        output: What the network returned, with its `out` and `log_variance`.
        target: Class indices, `(B, *spatial)` or `(B, 1, *spatial)`. The output is resized to them.
        weight: Class weights `(K,)`, as for `cross_entropy`.
        ignore_index: The mask value of void pixels.
        samples: The draws of noise for each pixel; an even number.

    >>> output = su.add_noise_head(network)(torch.randn(1, 3, 16, 16))
    >>> su.noise_loss(output, torch.randint(2, (1, 16, 16))).backward()
    """
    logits, log_variance = main_output(output)
    if log_variance is None:
        raise ModelError("the output has no 'log_variance'; call add_noise_head(model) first")
    check_log_variance(log_variance, logits)
    target = target.squeeze(1) if target.ndim == logits.ndim else target
    if target.ndim != logits.ndim - 1 or len(target) != len(logits):
        raise InputError(f"a target of shape {tuple(target.shape)} does not fit logits {tuple(logits.shape)}")
    if logits.shape[1] == 1:
        logits = torch.cat([torch.zeros_like(logits), logits], dim=1)
    labels = target.long()
    void = torch.zeros_like(labels, dtype=torch.bool) if ignore_index is None else labels == ignore_index
    if (wrong := ~void & ((labels < 0) | (labels >= logits.shape[1]) | (labels != target))).any():
        raise InputError(
            f"the target holds {target[wrong][0].item():g}, and the classes are 0 to {logits.shape[1] - 1}; "
            "if that value means void, pass it as ignore_index"
        )
    logits, log_variance = (resize_to(part, target.shape[1:]) for part in (logits, log_variance))
    labels = labels.masked_fill(void, VOID)
    return sampled_noise_loss(logits, log_variance, labels, weight=weight, samples=samples)


def sampled_noise_loss(
    logits: Tensor, log_variance: Tensor, target: Tensor, *, weight: Tensor | None = None, samples: int = 8
) -> Tensor:
    """`noise_loss` for K ≥ 2 logits and labels of their size that are classes or VOID; 0 if all are VOID."""
    if samples < 2 or samples % 2:
        raise InputError(
            f"the noise loss draws in pairs, so samples must be even and positive, not {samples}"
        )
    known = target != VOID
    labels = target.long().where(known, 0)[:, None]
    logits = logits.float()
    sigma = (log_variance.float() / 2).exp()
    picked = []
    for _ in range(samples // 2):
        # With ε and −ε the terms that are linear in σ cancel. They are pure noise in σ's small gradient.
        noise = sigma * torch.randn(logits.shape, device=logits.device)
        picked += [noisy.log_softmax(dim=1).gather(1, labels) for noisy in (logits + noise, logits - noise)]
    losses = math.log(samples) - torch.cat(picked, dim=1).logsumexp(dim=1)
    shares = known.float() if weight is None else weight[labels[:, 0]] * known
    total = shares.sum()
    return (losses * shares).sum() / total.where(total > 0, 1)


def _try_widening(model: nn.Module, layer: Any, logits: Tensor) -> bool:
    """Give `layer` one more channel, and keep it only if the network passes it on beside its `logits`."""
    original = dict(layer._parameters)
    for name, parameter in original.items():
        if parameter is not None:
            axis = int(layer.transposed and name.startswith("weight"))
            layer._parameters[name] = _widened(name, parameter, axis)
    layer.out_channels += 1
    with suppress(ModelError):
        after = _probe(model)[1]["out"][:, :-1]
        if after.shape == logits.shape and torch.allclose(after, logits, 1e-2, 1e-3):
            return True
    layer._parameters.update(original)
    layer.out_channels -= 1
    return False


def _widened(name: str, parameter: Tensor, axis: int) -> nn.Parameter:
    """A Bayesian layer's ρ repeats its last channel."""
    extra = parameter.detach().narrow(axis, -1, 1)
    if name in ("weight", "bias"):
        extra = torch.full_like(extra, _FIRST_LOG_VARIANCE if name == "bias" else 0.0)
    return nn.Parameter(torch.cat([parameter.detach(), extra], dim=axis), parameter.requires_grad)


def _probe(model: nn.Module) -> tuple[list[Any], Mapping[str, Tensor]]:
    """The convolutions in the order in which they run, and the output for a small fixed image."""
    layers = list(convolutions(model).values())
    if not layers:
        raise _unsuitable("it has no convolution")
    dims = len(layers[0].kernel_size)
    shape = (1, layers[0].in_channels, *[32 if dims == 3 else 64] * dims)
    try:
        with on_trial(model) as called:
            torch.default_generator.manual_seed(0)
            output = model(torch.randn(shape, device="cpu").to(layers[0].weight))
    except (RuntimeError, ValueError, AssertionError) as error:
        reason = " ".join(str(error).split())[:200]
        raise _unsuitable(f"it fails on an input of shape {shape} ({reason})") from error
    output = output if isinstance(output, Mapping) else {"out": output}
    if not isinstance(output.get("out"), Tensor):
        raise _unsuitable("it returns neither a tensor nor a dict with 'out'")
    return [layer for layer in called if layer in layers], output


def _unsuitable(reason: str) -> ModelError:
    return ModelError(
        f"a noise head needs a network that ends in a convolution giving logits, but {reason}; "
        "have the network itself return a dict with 'out' and 'log_variance'"
    )
