"""Matching a file's tensors to a network's, whatever the training code wrapped around them."""

from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from seg_uncertainty.core.console import note
from seg_uncertainty.core.errors import InputError, ModelError
from seg_uncertainty.models import methods
from seg_uncertainty.models.inspection import uncompiled

# Where a file holds several networks, the one inside only these wrappers is the one that was trained.
_WRAPPERS = {"state_dict", "model_state_dict", "model_state", "model", "module", "net", "network"}
# Heads that serve only the training loss. A network that lacks them gives the same segmentation.
_TRAINING_HEADS = ("aux_classifier.", "classification_head.")
# Only training reads batch norm's counter, and older weights lack it.
_COUNTER = "num_batches_tracked"
# A longer mean is not that of an image's channels.
_MOST_CHANNELS = 64
_CHOOSE = "--weights-key (weights_key= in Python)"
_ADVICE = "check the architecture and encoder (--model, --encoder or --model-factory; model= in Python)"


def tensors_under(key: str, tensors: Mapping[str, Tensor], path: Path) -> dict[str, Tensor]:
    """Those under `key`, such as `ema` or `state_dict.ema`, where that is least deeply nested."""
    marker = f".{key.strip('.')}."
    depths = {name: name[:at].count(".") for name in tensors if (at := f".{name}".find(marker)) >= 0}
    if not depths:
        starts = dict.fromkeys(name.removeprefix("state_dict.").partition(".")[0] for name in tensors)
        raise InputError(
            f"{path} has no weights under {key!r}; {_CHOOSE} takes a name that it has, such as "
            f"{', '.join(map(repr, list(starts)[:6]))}"
        )
    least = min(depths.values())
    return {name: tensors[name] for name, depth in depths.items() if depth == least}


def network_tensors(model: nn.Module, tensors: Mapping[str, Tensor], path: Path) -> dict[str, Tensor]:
    """The file's tensor for each of the network's keys. Missing and surplus ones are errors."""
    own = methods.call(model, "state_dict", keep_vars=True)
    wanted = {uncompiled(key): key for key in own}
    stored = {uncompiled(key): tensor for key, tensor in tensors.items()}
    prefix = _prefixes(wanted, stored, path)[0]
    inside = {key.removeprefix(prefix): tensor for key, tensor in stored.items() if key.startswith(prefix)}
    # Some writers store a tied weight under only one of its names.
    tied = {id(own[wanted[key]]): tensor for key, tensor in inside.items() if key in wanted}
    found = {key: inside.get(name, tied.get(id(own[key]))) for name, key in wanted.items()}
    if missing := [key for key, tensor in found.items() if tensor is None and not key.endswith(_COUNTER)]:
        raise ModelError(
            f"{path} lacks {len(missing)} of the network's {len(own)} tensors, such as {missing[0]}; "
            f"{_ADVICE}"
        )
    # Every key of a ResNet-18 is also in a ResNet-34, so surplus keys mean the wrong network.
    if surplus := [key for key in inside if key not in wanted and not key.startswith(_TRAINING_HEADS)]:
        raise ModelError(
            f"{path} has {len(surplus)} tensors that the network lacks, such as {surplus[0]}; {_ADVICE}"
        )
    return {key: tensor for key, tensor in found.items() if tensor is not None}


def load_tensors(model: nn.Module, tensors: Mapping[str, Tensor], path: Path) -> None:
    """Fill a network with a file's weights. If they do not fit, its weights stay as they were."""
    found = network_tensors(model, tensors, path)
    # Its layer versions travel with it into load_state_dict.
    state = methods.call(model, "state_dict", keep_vars=True)
    for key, tensor in found.items():
        if not torch.nn.parameter.is_lazy(state[key]) and tensor.shape != state[key].shape:
            raise ModelError(
                f"{key} has shape {tuple(tensor.shape)} in {path} and {tuple(state[key].shape)} in the "
                f"network; {_ADVICE}, and the numbers of channels and classes"
            )
    state.update(found)
    try:
        methods.call(model, "load_state_dict", state)
    except RuntimeError as error:
        raise ModelError(f"cannot load {path}: {' '.join(str(error).split())[:300]}") from error
    _note_other_copies({uncompiled(key): tensor for key, tensor in found.items()}, tensors, path)


def refuse_outer_scaling(tensors: Mapping[str, Tensor], model: nn.Module, path: Path) -> None:
    """Training wrappers often keep their input scaling in buffers beside the network."""
    own = tuple(f".{key}" for key in methods.call(model, "state_dict"))
    for key, mean in tensors.items():
        std = tensors.get(key.removesuffix("mean") + "std") if key.endswith("mean") else None
        if std is None or max(mean.numel(), std.numel()) > _MOST_CHANNELS or f".{key}".endswith(own):
            continue
        means, stds = (",".join(f"{value:.6g}" for value in each.flatten().tolist()) for each in (mean, std))
        raise InputError(
            f"{path} holds {key} and its std outside the network; if training scaled the images by them, "
            f"give --mean={means} --std={stds}, and otherwise --normalization (normalization= in Python)"
        )


def _note_other_copies(taken: Mapping[str, Tensor], tensors: Mapping[str, Tensor], path: Path) -> None:
    """A published score is often that of the averaged weights, which lie beside the last ones."""
    stored = {uncompiled(key): tensor for key, tensor in tensors.items()}
    first, *others = _prefixes(taken, stored, path)
    for prefix in others:
        pairs = ((stored.get(prefix + key, tensor), tensor) for key, tensor in taken.items())
        if not all(torch.equal(other, tensor) for other, tensor in pairs):
            used = repr(first[:-1]) if first else "the top level"
            note(f"{path}: using the weights under {used}; for those under {prefix[:-1]!r}, give {_CHOOSE}")
            return


def _prefixes(keys: Collection[str], stored: Collection[str], path: Path) -> list[str]:
    """The starts, such as `state_dict.module.`, under which the file has most of the keys. Ours is first."""
    votes: Counter[str] = Counter()
    wanted = {key for key in keys if not key.endswith(_COUNTER)}
    for key in stored:
        starts = [0, *(index + 1 for index, letter in enumerate(key[:256]) if letter == ".")]
        votes.update(key[:start] for start in starts if key[start:] in wanted)
    most = max(votes.values(), default=0)
    best = [prefix for prefix, count in votes.items() if count == most]
    usual = [prefix for prefix in best if _WRAPPERS.issuperset(prefix.split(".")[:-1])]
    if len(usual or best) > 1 and most == len(wanted):
        names = " and ".join(repr(prefix[:-1]) for prefix in (usual or best)[:4])
        raise ModelError(f"{path} holds several networks that fit, under {names}; choose one with {_CHOOSE}")
    return [*dict.fromkeys(usual + best)] or [""]
