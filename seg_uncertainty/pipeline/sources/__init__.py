"""The kinds of source of predictions. Each is loaded by a file of its own."""

from dataclasses import replace

import torch

from seg_uncertainty.core.class_map import ClassMap
from seg_uncertainty.core.console import note
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.input_spec import InputSpec
from seg_uncertainty.core.options.run import RunOptions
from seg_uncertainty.core.options.sources import Labels, Network, Onnx, Probabilities
from seg_uncertainty.data.class_map import chosen_class_map, load_outputs, offering_class_map
from seg_uncertainty.inference.predictor import Predictor
from seg_uncertainty.pipeline.sources.onnx import is_finished_model, onnx_source
from seg_uncertainty.pipeline.sources.sampled import sampled_source
from seg_uncertainty.pipeline.sources.saved import labels_source, probabilities_source
from seg_uncertainty.pipeline.sources.source import Source, given_source


def load_source(options: RunOptions, device: torch.device, asked: InputSpec) -> Source:
    """`asked` is how the flags and a calibration want a network to be fed."""
    class_map = chosen_class_map(options, asked.class_map)
    if class_map is None:
        with offering_class_map():
            return _load(options, device, asked)
    if options.multilabel:
        raise InputError("the outputs of overlapping classes do not add up, so leave out --class-map")
    if options.labels:
        source = labels_source(options.source(Labels), options, device, class_map)
    else:
        own = options.replace(ignore=None)
        source = load_outputs(lambda count: _load(own.replace(classes=count), device, asked), class_map)
        class_map = class_map.for_outputs(source.classes)
        source = _added_up(source, class_map)
    spec = replace(source.spec, class_map=class_map)
    return replace(source, spec=spec, identity=source.identity | {"class_map_checksum": class_map.checksum})


def _added_up(source: Source, class_map: ClassMap) -> Source:
    note(class_map.summary)
    if source.calibration:
        note("the calibration in the file is for the network's own classes, so it is not used")
    return replace(
        source,
        predictor=source.predictor.with_class_map(class_map),
        classes=class_map.classes,
        ignore=class_map.ignore,
        calibration=None,
    )


def _load(options: RunOptions, device: torch.device, asked: InputSpec) -> Source:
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
