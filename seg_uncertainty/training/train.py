"""The `train` command: images and masks in, a checkpoint that can be sampled out."""

import math
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from seg_uncertainty.checkpoints.checkpoint import Checkpoint, write_checkpoint
from seg_uncertainty.checkpoints.file import CheckpointFile
from seg_uncertainty.checkpoints.foreign import weights_file
from seg_uncertainty.checkpoints.hub import on_disk
from seg_uncertainty.checkpoints.model_factory import factory_code
from seg_uncertainty.checkpoints.networks import given_normalization, given_spec
from seg_uncertainty.core.console import counted, note, setup_note, waiting
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.hardware import resolve_device, training_dtype
from seg_uncertainty.core.input_spec import stated_voids
from seg_uncertainty.core.job import as_identity, resumed_options
from seg_uncertainty.core.normalization import PRESETS, Normalization
from seg_uncertainty.core.options.training import TrainOptions
from seg_uncertainty.core.resize_rule import fixed_sides
from seg_uncertainty.core.resolution import chosen_mpp
from seg_uncertainty.data.inputs import check_scale
from seg_uncertainty.models import methods
from seg_uncertainty.models.distilled import set_head
from seg_uncertainty.models.inspection import bytes_of, mark_sigmoids, spatial_dims
from seg_uncertainty.pipeline.normalization_check import check_assumed
from seg_uncertainty.sampling.output_reader import OutputReader
from seg_uncertainty.training.class_bias import find_class_bias, match_areas
from seg_uncertainty.training.crops import RandomCrops
from seg_uncertainty.training.dataset import (
    Dataset,
    Labelled,
    choose_normalization,
    in_channel_order,
    measure_split,
    open_dataset,
    trained_spec,
    warn_of_missing_classes,
)
from seg_uncertainty.training.folder import TrainingFolder, TrainingRecord
from seg_uncertainty.training.inputs import NetworkInputs, ResizedInputs, moved_anchors
from seg_uncertainty.training.loop import Loop
from seg_uncertainty.training.network import (
    check_outputs,
    make_random,
    read_init_and_classes,
    starting_network,
)
from seg_uncertainty.training.objective import Forward, Objective, Validation, WholeImages, probe_network
from seg_uncertainty.training.statistics import SplitStatistics


@dataclass(frozen=True)
class _Setup:
    """All that says which run this is. `start` is its network before the first step."""

    options: TrainOptions
    data: Dataset
    statistics: SplitStatistics
    start: Checkpoint
    channels: int
    record: TrainingRecord


def train_network(options: TrainOptions, given: Labelled | None = None) -> None:
    """Train into `options.out`, or resume the same run there. The global random state is left as it was.

    What is `given` takes the place of the options' images and masks.
    """
    device, folder = resolve_device(options.device), TrainingFolder(options.out)
    if options.init and folder.model.exists() and folder.model.samefile(weights_file(on_disk(options.init))):
        raise InputError(f"training would replace {folder.model}, which it starts from; choose another --out")
    with folder.locked(), torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        earlier = None if options.overwrite else folder.read_record()
        if earlier is not None:
            options = resumed_options(
                options, earlier.identity, finished=earlier.finished, given=earlier.given
            )
        torch.default_generator.manual_seed(options.seed)
        setup = _set_up(options, given, folder, earlier, device)
        state = folder.begin(setup.record, earlier)
        if state == "finished":
            note(f"{folder.model} is already trained; add --overwrite to train it again")
        else:
            _fit(setup, folder, device, resume=state == "unfinished")


def _set_up(
    options: TrainOptions,
    given: Labelled | None,
    folder: TrainingFolder,
    earlier: TrainingRecord | None,
    device: torch.device,
) -> _Setup:
    """Read the data once, build the network, and decide how it is fed."""
    init, classes, ignore = read_init_and_classes(options)
    if init is not None:
        options = options.replace(resize=fixed_sides(init.resize), output_key=init.output_key)
        options = options.replace(mpp=chosen_mpp(options.mpp, init.mpp) or options.mpp)
        options = options.replace(**init.spec.voids | stated_voids(options))
        if options.stored_values is None:
            options = options.replace(stored_values=init.spec.stored_values)
    began_on_single_files = earlier is not None and not earlier.channel_files
    orientation = _orientation(folder, earlier, init)
    if given is None:
        data = open_dataset(options, classes, ignore, 1 if began_on_single_files else None, orientation)
    else:
        data = Dataset.of(given, orientation)
    outputs = init.classes if init and data.class_map else data.decoder.classes
    with waiting("building the network"):
        start = starting_network(options, init, outputs, data.train.layout.channels)
        set_head(start.model, None)  # training changes what it reads
    model, channels, dims = start.model, start.channels, spatial_dims(start.model)
    if given is None and data.has_channel_files and channels != data.train.layout.channels:
        data = open_dataset(options, classes, ignore, channels, orientation)
    classes = data.decoder.classes
    ignore = init.ignore_index if init and data.class_map else data.decoder.ignore

    mpp = data.scanned_mpp() if options.mpp is None else options.mpp
    anchored_share = 1 if data.train.layout.slides else options.balanced_crops
    anchored = int(options.steps * options.batch_size * anchored_share)
    statistics = measure_split(data.train, classes, channels, dims, anchored)
    warn_of_missing_classes(statistics, classes)
    pretrained = start.pretrained
    if pretrained and earlier and earlier.encoder_normalization:
        pretrained = Normalization.of(earlier.encoder_normalization)
    normalization = choose_normalization(options, init, data.train.layout, statistics, pretrained)
    scaling = in_channel_order(normalization, options)
    spec = replace(
        init.spec if init else given_spec(options), normalization=scaling, in_channels=channels, mpp=mpp
    )
    spec = replace(spec, stored_values=options.stored_values, **stated_voids(options)).fitted_to(dims)
    if earlier is None and (init or given_normalization(options)):  # any other was made for these images
        # A new network learns whichever values it is given.
        reading = spec.stored_values if init or spec.scaling != PRESETS["none"] else bool(spec.stored_values)
        check_scale(data.train.examples.items, replace(spec, stored_values=reading))
    if earlier is None and init is not None:
        check_assumed(init, data.train.examples.items)
    if init is None:
        setup_note(f"normalisation: {scaling}")

    # Files count by their content, so they may move.
    identity = options.identity() | {
        "class_names": classes.names,
        "class_ids": classes.ids,
        "multilabel": classes.overlap,
        "data_checksum": statistics.checksum,
        "init_checksum": None if init is None else _weights_checksum(init.model),
    }
    record = TrainingRecord(
        device=device.type,
        identity=as_identity(identity),
        given=sorted(options.model_fields_set & identity.keys()),
        code_checksum=factory_code(model, options.model_factory),
        channel_files=data.has_channel_files,
        encoder_normalization=None if pretrained is None else as_identity(pretrained.to_json()),
    )
    trained_on = data.trained_on if init is None else data.trained_on | init.trained_on
    checkpoint = Checkpoint(
        model=model, classes=outputs, ignore_index=ignore, spec=spec, trained_on=trained_on
    )
    return _Setup(options, data, statistics, checkpoint, channels, record)


def _fit(setup: _Setup, folder: TrainingFolder, device: torch.device, *, resume: bool) -> None:
    options, data, statistics, start = setup.options, setup.data, setup.statistics, setup.start
    model, classes, dims = start.model, start.classes, spatial_dims(start.model)
    kind = partial(ResizedInputs, resize=start.spec.resize) if start.spec.resize else NetworkInputs
    feed = partial(kind, normalization=start.spec.scaling, channels=setup.channels, dims=dims)
    layout = data.train.layout
    inputs = feed(data.train.examples, layout.shapes)
    anchors = moved_anchors(statistics.anchors, layout.shapes, inputs.shapes)
    crops = RandomCrops(inputs, anchors, options, statistics.pixels if layout.slides else None)

    probe, size, spec = probe_network(model, start.spec, crops.size)
    output_reader = OutputReader.of(
        probe.output, probe.activation, size, spec.output or "auto", classes.overlap
    )
    check_outputs(output_reader.outputs, classes, start.ignore_index)
    mark_sigmoids(model, classes.overlap)
    make_random(model, options, is_random=bool(probe.layers))
    dtype = training_dtype(options.precision, device)
    forward = Forward(model, output_reader, device, dtype, spec.output_key, data.class_map)
    objective = Objective(forward, size, statistics, options)

    last_changes: list[Callable[[], None]] = []
    if options.match_areas and objective.weights.max() > objective.weights.min():
        exact = Forward(model, output_reader, device, torch.float32, spec.output_key, data.class_map)
        bias = find_class_bias(exact, (setup.channels, *size))
        if bias is None:
            objective.keep_weights_out_of_logits()
        else:
            trained_pixels = options.steps * options.batch_size * math.prod(crops.size)
            images = WholeImages(inputs, forward, size)
            last_changes.append(partial(match_areas, bias, images, objective.weights, trained_pixels))
    if options.keep_init:
        first = {name: each.to("cpu", copy=True) for name, each in methods.call(model, "state_dict").items()}
        last_changes.append(partial(_average_with, model, first, options.keep_init))
    validation = None
    if data.validation is not None:
        measure_split(data.validation, classes, setup.channels, dims)
        held_out = feed(data.validation.examples, data.validation.layout.shapes)
        validation = Validation(WholeImages(held_out, forward, size), objective.weights)

    checkpoint = replace(start, spec=trained_spec(spec, data.train, dims))
    loop = Loop(model, objective, validation, folder, partial(write_checkpoint, checkpoint), options)
    if resume:
        loop.restore()
    note(
        f"training on {counted(len(layout.shapes), 'image')}: {counted(options.steps, 'step')} of "
        f"{counted(options.batch_size, 'crop')} of {'×'.join(map(str, crops.size))}, "
        f"in {'fp32' if dtype == torch.float32 else 'bf16'} on {device}"
    )
    loop.run(crops, _workers(options, device, data.train.examples.in_memory), last_changes)
    note(f"wrote {folder.model}")


def _average_with(model: nn.Module, other: Mapping[str, Tensor], share: float) -> None:
    """Move the weights, and batch norm's statistics, this share of the way to the `other` ones."""
    averaged = {
        name: own.lerp(other[name].to(own), share) if own.is_floating_point() else own
        for name, own in methods.call(model, "state_dict").items()
    }
    methods.call(model, "load_state_dict", averaged)


def _orientation(
    folder: TrainingFolder, earlier: TrainingRecord | None, init: Checkpoint | None
) -> tuple[str, ...] | None:
    """A run goes on reading scans as it began, and fine-tuning as its checkpoint did. None leaves it open."""
    if earlier is not None:
        with suppress(InputError):  # then the run starts again, or is refused for that file
            begun = CheckpointFile.read(folder.model).metadata
            return (begun.spec.orientation or ()) if begun else None
    return (init.spec.orientation or None) if init else None


def _workers(options: TrainOptions, device: torch.device, in_memory: bool) -> int:
    if options.workers is not None:
        return options.workers
    if device.type == "cuda":
        return 4
    # On a CPU, threads take cores from the step, so they pay only where a crop may have to wait for a file.
    return 0 if in_memory else 2


def _weights_checksum(model: nn.Module) -> int:
    checksum = 0
    for tensor in methods.call(model, "state_dict").values():
        checksum = zlib.crc32(bytes_of(tensor), checksum)
    return checksum
