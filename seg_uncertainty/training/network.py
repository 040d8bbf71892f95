"""The network that a run starts from: new or fine-tuned, with its dropout, Bayesian layers and noise head."""

import math
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from seg_uncertainty.checkpoints.checkpoint import Checkpoint
from seg_uncertainty.checkpoints.file import CheckpointFile
from seg_uncertainty.checkpoints.foreign import channels_and_classes
from seg_uncertainty.checkpoints.hub import on_disk
from seg_uncertainty.checkpoints.networks import factory_network, given_spec, load_network
from seg_uncertainty.core.class_map import ClassMap
from seg_uncertainty.core.classes import ClassTable, count_advice
from seg_uncertainty.core.console import note
from seg_uncertainty.core.errors import InputError, ModelError
from seg_uncertainty.core.normalization import PRESETS, Normalization
from seg_uncertainty.core.options.sources import NetworkOptions, asks_overlap
from seg_uncertainty.core.options.training import TrainOptions
from seg_uncertainty.data.class_map import chosen_class_map
from seg_uncertainty.data.classes import load_with_classes, read_classes
from seg_uncertainty.models import methods
from seg_uncertainty.models.architectures import (
    DEFAULT_ENCODER,
    SMP,
    canonical_name,
    classifier_name,
    create_model,
)
from seg_uncertainty.models.bayesian import bayesian_spec, make_bayesian
from seg_uncertainty.models.blueprint import Blueprint
from seg_uncertainty.models.dropout import add_dropout, added_dropout, remove_dropout
from seg_uncertainty.models.hugging_face import HuggingFaceNetwork
from seg_uncertainty.models.inspection import convolutions
from seg_uncertainty.models.noise import add_noise_head, has_noise_head

_NEW_MODEL_DROPOUT, _ADDED_DROPOUT = 0.5, 0.2


@dataclass(frozen=True)
class StartingNetwork:
    model: nn.Module
    channels: int
    pretrained: Normalization | None = None  # how the encoder was fed then


def read_init_and_classes(options: TrainOptions) -> tuple[Checkpoint | None, ClassTable | None, int | None]:
    """The checkpoint to fine-tune, if any, the classes unless the masks name them, and the void label."""
    path, spec, ignore = options.init, options.classes, options.ignore
    classes, void = (None, ignore) if spec is None else read_classes(spec, ignore=ignore)
    classes = classes.overlapping(asks_overlap(options)) if classes else None
    class_map = chosen_class_map(options)
    if class_map and (path is None or options.multilabel):
        raise InputError("--class-map adds up the outputs of --init, whose classes must not overlap")
    if class_map and options.model_factory:
        raise InputError("--class-map replaces the classifier that --model-factory builds; leave out one")
    if path is None:
        return None, classes, void
    # Dropout is added later, with the rest of the method.
    plain = options.replace(add_dropout=None, dropout_at=(), dropout_kind="element")
    if class_map:
        init = load_network(path, plain, None, None)
        init = _with_added_classifier(init, class_map.for_outputs(init.classes), options)
        return init, init.classes, init.ignore_index
    if spec is not None and options.model_factory:
        init = load_with_classes(partial(load_network, path, plain), spec, ignore)
    else:
        # With other classes, the file's own are loaded as they are, and its last layer is made anew.
        init = load_network(path, plain.group(NetworkOptions) if spec else plain, None, void)
    if spec is None or options.model_factory:
        return init, init.classes, init.ignore_index
    classes, void = read_classes(spec, ignore=ignore, outputs=len(init.classes))
    classes = classes.overlapping(asks_overlap(options) or init.classes.overlap)
    if len(classes) != len(init.classes) or classes.overlap != init.classes.overlap:
        return init, classes, void
    # The same classes in another order keep their channels.
    file = CheckpointFile.read(on_disk(path)).self_describing()
    classes = file.classes(len(init.classes), classes)
    return init, classes, init.ignore_index if void is None else void


def check_outputs(outputs: int, classes: ClassTable, ignore: int | None) -> None:
    if outputs == len(classes):
        return
    advice = "list each of its classes, background included, and give the value that means void with --ignore"
    if classes.overlap:
        advice = count_advice(outputs, classes, ignore)
    elif ignore is not None and outputs == len(classes) + 1:
        advice = f"the void value {ignore} is never trained, so build the network without an output for it"
    raise ModelError(f"the network predicts {outputs} classes, and --classes lists {len(classes)}; {advice}")


def starting_network(
    options: TrainOptions, init: Checkpoint | None, classes: ClassTable, channels: int
) -> StartingNetwork:
    """`channels` is what the images have. A network that fixes its own keeps them."""
    channels = options.in_channels or channels
    if init is not None:
        model = init.model
        if len(init.classes) != len(classes):
            model = _with_new_classifier(init, len(classes), options)
            note(
                f"{options.init} predicts {len(init.classes)} classes, and --classes lists {len(classes)}: "
                "its classifier starts afresh, unless --class-map says which output is which class"
            )
        return StartingNetwork(methods.call(model, "cpu"), init.in_channels or channels)
    if options.model_factory:
        model = methods.call(methods.call(factory_network(options, len(classes), channels), "cpu"), "eval")
        return StartingNetwork(model, channels_and_classes(model, given_spec(options))[0] or channels)
    name = canonical_name(options.model or "unet")
    pretrained = name != "segnet-basic" if options.pretrained is None else options.pretrained
    model = create_model(
        name,
        num_classes=len(classes),
        in_channels=channels,
        encoder=options.encoder or DEFAULT_ENCODER,
        pretrained=pretrained,
        dropout=0,
    )
    if not pretrained or name == "segnet-basic" or channels != 3:
        return StartingNetwork(model, channels)
    return StartingNetwork(model, channels, _pretraining(model, options.encoder or DEFAULT_ENCODER, name))


def _pretraining(model: nn.Module, encoder: str, name: str) -> Normalization:
    """The normalisation that the encoder's weights were published with."""
    if name not in SMP:
        return PRESETS["imagenet"]
    published = getattr(getattr(model.encoder, "model", None), "pretrained_cfg", None)  # timm's
    if published is None:
        from segmentation_models_pytorch.encoders import get_preprocessing_params

        published = get_preprocessing_params(encoder)  # from a file that came with the weights
    return Normalization.of((published["mean"], published["std"]))


def make_random(model: nn.Module, options: TrainOptions, *, is_random: bool) -> None:
    """Add what the method asks for, in place. `is_random`: the network as it came can be sampled."""
    if options.noise_head:
        add_noise_head(model)
    rate = options.add_dropout if options.dropout is None else options.dropout
    if options.method == "bayes-by-backprop":
        # A checkpoint's own Bayesian layers are trained further, and no others are added unasked.
        if options.bayesian_layers or bayesian_spec(model) is None:
            make_bayesian(
                model,
                options.bayesian_layers or None,
                sigma_share=options.sigma_share,
                prior=options.prior,
                prior_sigma=options.prior_sigma,
            )
        rate = rate or 0.0
    elif rate is None and not (options.init or options.model_factory):
        rate = _NEW_MODEL_DROPOUT
    elif rate is None and not is_random:
        rate = _ADDED_DROPOUT
    if rate is None:
        return
    earlier = added_dropout(model)
    remove_dropout(model)
    if rate:
        where = options.dropout_at or [entry["site"] for entry in earlier] or None
        kind = earlier[0]["kind"] if earlier and options.add_dropout is None else options.dropout_kind
        add_dropout(model, rate, where=where, kind=kind)
        note(f"dropout {rate:g} after {', '.join(entry['site'] for entry in added_dropout(model))}")
    elif bayesian_spec(model) is None and not is_random:
        note("the network has no dropout; to sample it later, use --add-dropout, --flips or an ensemble")


def _with_added_classifier(init: Checkpoint, class_map: ClassMap, options: TrainOptions) -> Checkpoint:
    """Each class starts from the weights of its outputs.

    One output is copied exactly. A sum of probabilities is not linear in the logits, so several are averaged.
    """
    note(class_map.summary)
    old = {name: values.clone() for name, values in methods.call(init.model, "state_dict").items()}
    # The tensors of the classifier are those whose shape follows the number of classes.
    wider = _with_new_classifier(init, len(init.classes) + 1, options)
    names = [name for name, values in wider.state_dict().items() if values.shape != old[name].shape]
    model = _with_new_classifier(replace(init, model=wider), len(class_map.classes), options)
    new = model.state_dict()
    for name in names:
        _add_rows(new[name], old[name], class_map, is_bias=name.endswith("bias"))
    return replace(init, model=model, classes=class_map.classes, ignore_index=class_map.ignore)


def _add_rows(new: Tensor, old: Tensor, class_map: ClassMap, *, is_bias: bool) -> None:
    if len(old) == 1:  # one logit, against a background of 0
        old = torch.cat([torch.zeros_like(old), old])
    for channel, group in enumerate(class_map.groups):
        if group:
            new[channel] = old[group].mean(dim=0) + (math.log(len(group)) if is_bias else 0)
    new[len(class_map.classes) :] = old[len(class_map.rows) :]  # such as Mask2Former's "no object"


def _with_new_classifier(init: Checkpoint, count: int, options: TrainOptions) -> nn.Module:
    """Give the last convolution fresh weights for `count` classes."""
    model, head = init.model, classifier_name(init.model)
    mismatch = f"{options.init} predicts {len(init.classes)} classes, and --classes lists {count}"
    if isinstance(model, HuggingFaceNetwork) and not has_noise_head(model):
        renewed = model.with_outputs(count)
        return Blueprint(dropout=added_dropout(model)).complete(renewed)
    if head is None or has_noise_head(model):
        raise InputError(f"{mismatch}; this network's classifier cannot be replaced, so use its classes")
    # LR-ASPP adds the logits of two classifiers.
    for name in {head, head.replace("high_classifier", "low_classifier")}:
        layer = convolutions(model)[name]
        if "weight_rho" in layer._parameters:
            raise ModelError(f"{mismatch}; its classifier is Bayesian, so start from one that is not")
        fresh = nn.Conv2d(layer.in_channels, count, layer.kernel_size, bias=layer.bias is not None)
        layer.weight, layer.bias, layer.out_channels = fresh.weight, fresh.bias, count
    return model
