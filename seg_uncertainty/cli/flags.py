"""Deriving a command's flags from its options, and filling those from flags and a config."""

import argparse
import difflib
import os
import re
from collections.abc import Sequence
from pathlib import Path
from types import NoneType
from typing import Any, NoReturn

from pydantic.fields import FieldInfo

from seg_uncertainty.cli.config import read_config
from seg_uncertainty.commands import all_commands
from seg_uncertainty.commands.command import Command
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.options.base import OptionError, Options, flag_of
from seg_uncertainty.core.options.keywords import positionals
from seg_uncertainty.core.options.sampling import FlipOptions
from seg_uncertainty.core.options.values import alternatives, choices, item_type
from seg_uncertainty.core.version import __version__

_PLACEHOLDERS = {int: "N", float: "X", Path: "PATH"}


class Parser(argparse.ArgumentParser):
    """An argument parser that reports a fault in one line, without the usage text."""

    def __init__(self, prog: str, description: str, **options: Any) -> None:
        # An abbreviation that works today would break when a flag is added.
        super().__init__(prog, description=description, allow_abbrev=False, **options)
        # argparse would take -3.4e38 for a flag.
        self._negative_number_matcher = re.compile(r"-\.?\d")
        self.add_argument("--version", action="version", version=f"seg-uncertainty {__version__}")

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see {self.prog} --help")


def build_parser(command: Command, prog: str) -> Parser:
    required = _required(command)
    words = [_usage(name, command) for name in required]
    if command.one_of:
        choice = " | ".join(_usage(name, command) for name in command.one_of)
        words.insert(0, f"({choice})" if len(command.one_of) > 1 else choice)
    usage = " ".join([prog, *words, "[options]"])
    parser = Parser(prog, command.summary, usage=usage, argument_default=argparse.SUPPRESS)
    parser.add_argument("--config", metavar="FILE", help="A YAML file of these options. Flags win over it.")
    either = parser.add_argument_group("required, one of these")
    always = parser.add_argument_group("required, as a flag or in the config")
    # The required flags are what a newcomer looks for, so they come first.
    parser._action_groups.reverse()  # noqa: SLF001

    for name, field in command.options.model_fields.items():
        group = always if name in required else either if name in command.one_of else parser
        if name in positionals(command.options):
            group.add_argument(name, nargs="?", metavar=name.upper(), help=_help(field))
            continue
        shape = _shape(name, command)
        group.add_argument(flag_of(name), help=_help(field), **shape)
        if "const" in shape:
            help = f"Turn {flag_of(name)} off." if field.default is True else argparse.SUPPRESS
            group.add_argument(
                flag_of(f"no_{name}"), dest=name, action="store_const", const="false", help=help
            )
    return parser


def parse_options(command: Command, prog: str, arguments: Sequence[str]) -> Any:
    """The command's options: its defaults, under the config, under the flags."""
    return options_of(command, prog, *read_values(command, prog, arguments))


def read_values(
    command: Command, prog: str, arguments: Sequence[str]
) -> tuple[dict[str, Any], dict[str, str]]:
    """The text of each option that is given, a flag's over a config's, and what messages call each."""
    parser = build_parser(command, prog)
    by_position = positionals(command.options)
    # Otherwise a flag could not stand between two positionals.
    parse = parser.parse_known_intermixed_args if len(by_position) > 1 else parser.parse_known_args
    namespace, unknown = parse(arguments)
    if unknown:
        parser.error(f"{unknown[0]!r} is not an option{_hint(unknown[0].partition('=')[0], command)}")
    flags = vars(namespace)
    values, origins = {}, {}
    if (config := flags.pop("config", None)) is not None:
        values = read_config(Path(os.path.expanduser(config)), command.options.model_fields, command.name)
        origins = {name: f"{config}: {name}" for name in values}
    for name, text in flags.items():
        values[name] = text[0] if isinstance(text, list) and len(text) == 1 else text
        origins[name] = name.upper() if name in by_position else flag_of(name)
    return {name: text for name, text in values.items() if text not in (None, [])}, origins


def options_of(command: Command, prog: str, values: dict[str, Any], origins: dict[str, str]) -> Options:
    # Before the values: `--output results` is a missing --out more than it is a wrong --output.
    absent = [_usage(name, command) for name in _required(command) if name not in values]
    if command.one_of and values.keys().isdisjoint(command.one_of):
        absent.insert(0, " or ".join(_usage(name, command) for name in command.one_of))
    if absent:
        raise InputError(f"{command.name} needs {', '.join(absent)}; see {prog} --help")
    try:
        return command.options(**values)
    except OptionError as error:
        raise OptionError(origins[error.name], error.problem) from None


def _hint(flag: str, command: Command) -> str:
    if owners := [other.name for other in all_commands().values() if flag in _flags(other)]:
        return f" of {command.name}, but of {', '.join(owners)}"
    close = difflib.get_close_matches(flag, [*_flags(command), "--config"], n=1)
    return f" (did you mean {close[0]}?)" if close else ""


def _flags(command: Command) -> list[str]:
    return [
        flag_of(name) for name in command.options.model_fields if name not in positionals(command.options)
    ]


def _required(command: Command) -> list[str]:
    return [name for name, field in command.options.model_fields.items() if field.is_required()]


def _usage(name: str, command: Command) -> str:
    if name in positionals(command.options):
        return name.upper()
    return f"{flag_of(name)} {_shape(name, command).get('metavar', name.upper())}"


def _shape(name: str, command: Command) -> dict[str, Any]:
    """How many words the flag takes, and what the help calls them."""
    kind = command.options.model_fields[name].annotation
    members = [member for member in alternatives(kind) if member not in (NoneType, Any)]
    shape: dict[str, Any] = {}
    # Sampling's --flips is a switch that may also name the axes.
    if bool in members or (name == "flips" and issubclass(command.options, FlipOptions)):
        shape = {"nargs": "?", "const": "true"}
    elif item_type(kind):
        shape = {"nargs": "+", "action": "extend"}
    leaves = [item_type(member) or member for member in members]
    if leaves == [bool]:
        shape["metavar"] = "{true,false}"
    elif all(map(choices, leaves)):
        shape["metavar"] = "{" + ",".join(word for leaf in leaves for word in choices(leaf)) + "}"
    elif len(leaves) == 1 and leaves[0] in _PLACEHOLDERS:
        shape["metavar"] = _PLACEHOLDERS[leaves[0]]
    return shape


def _help(field: FieldInfo) -> str:
    text, default = field.description or "", field.default
    if not (field.is_required() or default is None or default is False or default == ()):
        shown = " ".join(map(str, default)) if isinstance(default, tuple) else default
        text += f" (default: {'true' if shown is True else shown})"
    return text.replace("%", "%%")
