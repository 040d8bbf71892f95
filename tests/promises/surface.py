"""The public interface as text, one promise a line. `python -m tests.promises.surface` stores it.

Annotations and help texts are left out: they bind no caller, and Python versions print them differently.
"""

import inspect
from dataclasses import MISSING, fields, is_dataclass
from pathlib import Path
from types import ModuleType, NoneType, UnionType
from typing import Union, get_args, get_origin, get_type_hints

import seg_uncertainty
from seg_uncertainty.cli import COMMANDS, ExitStatus
from seg_uncertainty.cli.flags import build_parser
from seg_uncertainty.core.options.values import choices

HERE = Path(__file__).parent


def python_lines(module=seg_uncertainty, prefix=""):
    for name in sorted(module.__all__):
        value = getattr(module, name)
        if isinstance(value, ModuleType):
            yield from python_lines(value, f"{prefix}{name}.")
        elif isinstance(value, type):
            yield from _class_lines(prefix + name, value)
        else:
            yield prefix + name + (_signature(value) if callable(value) else "")


def _class_lines(name, kind):
    if issubclass(kind, BaseException):
        bases = ", ".join(base.__name__ for base in kind.__bases__)
        yield f"{name} is a {bases}"
        return
    # The dataclasses are results that the package makes. Building a Prediction has tests of its own.
    yield name + ("" if is_dataclass(kind) else _signature(kind))
    attributes = (
        {field.name for field in fields(kind)} if is_dataclass(kind) else {*inspect.get_annotations(kind)}
    )
    for member in sorted(attributes | set(dir(kind))):
        if not member.startswith("_"):
            value = getattr(kind, member, None)
            yield f"{name}.{member}{_signature(value) if callable(value) else ''}"


def _signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def command_lines():
    for command in COMMANDS.values():
        kinds, lines = get_type_hints(command.settings), []
        defaults = {field.name: field.default for field in fields(command.settings)}
        for action in build_parser(command, command.name)._actions:
            name = action.dest
            for flag in action.option_strings or [name.upper()]:
                if name not in defaults or flag == "--no-" + name.replace("_", "-"):
                    lines.append(flag)
                elif defaults[name] is MISSING or name in command.required:
                    lines.append(f"{flag}: {_kind(kinds[name])}, required")
                else:
                    default = (
                        defaults[name].as_posix() if isinstance(defaults[name], Path) else defaults[name]
                    )
                    lines.append(f"{flag}: {_kind(kinds[name])} = {default!r}")
        yield from (f"{command.name} {line}" for line in sorted(lines))
    yield from (f"exit status {status.value}: {status.name.lower()}" for status in ExitStatus)


def _kind(kind):
    origin, members = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        return " | ".join(sorted(_kind(member) for member in members if member is not NoneType))
    if choices(kind):
        return " | ".join(sorted(map(repr, choices(kind))))
    if origin is not None:
        return f"[{', '.join('...' if member is ... else _kind(member) for member in members)}]"
    return kind.__name__


LISTINGS = {"python.txt": python_lines, "commands.txt": command_lines}

if __name__ == "__main__":
    for file, lines in LISTINGS.items():
        (HERE / file).write_text("".join(f"{line}\n" for line in lines()), "utf-8")
