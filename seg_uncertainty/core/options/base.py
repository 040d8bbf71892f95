"""What every group of options shares: how an option is declared, checked, copied and compared."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self, TypeVar, dataclass_transform

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator
from pydantic.fields import FieldInfo

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.options.values import as_typed, problem_of

Group = TypeVar("Group", bound="Options")


class OptionError(InputError):
    """One option has a value that it cannot take. A caller that knows where it was typed can say so."""

    def __init__(self, name: str, problem: str) -> None:
        super().__init__(f"{name} {problem}")
        self.name, self.problem = name, problem


@dataclass(frozen=True)
class Usage:
    """What `option` records beside pydantic's own facts about a field."""

    identity: bool
    positional: bool


def option(
    help: str, *, default: Any = ..., identity: bool = True, kw_only: bool = True, **rules: Any
) -> Any:
    """Declare an option, which is then a flag, a config key and a keyword.

    Args:
        help: What `--help` and `help()` say of it.
        default: Without one, the option is required.
        identity: Whether its value is part of a run's identity. Turn it off for an option that changes no
            result, and for one whose effect is recorded in another way, as a file's is by its checksum.
        kw_only: False lets it be given by position.
        rules: Limits for pydantic, such as `ge=1`.
    """
    field = Field(default, description=help, **rules)
    field.metadata.append(Usage(identity, positional=not kw_only))
    return field


def same_as(group: type["Options"], name: str) -> Any:
    """One option of another group, for a command that takes only some of that group."""
    return FieldInfo.from_annotated_attribute(Any, group.model_fields[name])


def usage_of(field: FieldInfo) -> Usage:
    return next(entry for entry in field.metadata if isinstance(entry, Usage))


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass_transform(kw_only_default=True, field_specifiers=(option,))
class Options(BaseModel):
    """A group of options. A value of None means that the option was not given."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        arbitrary_types_allowed=True,
        protected_namespaces=(),
        defer_build=True,
    )

    def __init__(self, **values: Any) -> None:
        given = {name: value for name, value in values.items() if value is not None}
        try:
            super().__init__(**given)
        except ValidationError as error:
            raise _first_fault(error, given) from None

    @field_validator("*", mode="before")
    @classmethod
    def _as_typed(cls, value: Any, info: ValidationInfo) -> Any:
        return as_typed(value, cls.model_fields[str(info.field_name)].annotation)

    def replace(self, **changes: Any) -> Self:
        """A copy with these values, which are not checked."""
        return self.model_copy(update=changes)

    def group(self, kind: type[Group]) -> Group:
        """The options that `kind` shares with these, and its defaults for the others."""
        shared = {name: value for name, value in self if name in kind.model_fields}
        return kind.model_construct(self.model_fields_set & shared.keys(), **shared)

    def changed(self, name: str) -> bool:
        """Whether an option has another value than its default."""
        return bool(getattr(self, name) != type(self).model_fields[name].default)

    def to_json(self) -> dict[str, Any]:
        return dict(json.loads(json.dumps(dict(self), default=str)))

    def identity(self) -> dict[str, Any]:
        """The options that two runs must share to give the same results, as JSON."""
        fields = type(self).model_fields
        return {name: value for name, value in self.to_json().items() if usage_of(fields[name]).identity}

    def with_stored(self, stored: Mapping[str, Any], *, every: bool = False) -> Self:
        """These options, with an earlier run's value for each one of the identity that was not given.

        With `every`, the options outside the identity are taken over too.
        """
        names = type(self).model_fields if every else self.identity()
        given = {name: getattr(self, name) for name in self.model_fields_set}
        kept = {name: stored[name] for name in names if name in stored and name not in given}
        merged = type(self)(**given, **kept)
        unset = {name: None for name, value in kept.items() if value is None}
        return self.model_construct(self.model_fields_set, **(dict(merged) | unset))


def _first_fault(error: ValidationError, given: Mapping[str, Any]) -> InputError:
    fault = error.errors()[0]
    cause = fault.get("ctx", {}).get("error")
    if isinstance(cause, InputError):
        return cause
    name = str(fault["loc"][0])
    return OptionError(name, problem_of(fault, given.get(name)))
