"""The table of sources of predictions. Each is loaded by a file of its own."""

from collections.abc import Callable

import torch

from seg_uncertainty.pipeline.sources.onnx import onnx_source
from seg_uncertainty.pipeline.sources.sampled import sampled_source
from seg_uncertainty.pipeline.sources.saved import labels_source, probabilities_source
from seg_uncertainty.pipeline.sources.source import Settings, Source

# Each gives None for settings that name another source. The last takes any.
SOURCES: list[Callable[[Settings, torch.device], Source | None]] = [
    onnx_source,
    probabilities_source,
    labels_source,
    sampled_source,
]


def load_source(settings: Settings, device: torch.device) -> Source:
    return next(filter(None, (load(settings, device) for load in SOURCES)))
