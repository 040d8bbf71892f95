"""Whether today's interface still allows every use that a line of a release's listing allowed."""

import builtins
import inspect
import re
from dataclasses import fields, is_dataclass
from inspect import Parameter
from types import ModuleType

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_FLAG = re.compile(r"(?P<flag>\S+ \S+): (?P<kind>.+?)(?:, required| = (?P<default>.+))")


def python_holds(package, line):
    path, parameters, base = re.fullmatch(r"([\w.]+)(?:\((.*)\)| is a (\w+))?", line).groups()
    value = package
    for name in path.split("."):
        if isinstance(value, ModuleType) and name not in value.__all__:
            return False
        if not hasattr(value, name):
            return is_dataclass(value) and parameters is None and name in {f.name for f in fields(value)}
        owner, value = value, getattr(value, name)
    if base:
        return issubclass(value, getattr(builtins, base))
    if parameters is None:
        return not (isinstance(owner, type) and inspect.isroutine(value) and callable(value))
    old = inspect.signature(eval(f"lambda {parameters}: None"))
    return callable(value) and _takes_every_call(inspect.signature(value).parameters, old.parameters)


def _takes_every_call(new, old):
    for place, (name, before) in enumerate(old.items()):
        now = new.get(name)
        if now is None or now.kind not in (before.kind, Parameter.POSITIONAL_OR_KEYWORD):
            return False
        if before.kind in _POSITIONAL and list(new).index(name) != place:
            return False
        if before.default is not Parameter.empty and repr(now.default) != repr(before.default):
            return False
    added = (each for name, each in new.items() if name not in old)
    return all(each.default is not Parameter.empty or each.kind in _VARIADIC for each in added)


def command_breaks(present, released):
    """The released lines that no longer hold, and the flags that a released command newly requires."""
    now = {match["flag"]: match for match in map(_FLAG.fullmatch, present) if match}
    before = {match["flag"]: match for match in map(_FLAG.fullmatch, released) if match}
    breaks = [line for line in released if line not in present and not _FLAG.fullmatch(line)]
    for flag, old in before.items():
        new = now.get(flag)
        if not (new and _covers(new["kind"], old["kind"]) and old["default"] in (None, new["default"])):
            breaks.append(old.string)
    commands = {flag.split()[0] for flag in before}
    added = (new for flag, new in now.items() if flag not in before and flag.split()[0] in commands)
    return breaks + [new.string for new in added if new["default"] is None]


def _covers(new, old):
    """Whether a flag of the new kind takes every value of the old kind."""
    return all(any(_wider(wide, narrow) for wide in _members(new)) for narrow in _members(old))


def _members(kind):
    return re.findall(r"\[.*?\]|'.*?'|\w+", kind)


def _wider(wide, narrow):
    if wide.endswith(", ...]"):
        return _covers(wide[1:-6], narrow.strip("[]").removesuffix(", ..."))
    is_text = narrow == "Path" or narrow.startswith("'")
    return wide == narrow or (wide, narrow) == ("float", "int") or (wide == "str" and is_text)
