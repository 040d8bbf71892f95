"""Deriving a command's flags from its settings class, and filling that class from flags and a config."""

import argparse
import difflib
import os
import re
from collections.abc import Sequence
from dataclasses import MISSING, Field, fields
from pathlib import Path
from types import NoneType
from typing import Any, NoReturn, get_args, get_type_hints

from seg_uncertainty.cli.commands import COMMANDS, Command
from seg_uncertainty.cli.config import read_config
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.options.values import Raw, alternatives, choices, converted, is_sequence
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
    needed = _needed(command)
    choice = [f"({' | '.join(_spelling(name, command) for name in command.one_of)})"] * bool(command.one_of)
    usage = " ".join([prog, *choice, *(_spelling(name, command) for name in needed), "[options]"])
    parser = Parser(prog, command.summary, usage=usage, argument_default=argparse.SUPPRESS)
    parser.add_argument("--config", metavar="FILE", help="A YAML file of these options. Flags win over it.")
    either = parser.add_argument_group("required, one of these")
    required = parser.add_argument_group("required, as a flag or in the config")
    # The required flags are what a newcomer looks for, so they come first.
    parser._action_groups.reverse()
    kinds = get_type_hints(command.settings)
    for field in fields(command.settings):
        group = required if field.name in needed else either if field.name in command.one_of else parser
        if field.name in command.positionals:
            group.add_argument(field.name, nargs="?", metavar=field.name.upper(), help=_help(field))
            continue
        shape = _shape(kinds[field.name])
        group.add_argument(_flag(field.name), help=_help(field), **shape)
        if "const" in shape:
            negative = f"Turn {_flag(field.name)} off." if field.default is True else argparse.SUPPRESS
            group.add_argument(
                _flag(f"no_{field.name}"), dest=field.name, action="store_const", const="false", help=negative
            )
    return parser


def parse_settings(command: Command, prog: str, arguments: Sequence[str]) -> Any:
    """An instance of the command's settings class: defaults, under the config, under the flags."""
    parser = build_parser(command, prog)
    names = [field.name for field in fields(command.settings)]
    # Otherwise a flag could not stand between two positionals.
    parse = parser.parse_known_intermixed_args if len(command.positionals) > 1 else parser.parse_known_args
    namespace, unknown = parse(arguments)
    if unknown:
        parser.error(f"{unknown[0]!r} is not an option{_hint(unknown[0].partition('=')[0], command)}")
    flags = vars(namespace)
    config = flags.pop("config", None)
    given: dict[str, tuple[str, Raw]] = {}
    if config is not None:
        stored = read_config(Path(os.path.expanduser(config)), names, command.name)
        given = {name: (f"{config}: {name}", raw) for name, raw in stored.items()}
    for name, raw in flags.items():
        origin = name.upper() if name in command.positionals else _flag(name)
        given[name] = (origin, raw[0] if isinstance(raw, list) and len(raw) == 1 else raw)

    # Before the values: `--output results` is a missing --out more than it is a wrong --output.
    present = {name for name, (_, raw) in given.items() if raw not in (None, [])}
    absent = [_spelling(name, command) for name in _needed(command) if name not in present]
    if command.one_of and present.isdisjoint(command.one_of):
        absent.insert(0, " or ".join(_spelling(name, command) for name in command.one_of))
    if absent:
        parser.error(f"{command.name} needs {', '.join(absent)}")

    return command.settings(**converted(command.settings, given))


def _hint(flag: str, command: Command) -> str:
    if owners := [other.name for other in COMMANDS.values() if flag in _flags(other)]:
        return f" of {command.name}, but of {', '.join(owners)}"
    close = difflib.get_close_matches(flag, [*_flags(command), "--config"], n=1)
    return f" (did you mean {close[0]}?)" if close else ""


def _flags(command: Command) -> list[str]:
    return [_flag(field.name) for field in fields(command.settings) if field.name not in command.positionals]


def _needed(command: Command) -> list[str]:
    return [f.name for f in fields(command.settings) if f.default is MISSING or f.name in command.required]


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _spelling(name: str, command: Command) -> str:
    if name in command.positionals:
        return name.upper()
    return f"{_flag(name)} {_shape(get_type_hints(command.settings)[name]).get('metavar', name.upper())}"


def _shape(kind: Any) -> dict[str, Any]:
    """How many words the flag takes, and what the help calls them."""
    members = [member for member in alternatives(kind) if member is not NoneType]
    shape: dict[str, Any] = {}
    if bool in members:
        shape = {"nargs": "?", "const": "true"}
    elif any(map(is_sequence, members)):
        shape = {"nargs": "+", "action": "extend"}
    leaves = [get_args(member)[0] if is_sequence(member) else member for member in members]
    if all(leaf is bool or choices(leaf) for leaf in leaves):
        words = [word for leaf in leaves for word in (("true", "false") if leaf is bool else choices(leaf))]
        shape["metavar"] = "{" + ",".join(map(str, words)) + "}"
    elif len(leaves) == 1 and leaves[0] in _PLACEHOLDERS:
        shape["metavar"] = _PLACEHOLDERS[leaves[0]]
    return shape


def _help(field: Field[Any]) -> str:
    text, default = field.metadata["help"], field.default
    if default is not MISSING and default is not None and default is not False and default != ():
        shown = " ".join(map(str, default)) if isinstance(default, tuple) else default
        text += f" (default: {'true' if shown is True else shown})"
    return text.replace("%", "%%")
