"""From the flags to loaded networks."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from torch import nn

from seg_uncertainty.checkpoints.checkpoint import Checkpoint, assemble, read_scaling
from seg_uncertainty.checkpoints.file import CheckpointFile
from seg_uncertainty.checkpoints.foreign import build_to_fit
from seg_uncertainty.checkpoints.model_factory import GivenNetwork, call_factory
from seg_uncertainty.core.classes import ClassTable
from seg_uncertainty.core.console import note
from seg_uncertainty.core.errors import InputError, ModelError, warn
from seg_uncertainty.core.normalization import Normalization
from seg_uncertainty.core.options.sources import (
    InputOptions,
    MultilabelChoice,
    Network,
    NetworkOptions,
    asks_multilabel,
)
from seg_uncertainty.models import methods
from seg_uncertainty.models.architectures import canonical_name
from seg_uncertainty.models.distilled import set_head
from seg_uncertainty.models.dropout import add_dropout, added_dropout, remove_dropout
from seg_uncertainty.models.inspection import spatial_dims, unwrap

ASSUMED = " (assumed; set it with --normalization, or --mean and --std)"


def load_network(
    path: Path | None, settings: NetworkOptions, classes: ClassTable | None, ignore: int | None
) -> Checkpoint:
    """Load one checkpoint, ours or another program's, and say on stderr how it will be fed.

    Without a path, the weights are those that the network given as `model=` already has.
    """
    if path is not None:
        file = CheckpointFile.read(path, settings.weights_key)
    elif isinstance(given := settings.model_factory, GivenNetwork):
        file = CheckpointFile(path := Path("model"), methods.call(given(), "state_dict"), None)
    else:
        raise InputError("no network was given; add --checkpoint FILE (checkpoint= or model= in Python)")
    normalization = given_normalization(settings)
    classes = classes.overlapping() if classes and asks_multilabel(settings) else classes
    model = _given_network(file, settings, classes)
    checkpoint = assemble(file, model, classes, normalization, ignore, settings)
    if checkpoint.classes.multilabel and not isinstance(settings, MultilabelChoice):
        raise overlap_refused(path)
    if file.record is None and isinstance(settings.model_factory, GivenNetwork):
        given = settings.model_factory
        checkpoint = replace(checkpoint, orientation=given.orientation, mpp=given.mpp)
    if classes and not (file.record and file.record.classes.ids == classes.ids):
        warn_of_shifted_ids(classes, ignore)
    if normalization is None and settings.max_value is not None:
        scaled = replace(checkpoint.normalization, max_value=settings.max_value)
        checkpoint = replace(checkpoint, normalization=scaled)
    assumed = normalization is None and file.preprocessing[0] is None
    advice = ASSUMED if assumed else ""
    note(f"{path}: normalisation: {checkpoint.normalization}{advice}")
    if checkpoint.resize:
        note(f"{path}: images are resized to {' by '.join(map(str, checkpoint.resize))} for the network")
    if settings.add_dropout is not None:
        _set_dropout(checkpoint.model, settings.add_dropout, settings)
    return checkpoint


def overlap_refused(path: object) -> ModelError:
    return ModelError(
        f"the classes of {path} overlap (--multilabel), and only train, calibrate, predict and evaluate "
        "take such a network"
    )


def load_networks(settings: Network, classes: ClassTable | None, ignore: int | None) -> list[Checkpoint]:
    """The members of an ensemble, or one network. All are fed and read alike, so they must agree."""
    members = [load_network(path, settings, classes, ignore) for path in settings.checkpoint or [None]]
    check_agreement(settings.checkpoint, [_interface(member) for member in members])
    return members


def check_agreement(paths: Sequence[Path], interfaces: Sequence[dict[str, object]]) -> None:
    first = interfaces[0]
    for path, interface in zip(paths[1:], interfaces[1:], strict=True):
        for what, value in interface.items():
            if value != first[what]:
                raise ModelError(
                    f"{paths[0]} and {path} differ in their {what} ({first[what]!s:.80} and "
                    f"{value!s:.80}); the members of an ensemble must agree"
                )


def load_trained(folder: Path, settings: NetworkOptions) -> Checkpoint:
    """What a training run with these settings has saved."""
    file = CheckpointFile.read(folder)
    return assemble(file, _given_network(file, settings, None), None, None, None, settings)


def given_normalization(settings: InputOptions) -> Normalization | None:
    """What `--normalization`, or `--mean` and `--std`, ask for; None where they are all absent."""
    if settings.normalization:
        chosen = Normalization.of(settings.normalization)
    elif settings.mean is not None or settings.std is not None:
        mean, std = settings.mean, settings.std
        chosen = read_scaling((0.0 if mean is None else mean, 1.0 if std is None else std))
    else:
        return None
    return chosen if settings.max_value is None else replace(chosen, max_value=settings.max_value)


def factory_network(settings: NetworkOptions, classes: int | None, in_channels: int | None) -> nn.Module:
    """A new network from `--model-factory`."""
    assert settings.model_factory is not None
    known = {"num_classes": classes, "in_channels": settings.in_channels or in_channels}
    return unwrap(call_factory(settings.model_factory, known))


def _given_network(
    file: CheckpointFile, settings: NetworkOptions, classes: ClassTable | None
) -> nn.Module | None:
    """The network that the flags describe; None leaves it to the file."""
    record = file.record
    if settings.model_factory:
        table = record.classes if record else classes
        return factory_network(
            settings, len(table) if table else None, record.in_channels if record else None
        )
    if not settings.model and not settings.encoder:
        return None
    if stored := file.architecture():
        encoder = stored.options.get("encoder_name")
        other_model = canonical_name(settings.model or stored.name) != stored.name
        if other_model or (encoder and settings.encoder not in (None, encoder)):
            described = f"{stored.name} on {encoder}" if encoder else stored.name
            note(f"{file.path} describes its own network, {described}; --model and --encoder are not used")
        return None
    noise_head = record is not None and record.blueprint.noise_head
    name = settings.model or "unet"
    return build_to_fit(name, settings.encoder, file.tensors, file.path, noise_head=noise_head)


def warn_of_shifted_ids(classes: ClassTable, ignore: int | None) -> None:
    """A count steps over the void id, and the weights cannot say whether their network did."""
    if ignore in range(count := len(classes)) and classes[-1] == f"class_{count}":
        warn(
            f"--classes {count} --ignore {ignore} takes the network to have no output for {ignore}, so its "
            f"last output is the id {count}; if it has one, give --classes a name for each output"
        )


def _set_dropout(model: nn.Module, rate: float, settings: NetworkOptions) -> None:
    """The flags replace dropout that was added before, at the same sites unless they name others."""
    where = settings.dropout_at or [entry["site"] for entry in added_dropout(model)] or None
    remove_dropout(model)
    set_head(model, None)  # it stood for other dropout
    if rate:
        add_dropout(model, rate, where=where, kind=settings.dropout_kind)
        note(f"dropout {rate:g} added after {', '.join(entry['site'] for entry in added_dropout(model))}")


def _interface(member: Checkpoint) -> dict[str, object]:
    return {
        "classes": list(zip(member.classes.ids, member.classes.names, strict=True)),
        "sigmoids (--multilabel)": member.classes.multilabel,
        "void label": member.ignore_index,
        "normalisation": member.normalization,
        "size (--resize)": member.resize,
        "µm per pixel": member.mpp,
        "output (--output-key)": member.output_key,
        "input channels": member.in_channels,
        "spatial dimensions": spatial_dims(member.model),
    }
