"""Another program's saved outputs as a source: probabilities, logits or labels."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from seg_uncertainty.calibration.calibration import as_calibration, class_count
from seg_uncertainty.core.binding import SAVED_LABELS, SAVED_PROBABILITIES
from seg_uncertainty.core.class_map import REST, ClassMap
from seg_uncertainty.core.classes import ClassTable, check_outputs
from seg_uncertainty.core.console import note
from seg_uncertainty.core.errors import InputError, warn
from seg_uncertainty.core.input_spec import InputSpec
from seg_uncertainty.core.limits import AUTO_TILE_PIXELS, AUTO_TILE_VALUES
from seg_uncertainty.core.options.data import ImageOptions, MaskOptions
from seg_uncertainty.core.options.run import PredictOptions
from seg_uncertainty.core.options.sources import Labels, Probabilities, asks_overlap
from seg_uncertainty.data.classes import read_classes
from seg_uncertainty.data.saved.folders import read_folders
from seg_uncertainty.data.saved.inputs import SavedOutputs
from seg_uncertainty.data.saved.labels import decide_labels
from seg_uncertainty.data.saved.pairing import paired_items
from seg_uncertainty.data.tables import integer
from seg_uncertainty.inference.saved import SavedPredictor
from seg_uncertainty.moments.backends import fused_kernels
from seg_uncertainty.pipeline.sources.source import Source

# The most pixels times classes times folders in a tile, where there are many.
_TILE_VALUES = 2**26

# About what each saved probability takes while it is read and scored.
_VALUE_BYTES = 24


def probabilities_source(options: Probabilities, images: ImageOptions, device: torch.device) -> Source:
    roots = options.probabilities
    fused_kernels(options.backend, device, 0)  # refuses a backend that cannot run here
    table = read_classes(options.classes, ignore=options.ignore)[0] if options.classes else None
    listed = len(options.as_flagged(table)) if table else None
    items = paired_items(images, roots, "probability")
    items, count = read_folders(items, options, listed)
    classes, void = _classes(options, count, listed)
    for index, root in enumerate(roots):
        files = [item.saved[index] for item in items if not item.saved[index].fault]
        kinds = " and ".join(sorted({file.values for file in files}))
        axes = " and ".join(sorted({file.axes for file in files}))
        note(
            f"{root} holds {kinds} of {count} classes, in the axis order {axes} (k is the class; see --axes)"
        )
    each, problems = len(classes.problems[0].classes), len(classes.problems)
    predictor = SavedPredictor(SAVED_PROBABILITIES, len(roots), each, device, options.backend, problems)
    identity: dict[str, Any] = {
        "probabilities": _places(roots),
        "output": options.output,
        "axes": options.axes,
    }
    if options.probability_max:
        identity["probability_max"] = options.probability_max
    saved = SavedOutputs(items, classes, stated=options.output != "auto")
    tile = options.tile or _tile(len(roots), each * problems)
    return Source(
        predictor,
        classes,
        void,
        InputSpec(),
        identity,
        tile=tile,
        sampled=False,
        saved=saved,
        pixel_bytes=lambda: _VALUE_BYTES * len(roots) * each * problems,
    )


def labels_source(
    options: Labels, images: ImageOptions, device: torch.device, class_map: ClassMap | None = None
) -> Source:
    root = options.labels
    assert root is not None
    if isinstance(images, MaskOptions) and images.label_map and not class_map:
        warn("--label-map turns the ids of the masks alone; --class-map turns those of --labels")
    items = paired_items(images, [root], "label")
    if class_map and not any(item.saved[0].annotation for item in items):
        _refuse_names(class_map, root)
    # No file need hold the last class that the calibration knows.
    calibration = images.calibration if isinstance(images, PredictOptions) else None
    count = class_count(as_calibration(calibration)) if calibration else None
    position = images.mask_position if isinstance(images, MaskOptions | PredictOptions) else "auto"
    decoder = decide_labels(
        items,
        root,
        class_map.classes if class_map else options.classes,
        class_map.ignore if class_map else options.ignore,
        class_map=class_map,
        count=count,
        position=position,
        overlap=asks_overlap(options),
    )
    problems = options.as_flagged(decoder.classes).problems
    description = decoder.description.replace("masks", "labels", 1).replace("--label-map", "--class-map")
    note(f"{len(decoder.classes)} classes in {root}: {description}")
    predictor = SavedPredictor(SAVED_LABELS, 1, len(problems[0].classes), device, problems=len(problems))
    identity = {"labels": _places([root]), "label_encoding": decoder.to_json()}
    saved = SavedOutputs(items, decoder.classes, decoder)
    return Source(
        predictor,
        decoder.classes,
        decoder.ignore,
        InputSpec(),
        identity,
        sampled=False,
        saved=saved,
        labels_only=True,
        pixel_bytes=lambda: _VALUE_BYTES * sum(len(problem.classes) for problem in problems),
    )


def _refuse_names(class_map: ClassMap, root: Path) -> None:
    names = [output for output, _ in class_map.rows if output != REST and not output[0].isdecimal()]
    if names:
        raise InputError(
            f"the class map names the output {names[0][:60]!r}, and the labels in {root} hold only ids; "
            "give each output as its id in those files"
        )


def _classes(options: Probabilities, count: int, listed: int | None) -> tuple[ClassTable, int | None]:
    outputs = None if listed == count else count  # some networks have an output for the void row too
    classes, void = read_classes(options.classes or str(count), ignore=options.ignore, outputs=outputs)
    if integer(options.classes) == count and classes.ids[-1] == count:
        raise InputError(
            f"--classes {count} --ignore {void} does not say whether the files have a channel for {void}; if "
            f"so, leave out --classes or give it a name for each channel, and if not, a table whose ids "
            f"leave out {void}"
        )
    classes = options.as_flagged(classes)
    check_outputs(count, classes, void, f"the network behind {options.probabilities[0]}")
    return classes, void


def _tile(folders: int, classes: int) -> tuple[int, ...]:
    """All folders of a tile are held at once, and the usual tiles allow only for the classes."""
    if folders == 1 or folders * classes * AUTO_TILE_PIXELS <= AUTO_TILE_VALUES:
        return ()
    return (max(32, math.isqrt(_TILE_VALUES // (folders * classes))),)


def _places(roots: Sequence[Path]) -> list[str]:
    """Another folder is another model. Within one, a file that changes has only its own input done again."""
    return [str((root if root.is_dir() else root.parent).resolve()) for root in roots]
