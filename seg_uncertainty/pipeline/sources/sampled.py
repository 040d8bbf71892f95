"""PyTorch networks as a source: sampled, or run once."""

import math
from functools import partial

import torch

from seg_uncertainty.checkpoints.checkpoint import Checkpoint
from seg_uncertainty.checkpoints.model_factory import digest_layers, factory_code
from seg_uncertainty.checkpoints.networks import load_networks
from seg_uncertainty.core.console import note
from seg_uncertainty.core.input_spec import InputSpec
from seg_uncertainty.core.options.sources import Network
from seg_uncertainty.data.classes import load_with_classes
from seg_uncertainty.inference.distilled import network_predictor
from seg_uncertainty.inference.sampled import SampledPredictor
from seg_uncertainty.models import methods
from seg_uncertainty.models.distilled import head_of
from seg_uncertainty.models.inspection import weights_sha256
from seg_uncertainty.moments.backends import fused_kernels
from seg_uncertainty.pipeline.sources.source import Source


def sampled_source(options: Network, device: torch.device, asked: InputSpec) -> Source:
    fused_kernels(options.backend, device, 0)  # refuses a backend that cannot run here
    members = load_members(options, asked)
    first = members[0]
    options = options.replace(**first.spec.reading)
    identity = options.identity() | {
        "checkpoint": [member.sha256 for member in members if member.sha256],
        # The user's code can change between runs, and with it a dropout rate, while the weights stay.
        "layers": digest_layers(first.model) if options.model_factory else None,
    }
    if head := head_of(first.model) if len(members) == 1 else None:
        note(head.record.notice)
        identity["distilled"] = weights_sha256([head])
    networks = [methods.call(member.model, "to", device) for member in members]
    predictor = network_predictor(networks, options.replace(device=str(device)))
    # The user's code may have threads or state of its own, and a budget is for one process.
    may_fork = not options.model_factory and options.memory_budget is None
    return Source(
        predictor,
        first.classes,
        first.ignore_index,
        first.spec,
        identity,
        sampled=head is None,
        code=factory_code(first.model, options.model_factory),
        trained_on=frozenset().union(*(member.trained_on for member in members)),
        assumed_for=networks[0] if first.is_assumed else None,
        members=members,
        pixel_bytes=partial(_pixel_bytes, predictor) if may_fork else None,
    )


def _pixel_bytes(predictor: SampledPredictor) -> float:
    return max((network.pixel_bytes for network in predictor.networks), default=math.inf)


def load_members(options: Network, asked: InputSpec | None = None) -> list[Checkpoint]:
    return load_with_classes(partial(load_networks, options, asked=asked), options.classes, options.ignore)
