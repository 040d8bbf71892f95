"""`export`: a checkpoint, and perhaps a calibration, in; one ONNX file that gives the maps out."""

import copy
import os
from dataclasses import replace
from functools import partial
from pathlib import Path

from seg_uncertainty.calibration.calibration import (
    AnyCalibration,
    Calibration,
    as_calibration,
    check_binding,
    serialize,
)
from seg_uncertainty.checkpoints.checkpoint import metadata_of
from seg_uncertainty.checkpoints.metadata import Metadata
from seg_uncertainty.checkpoints.networks import given_spec, load_network
from seg_uncertainty.checkpoints.onnx_file import Exported, OnnxFile, import_runtime, is_onnx
from seg_uncertainty.core.atomic import atomic_path, check_writable
from seg_uncertainty.core.console import say, waiting
from seg_uncertainty.core.errors import InputError, ModelError, about
from seg_uncertainty.core.options.sources import Network, NetworkOptions
from seg_uncertainty.core.resize_rule import ResizeRule
from seg_uncertainty.data.class_map import chosen_class_map, load_outputs, offering_class_map
from seg_uncertainty.data.classes import load_with_classes
from seg_uncertainty.exporting.conversion import EXAMPLES, TOLERANCE, check_export, check_size, convert, noise
from seg_uncertainty.exporting.graph import MapsGraph
from seg_uncertainty.inference.distilled import network_predictor
from seg_uncertainty.inference.stack import stack
from seg_uncertainty.inference.tiled import TileLayout
from seg_uncertainty.models.distilled import head_of
from seg_uncertainty.models.inspection import refuse_sigmoids


def export_network(options: Network, given: Path | AnyCalibration | None, out: Path) -> None:
    weights = next(iter(options.checkpoint), None)
    import_runtime()
    _check_files(weights, out)
    calibration = _exportable(given) if given else None
    asked = given_spec(options).over(calibration.binding.spec if calibration else None)
    class_map = chosen_class_map(options, asked.class_map)
    with waiting("loading the network"), offering_class_map():
        load = partial(load_network, weights, options.group(NetworkOptions), asked=asked)
        if class_map:
            loaded = load_outputs(lambda count: load_with_classes(load, count, None), class_map)
        else:
            loaded = load_with_classes(load, options.classes or None, options.ignore)
    refuse_sigmoids(loaded.model, "export")
    if loaded.in_channels is None:
        raise ModelError("the network does not show how many channels it takes; give --in-channels")
    if isinstance(loaded.resize, ResizeRule):
        raise ModelError(
            f"the network's images are resized by a rule that a graph cannot hold ({loaded.resize}); give "
            "one size with --resize, or --resize 0 to resize them yourself"
        )
    check_size(loaded.model)
    channels, sides = loaded.in_channels, loaded.resize
    once = options.replace(one_pass=True, plan=False, device="cpu", **loaded.spec.reading)
    source = network_predictor(loaded.model, once)
    if class_map:
        class_map = class_map.for_outputs(loaded.classes)
        source = source.with_class_map(class_map)
        spec = replace(loaded.spec, class_map=class_map)
        loaded = replace(loaded, classes=class_map.classes, ignore_index=class_map.ignore, spec=spec)
    ours = stack(source, TileLayout(), loaded.resize)
    example = noise(2, channels, *EXAMPLES[source.dims])
    if (classes := ours.predict(example).probs.shape[1]) != len(loaded.classes):
        raise InputError(f"the network predicts {classes} classes, and {len(loaded.classes)} are listed")
    if calibration:
        with about(_name(given)):
            check_binding(calibration, replace(ours.binding(), spec=loaded.spec), classes)
        ours = stack(source, TileLayout(), loaded.resize, calibration=calibration)
    head = None if class_map else copy.deepcopy(head_of(loaded.model))
    with waiting("exporting"), atomic_path(out) as path:
        model = convert(
            MapsGraph(source.networks[0], head and head.cpu(), sides, calibration, class_map),
            example,
        )
        _described(metadata_of(loaded), ours.binding().weights, calibration).store(model)
        path.write_bytes(model.SerializeToString())
        check_export(path, ours.predict)
    say(f"Wrote {out}, which gives {', '.join(output.name for output in model.graph.output)}")
    say(f"In ONNX Runtime they were within {TOLERANCE} of ours at three sizes")


def _described(metadata: Metadata, weights: str, calibration: Calibration | None) -> Exported:
    """A class map is inside the graph, which is then another network, with the user's classes for its own."""
    if class_map := metadata.spec.class_map:
        weights = f"{weights}+{class_map.checksum}"
        metadata = replace(metadata, spec=replace(metadata.spec, class_map=None), distilled=None)
        if calibration:
            spec = replace(calibration.binding.spec, class_map=None)
            binding = replace(calibration.binding, weights=weights, spec=spec)
            calibration = replace(calibration, binding=binding)
    return Exported(metadata, weights, serialize(calibration) if calibration else None)


def _check_files(weights: Path | None, out: Path) -> None:
    if weights and is_onnx(weights):
        raise InputError(f"{weights} is an ONNX model already; give the PyTorch weights")
    if os.path.lexists(out) and not _is_export(out):
        raise InputError(f"{out} exists and is not an earlier export; remove it or choose another")
    check_writable(out)


def _is_export(path: Path) -> bool:
    try:
        return path.is_file() and OnnxFile.read(path, whole=True).exported is not None
    except (InputError, ModelError):
        return False


def _exportable(given: Path | AnyCalibration) -> Calibration:
    calibration = as_calibration(given)
    if not isinstance(calibration, Calibration):
        raise InputError(f"{_name(given)} is for overlapping classes, which cannot be exported")
    if calibration.second_opinion:
        raise InputError(
            f"{_name(given)} has a second opinion, whose encoder cannot go into the file; calibrate without "
            "--second-opinion, or export without it and give it to predict beside the ONNX file"
        )
    binding = calibration.binding
    if binding.samples > 1 or binding.flips != "none" or binding.dropout:
        raise InputError(
            f"{_name(given)} needs samples, flips or an ensemble, and an exported file makes one pass; "
            "calibrate a distilled network, or one network with --one-pass"
        )
    return calibration


def _name(calibration: Path | AnyCalibration | None) -> object:
    return calibration if isinstance(calibration, Path) else "calibration="
