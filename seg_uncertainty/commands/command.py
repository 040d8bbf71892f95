"""What makes a function a command."""

import functools
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

from seg_uncertainty.core.console import waiting
from seg_uncertainty.core.errors import InputError, ModelError
from seg_uncertainty.core.options.base import Options
from seg_uncertainty.core.options.keywords import bind, document

Keywords = ParamSpec("Keywords")
Group = TypeVar("Group", bound=Options)
Result = TypeVar("Result")

SOURCES = ("checkpoint", "probabilities", "labels")


@dataclass(frozen=True)
class Command:
    """What the command line needs to know of a command."""

    name: str
    summary: str
    options: type[Options]
    run: Callable[[Any], object]
    one_of: tuple[str, ...] = ()  # one of these flags is required, though Python may give `model=` instead
    first_only: bool = False  # under torchrun, the other processes do nothing


def command(
    options: Callable[Keywords, Group],
    summary: str,
    *,
    one_of: tuple[str, ...] = (),
    first_only: bool = False,
) -> Callable[[Callable[[Group], Result]], Callable[Keywords, Result]]:
    """Turn a function of a group of options into one that takes them as keywords, and into a command."""
    group: Any = options

    def decorate(run: Callable[[Group], Result]) -> Any:
        @functools.wraps(run)
        def from_keywords(*arguments: Any, **keywords: Any) -> Result:
            return run(options_of(group, bind(group, arguments, keywords)))

        document(from_keywords, group)
        name = run.__name__.replace("_", "-")
        vars(from_keywords)["command"] = Command(name, summary, group, run, one_of, first_only)
        return from_keywords

    return decorate


def loading_libraries() -> AbstractContextManager[object]:
    return waiting("loading libraries")


def options_of(group: type[Group], keywords: dict[str, Any]) -> Group:
    """In Python, a network may take the place of a factory, and a `Checkpoint` that of its file."""
    given = {name: value for name, value in keywords.items() if value is not None}
    names_files = isinstance(given.get("checkpoint", ""), str | os.PathLike | list | tuple)
    if names_files and isinstance(given.get("model", ""), str):
        return group(**given)

    from torch import nn

    from seg_uncertainty.checkpoints.checkpoint import Checkpoint
    from seg_uncertainty.checkpoints.metadata import Metadata
    from seg_uncertainty.checkpoints.model_factory import GivenNetwork
    from seg_uncertainty.inference.predictor import Predictor

    metadata = None
    if isinstance(given.get("checkpoint"), Checkpoint):
        trained = given.pop("checkpoint")
        given["model"] = trained.model
        metadata = Metadata(
            classes=trained.classes,
            ignore_index=trained.ignore_index,
            spec=trained.spec,
            trained_on=trained.trained_on,
        )
    if isinstance(given.get("model"), nn.Module):
        if "model_factory" in given or "encoder" in given:
            raise InputError("a network given as model= needs neither model_factory nor encoder")
        given["model_factory"] = GivenNetwork(given.pop("model"), metadata)
    elif not isinstance(given.get("model", ""), str | Predictor):
        raise ModelError("model= takes one nn.Module, or a name; for an ensemble, list files as checkpoint=")
    return group(**given)
