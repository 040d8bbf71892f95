"""From a function's keywords to its command's settings, by the same rules as for flags."""

import difflib
import inspect
import os
import textwrap
from collections.abc import Callable, Iterable, Mapping
from dataclasses import MISSING, fields
from numbers import Number
from typing import Any, TypeVar, get_args, get_type_hints

import torch
from torch import nn

from seg_uncertainty.calibration.calibration import Calibration
from seg_uncertainty.checkpoints.checkpoint import Checkpoint
from seg_uncertainty.checkpoints.model_factory import GivenNetwork
from seg_uncertainty.core.classes import ClassTable
from seg_uncertainty.core.errors import InputError, ModelError
from seg_uncertainty.core.options.values import Raw, converted

F = TypeVar("F", bound=Callable[..., Any])


def settings_from(settings: type, keywords: Mapping[str, Any]) -> Any:
    """A network takes the place of a factory; a checkpoint, calibration or class table that of its file."""
    names, objects = {field.name for field in fields(settings)}, dict[str, Any]()
    for name in keywords.keys() - names:
        close = difflib.get_close_matches(name, names, n=1)
        raise TypeError(f"unexpected keyword {name!r}" + (f"; did you mean {close[0]!r}?" if close else ""))
    given = {name: value for name, value in keywords.items() if value is not None}
    if missing := [f.name for f in fields(settings) if f.default is MISSING and f.name not in given]:
        raise TypeError(f"missing the keyword {missing[0]!r}")
    if isinstance(trained := given.get("checkpoint"), Checkpoint):
        stored = {
            "classes": trained.classes,
            "ignore": trained.ignore_index,
            "in_channels": trained.in_channels,
            "bgr": trained.bgr or None,
            "resize": trained.resize,
            "output_key": trained.output_key,
        }
        given = {name: value for name, value in stored.items() if value is not None} | given
        given["model"] = given.pop("checkpoint").model
        if not given.keys() & {"normalization", "mean", "std"}:
            objects["normalization"] = trained.normalization
    if isinstance(given.get("calibration"), Calibration):
        objects["calibration"] = given.pop("calibration")
    if isinstance(given.get("model"), nn.Module):
        if "model_factory" in given or "encoder" in given:
            raise InputError("a network given as model= needs neither model_factory nor encoder")
        objects["model_factory"] = GivenNetwork(
            given.pop("model"), getattr(trained, "orientation", ()), getattr(trained, "mpp", None)
        )
    elif not isinstance(given.get("model", ""), str):
        raise ModelError("model= takes one nn.Module, or a name; for an ensemble, list files as checkpoint=")
    if isinstance(given.get("classes"), ClassTable | Mapping):
        objects["classes"] = ClassTable.of(given.pop("classes"))
    return settings(**converted(settings, {name: (name, _text(given[name])) for name in given}), **objects)


def _text(value: Any) -> Raw:
    """As it would stand in a config."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {str(key): _text(item) for key, item in value.items()}
    if isinstance(value, Iterable) and not isinstance(value, str | bytes):
        return [_text(item) for item in value]
    if isinstance(value, str | Number | torch.device | None):
        return str(value)
    if not isinstance(value, os.PathLike | bytes):
        raise InputError(f"a {type(value).__name__} cannot be given here; give the path of its file")
    return os.fsdecode(value)


def documented(settings: type) -> Callable[[F], F]:
    """Spell out a function's `**options` for `help` and notebooks, with the settings' defaults and help."""

    def spell_out(function: F) -> F:
        signature = inspect.signature(function)
        *parameters, options = signature.parameters.values()
        kinds, lines = get_type_hints(get_args(options.annotation)[0]), ["Args:"]
        required = get_args(options.annotation)[0].__required_keys__
        for field in sorted(fields(settings), key=lambda field: field.name not in required):
            if field.name in kinds:
                default = options.empty if field.name in required else field.default
                name, kind = field.name, kinds[field.name]
                parameters += [
                    inspect.Parameter(name, options.KEYWORD_ONLY, default=default, annotation=kind)
                ]
                text = f"{name}: {field.metadata['help']}"
                lines += textwrap.wrap(text, 100, initial_indent="    ", subsequent_indent="        ")
        function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        function.__doc__ = "\n".join([inspect.getdoc(function) or "", "", *lines])
        return function

    return spell_out
