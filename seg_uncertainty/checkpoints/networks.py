"""From the flags to loaded networks, and from a network that a command changed to a new file."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from torch import nn

from seg_uncertainty.checkpoints.checkpoint import (
    Checkpoint,
    assemble,
    read_scaling,
    write_checkpoint,
)
from seg_uncertainty.checkpoints.file import CheckpointFile
from seg_uncertainty.checkpoints.foreign import build_to_fit
from seg_uncertainty.checkpoints.hub import on_disk
from seg_uncertainty.checkpoints.model_factory import GivenNetwork, call_factory
from seg_uncertainty.core.atomic import check_writable
from seg_uncertainty.core.classes import ClassTable
from seg_uncertainty.core.console import note, setup_note
from seg_uncertainty.core.errors import InputError, ModelError
from seg_uncertainty.core.input_spec import InputSpec
from seg_uncertainty.core.normalization import Normalization
from seg_uncertainty.core.options.sources import (
    InputOptions,
    Network,
    NetworkOptions,
    asks_overlap,
)
from seg_uncertainty.core.resize_rule import fixed_sides
from seg_uncertainty.models import methods
from seg_uncertainty.models.architectures import canonical_name
from seg_uncertainty.models.blueprint import Blueprint
from seg_uncertainty.models.distilled import set_head
from seg_uncertainty.models.dropout import add_dropout, added_dropout, remove_dropout
from seg_uncertainty.models.inspection import spatial_dims, unwrap


def given_spec(options: InputOptions) -> InputSpec:
    """What the flags state."""
    return InputSpec(
        normalization=given_normalization(options),
        max_value=options.max_value,
        bgr=options.bgr,
        in_channels=options.in_channels,
        resize=options.resize,
        spacing=() if options.resize == () else None,
    ).over(InputSpec.of_output(options))


def note_feeding(path: Path, spec: InputSpec, *, assumed: bool) -> None:
    advice = " (assumed; set it with --normalization, or --mean and --std)" if assumed else ""
    setup_note(f"{path}: normalisation: {spec.scaling}{advice}")
    if sides := fixed_sides(spec.resize):
        setup_note(f"{path}: images are resized to {' by '.join(map(str, sides))} for the network")
    elif spec.resize:
        setup_note(f"{path}: images are resized for the network, to {spec.resize}")


def load_network(
    path: Path | None,
    options: NetworkOptions,
    classes: ClassTable | None,
    ignore: int | None,
    asked: InputSpec | None = None,
) -> Checkpoint:
    """Load one checkpoint, ours or another program's, and say on stderr how it will be fed.

    Without a path, it is the network or `Checkpoint` that a Python caller gave. `asked` is what the flags
    and a calibration state, and by default what the flags do.
    """
    given = options.model_factory
    if path is not None:
        file = CheckpointFile.read(on_disk(path), options.weights_key)
    elif isinstance(given, GivenNetwork):
        path = Path("model")
        file = CheckpointFile(path, methods.call(given(), "state_dict"), given.metadata)
    else:
        raise InputError("no network was given; add --checkpoint FILE (checkpoint= or model= in Python)")
    asked = asked or given_spec(options)
    classes = classes.overlapping(asks_overlap(options)) if classes else None
    model = _given_network(file, options, classes)
    checkpoint = assemble(file, model, classes, ignore, asked, asks_overlap(options))
    note_feeding(path, checkpoint.spec, assumed=checkpoint.is_assumed)
    if options.add_dropout is not None:
        _set_dropout(checkpoint.model, options.add_dropout, options)
    return checkpoint


def load_networks(
    options: Network, classes: ClassTable | None, ignore: int | None, asked: InputSpec | None = None
) -> list[Checkpoint]:
    """The members of an ensemble, or one network. All are fed and read alike, so they must agree."""
    members = [load_network(path, options, classes, ignore, asked) for path in options.checkpoint or [None]]
    check_agreement(options.checkpoint, [_interface(member) for member in members])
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


def load_trained(folder: Path, options: NetworkOptions) -> Checkpoint:
    """What a training run with these options has saved."""
    file = CheckpointFile.read(folder)
    return assemble(
        file, _given_network(file, options, None), None, None, InputSpec(in_channels=options.in_channels)
    )


def given_normalization(options: InputOptions) -> Normalization | None:
    """What `--normalization`, or `--mean` and `--std`, ask for; None where they are all absent."""
    if options.normalization:
        chosen = Normalization.of(options.normalization)
    elif options.mean is not None or options.std is not None:
        mean, std = options.mean, options.std
        chosen = read_scaling((0.0 if mean is None else mean, 1.0 if std is None else std))
    else:
        return None
    return chosen if options.max_value is None else replace(chosen, max_value=options.max_value)


def factory_network(options: NetworkOptions, classes: int | None, in_channels: int | None) -> nn.Module:
    """A new network from `--model-factory`."""
    assert options.model_factory is not None
    known = {"num_classes": classes, "in_channels": options.in_channels or in_channels}
    return unwrap(call_factory(options.model_factory, known))


def _given_network(
    file: CheckpointFile, options: NetworkOptions, classes: ClassTable | None
) -> nn.Module | None:
    """The network that the flags describe; None leaves it to the file."""
    metadata = file.metadata
    if options.model_factory:
        table = metadata.classes if metadata else classes
        return factory_network(
            options, len(table) if table else None, metadata.spec.in_channels if metadata else None
        )
    if not options.model and not options.encoder:
        return None
    if stored := file.architecture():
        encoder = stored.options.get("encoder_name")
        other_model = canonical_name(options.model or stored.name) != stored.name
        if other_model or (encoder and options.encoder not in (None, encoder)):
            described = f"{stored.name} on {encoder}" if encoder else stored.name
            note(f"{file.path} describes its own network, {described}; --model and --encoder are not used")
        return None
    noise_head = metadata is not None and metadata.blueprint.noise_head
    name = options.model or "unet"
    return build_to_fit(name, options.encoder, file.tensors, file.path, noise_head=noise_head)


def _set_dropout(model: nn.Module, rate: float, options: NetworkOptions) -> None:
    """The flags replace dropout that was added before, at the same sites unless they name others."""
    where = options.dropout_at or [entry["site"] for entry in added_dropout(model)] or None
    remove_dropout(model)
    set_head(model, None)  # it stood for other dropout
    if rate:
        add_dropout(model, rate, where=where, kind=options.dropout_kind)
        note(f"dropout {rate:g} added after {', '.join(entry['site'] for entry in added_dropout(model))}")


def _interface(member: Checkpoint) -> dict[str, object]:
    return {
        "classes": list(zip(member.classes.ids, member.classes.names, strict=True)),
        "overlap of classes": member.classes.overlap,
        "void value": member.ignore_index,
        **member.spec.shared_by_members(),
        "spatial dimensions": spatial_dims(member.model),
    }


def check_new(out: Path) -> None:
    """Refuse a place that cannot be written or holds anything, since weights cannot be made again."""
    if out.is_dir():
        raise InputError(f"--out {out} is a folder; name a file, such as {out / 'new.safetensors'}")
    if os.path.lexists(out):
        raise InputError(f"{out} exists, and is never replaced; remove it or choose another --out")
    check_writable(out)


def save_copy(checkpoint: Checkpoint, out: Path) -> bool:
    """Returns whether the file can build its network without the user's code."""
    check_new(out)
    write_checkpoint(checkpoint, out)
    return Blueprint.of(checkpoint.model).architecture is not None


def flags_for(options: Network, out: Path, stands_alone: bool) -> str:
    """The new checkpoint, and what it cannot remember, ready to paste into a shell."""
    words = ["--checkpoint", str(out)]
    if not stands_alone and isinstance(options.model_factory, str):
        words += ["--model-factory", options.model_factory]
    if options.size_multiple:
        words += ["--size-multiple", str(options.size_multiple)]
    return shlex.join(words) + ("" if stands_alone or "--model-factory" in words else ", and model=")
