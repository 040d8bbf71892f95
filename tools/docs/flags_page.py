"""The text of docs/flags.md: what each command's `--help` says, with the shared flags given once."""

import argparse
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from seg_uncertainty.cli import COMMANDS
from seg_uncertainty.cli.flags import build_parser
from seg_uncertainty.commands.command import Command
from seg_uncertainty.core.options import data, run, sampling, sources, training
from tools.docs.markdown_text import code_block, plain, table

INTRODUCTION = """\
# Flags

This page lists every flag of every command, as `seg-uncertainty COMMAND --help` does. Each flag is also a
key of a [config](commands.md#configs), and a keyword of [the command's function](python.md#folders). A
flag that takes no value is a switch, and `--no-NAME` turns it off. [Flags that several commands
share](#shared-flags) are explained once, at the end."""

# A shared flag is explained under the first title whose groups hold it.
TOPICS = {
    "Reading images": (data.ImageOptions,),
    "Naming classes": (data.ClassMapOptions, sources.OverlapOptions),
    "Reading masks": (data.MaskFormatOptions,),
    "Describing the network": (sources.ArchitectureOptions, sources.TrustOptions),
    "Feeding the network": (sources.InputOptions, sampling.OutputOptions),
    "Running the network": (sampling.DeviceOptions, sampling.ArithmeticOptions, sources.TileOptions),
    "Sampling": (sources.DropoutOptions, sampling.SamplingOptions),
    "Reading saved outputs": (sources.Probabilities,),
    "The encoder of the second opinion": (data.OpinionOptions,),
    "Writing results": (run.PredictOptions,),
    "Training crops": (training.AugmentOptions,),
}
_TITLES = ("Flag", "Value", "Meaning")


@dataclass(frozen=True)
class Flag:
    """`topic` is None for a flag that always stands under its command, as a required one does."""

    name: str
    value: str
    meaning: str
    topic: str | None


def flags_page() -> str:
    by_command = {name: list(_flags_of(command)) for name, command in COMMANDS.items()}
    uses = Counter(flag for flags in by_command.values() for flag in flags)
    shared = [flag for flag, count in uses.items() if flag.topic and count > 1]
    parts = [INTRODUCTION, " · ".join(f"[{name}](#{name})" for name in COMMANDS)]
    for name, flags in by_command.items():
        parts += _command_section(COMMANDS[name], flags, shared)
    parts += ["## Shared flags", "The section of each command says which of these it takes."]
    parts += [
        "Every command also takes `--config FILE`, a YAML file of its options. Flags win over the file."
    ]
    for topic, flags in _by_topic(shared).items():
        parts += [f"### {topic}", _table(flags)]
    return "\n\n".join(parts)


def _command_section(command: Command, flags: Sequence[Flag], shared: Sequence[Flag]) -> Iterator[str]:
    yield f"## {command.name}"
    yield command.summary
    yield code_block("text", _parser(command).usage or "")
    yield _table([flag for flag in flags if flag not in shared])
    if topics := _by_topic([flag for flag in flags if flag in shared]):
        yield "It also takes these shared flags:"
        yield "\n".join(_topic_line(topic, flags) for topic, flags in topics.items())


def _topic_line(topic: str, flags: Sequence[Flag]) -> str:
    anchor = topic.lower().replace(" ", "-")
    names = ", ".join(f"`{flag.name}`" for flag in flags)
    return f"- [{topic}](#{anchor}): {names}"


def _by_topic(flags: Sequence[Flag]) -> Mapping[str, list[Flag]]:
    grouped = {topic: [flag for flag in flags if flag.topic == topic] for topic in TOPICS}
    return {topic: flags for topic, flags in grouped.items() if flags}


def _table(flags: Sequence[Flag]) -> str:
    return table(_TITLES, [(f"`{flag.name}`", flag.value, flag.meaning) for flag in flags])


def _parser(command: Command) -> argparse.ArgumentParser:
    return build_parser(command, f"seg-uncertainty {command.name}")


def _flags_of(command: Command) -> Iterator[Flag]:
    """In the order of the help, which starts with the required ones."""
    for group in _parser(command)._action_groups:
        for action in group._group_actions:
            if action.dest in command.options.model_fields and action.help != argparse.SUPPRESS:
                name = "".join(action.option_strings) or action.metavar
                yield Flag(name, _value(action), plain(action.help % {}), _topic(command, action.dest))


def _value(action: argparse.Action) -> str:
    value = str(action.metavar or action.dest.upper())
    if not action.option_strings or action.nargs == 0 or value == "{true,false}":
        return ""
    words = ", ".join(f"`{word}`" for word in value.strip("{}").split(","))
    return f"{words} …" if action.nargs == "+" else words


def _topic(command: Command, option: str) -> str | None:
    field = command.options.model_fields[option]
    if field.is_required() or option in command.one_of:
        return None
    for topic, groups in TOPICS.items():
        namesakes = [group.model_fields[option] for group in groups if option in group.model_fields]
        if any(each.description == field.description for each in namesakes):
            return topic
    return None
