"""The `train` command: images and masks in, a checkpoint that can be sampled out."""

from functools import partial

import torch

from seg_uncertainty.checkpoints.checkpoint import check_channels, save_checkpoint
from seg_uncertainty.checkpoints.foreign import weights_file
from seg_uncertainty.core.console import counted, note, waiting
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.hardware import resolve_device, training_dtype
from seg_uncertainty.core.normalization import PRESETS
from seg_uncertainty.core.options.training import TrainOptions
from seg_uncertainty.core.resolution import chosen_mpp
from seg_uncertainty.models.distilled import set_head
from seg_uncertainty.models.inputs import spatial_dims
from seg_uncertainty.models.multilabel import mark_multilabel
from seg_uncertainty.sampling.boundary import Boundary
from seg_uncertainty.training.crops import Crops
from seg_uncertainty.training.dataset import (
    choose_normalization,
    in_channel_order,
    measure_split,
    open_dataset,
    warn_of_missing_classes,
)
from seg_uncertainty.training.folder import TrainingFolder
from seg_uncertainty.training.forward import Forward, probe_network
from seg_uncertainty.training.identity import run_identity
from seg_uncertainty.training.inputs import Inputs
from seg_uncertainty.training.loop import Loop
from seg_uncertainty.training.network import (
    check_outputs,
    make_random,
    read_init_and_classes,
    starting_network,
)
from seg_uncertainty.training.objective import Objective
from seg_uncertainty.training.resized import ResizedInputs, moved_anchors
from seg_uncertainty.training.validation import Validation


def train_network(settings: TrainOptions) -> None:
    """Train into `settings.out`, or resume the same run there. The global random state is left as it was."""
    device, folder = resolve_device(settings.device), TrainingFolder(settings.out)
    if settings.init and folder.model.exists() and folder.model.samefile(weights_file(settings.init)):
        raise InputError(f"training would replace {folder.model}, which it starts from; choose another --out")
    with folder.locked(), torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(settings.seed)
        _train(settings, folder, device)


def _train(settings: TrainOptions, folder: TrainingFolder, device: torch.device) -> None:
    init, classes, ignore = read_init_and_classes(settings)
    if init is not None:
        settings = settings.replace(resize=init.resize, output_key=init.output_key)
        settings = settings.replace(mpp=chosen_mpp(settings.mpp, init.mpp) or settings.mpp)
    # A run of release 0.1 goes on as it began: on `_0000` files alone, and with ImageNet's normalisation.
    earlier = None if settings.overwrite else folder.recorded_identity()
    as_before = {key for key in ("channel_files", "encoder_normalization") if earlier and key not in earlier}
    data = open_dataset(settings, classes, ignore, 1 if "channel_files" in as_before else None)
    with waiting("building the network"):
        start = starting_network(settings, init, data.decoder.classes, data.train.layout.channels)
        set_head(start.model, None)  # training changes what it reads
    model, channels, dims = start.model, start.channels, spatial_dims(start.model)
    if data.has_channel_files and channels != data.train.layout.channels:
        data = open_dataset(settings, classes, ignore, channels)
    classes, ignore = data.decoder.classes, data.decoder.ignore

    mpp, slides = data.scanned_mpp() if settings.mpp is None else settings.mpp, data.train.layout.slides
    anchored = int(settings.steps * settings.batch_size * (1 if slides else settings.balanced_crops))
    statistics = measure_split(data.train, classes, channels, dims, anchored)
    warn_of_missing_classes(statistics, classes)
    imagenet = PRESETS["imagenet"]
    pretrained = start.pretrained and (imagenet if "encoder_normalization" in as_before else start.pretrained)
    normalization = choose_normalization(settings, init, data.train.layout, statistics, pretrained)
    scaling = in_channel_order(normalization, settings)
    check_channels(scaling, channels)
    if init is None:
        note(f"normalisation: {scaling}")

    identity = run_identity(settings, classes, statistics.checksum, init, model)
    if data.has_channel_files:
        identity["channel_files"] = True
    if normalization == pretrained != imagenet:
        identity["encoder_normalization"] = normalization.to_json()
    state = folder.inspect(identity, settings.overwrite, device.type)
    if state == "finished":
        note(f"{folder.model} is already trained; add --overwrite to train it again")
        return

    kind = partial(ResizedInputs, resize=settings.resize) if settings.resize else Inputs
    feed = partial(kind, normalization=scaling, channels=channels, dims=dims)
    inputs = feed(data.train.examples, shapes := data.train.layout.shapes)
    anchors = moved_anchors(statistics.anchors, shapes, inputs.shapes)
    crops = Crops(inputs, anchors, settings, statistics.pixels if slides else None)
    probe, size = probe_network(model, channels, crops.size, settings.output_key)
    boundary = Boundary.of(probe.output, probe.activation, size, "auto", classes.multilabel)
    check_outputs(boundary.outputs, classes, ignore)
    mark_multilabel(model, classes.multilabel)
    make_random(model, settings, is_random=bool(probe.layers))
    dtype = training_dtype(settings.precision, device)
    forward = Forward(model, boundary, device, dtype, settings.output_key)
    objective, validation = Objective(forward, size, statistics, settings), None
    if data.validation is not None:
        measure_split(data.validation, classes, channels, dims)
        held_out = feed(data.validation.examples, data.validation.layout.shapes)
        validation = Validation(held_out, forward, size, objective.weights)

    save = partial(
        save_checkpoint,
        model,
        classes=classes,
        normalization=scaling,
        ignore_index=ignore,
        resize=settings.resize,
        output_key=settings.output_key,
        orientation=data.train.layout.orientation,
        mpp=mpp,
    )
    loop = Loop(model, objective, validation, folder, save, settings)
    if state == "unfinished":
        loop.restore()
    note(
        f"training on {counted(len(data.train.layout.shapes), 'image')}: "
        f"{counted(settings.steps, 'step')} of "
        f"{counted(settings.batch_size, 'crop')} of {'×'.join(map(str, crops.size))}, "
        f"in {'fp32' if dtype == torch.float32 else 'bf16'} on {device}"
    )
    # On a CPU, threads take cores from the step, so they pay only where a crop may have to wait for a file.
    workers = 4 if device.type == "cuda" else 0 if data.train.examples.in_memory else 2
    loop.run(crops, workers if settings.workers is None else settings.workers)
    note(f"wrote {folder.model}")
