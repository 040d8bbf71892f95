"""The kinds of source of predictions. Each is loaded by a file of its own."""

import torch

from seg_uncertainty.core.input_spec import InputSpec
from seg_uncertainty.core.options.run import RunOptions
from seg_uncertainty.core.options.sources import Labels, Network, Onnx, Probabilities
from seg_uncertainty.inference.predictor import Predictor
from seg_uncertainty.pipeline.sources.onnx import is_finished_model, onnx_source
from seg_uncertainty.pipeline.sources.sampled import sampled_source
from seg_uncertainty.pipeline.sources.saved import labels_source, probabilities_source
from seg_uncertainty.pipeline.sources.source import Source, given_source


def load_source(options: RunOptions, device: torch.device, asked: InputSpec) -> Source:
    """`asked` is how the flags and a calibration want a network to be fed."""
    if isinstance(options.model, Predictor):
        return given_source(options.model, options, asked)
    if options.probabilities:
        return probabilities_source(options.source(Probabilities), options, device)
    if options.labels:
        return labels_source(options.source(Labels), options, device)
    if any(map(is_finished_model, options.checkpoint)):
        return onnx_source(options.source(Onnx), device, asked)
    # Nothing in these files is run, so there is nothing to trust.
    return sampled_source(options.replace(trust_code=False).source(Network), device, asked)
