"""The command line: flags and a config become one command call, and errors become one line."""

import argparse
import io
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from enum import IntEnum
from pathlib import Path

from pydantic import create_model

from seg_uncertainty.cli.flags import Parser, options_of, read_values
from seg_uncertainty.cli.process import tuned_process
from seg_uncertainty.commands import all_commands
from seg_uncertainty.commands.command import Command
from seg_uncertainty.core.console import explain, note
from seg_uncertainty.core.errors import (
    FilesFailedError,
    RequirementError,
    SegUncertaintyError,
    SegUncertaintyWarning,
    UsageError,
)
from seg_uncertainty.core.launcher import following_launcher, launched
from seg_uncertainty.core.options.base import Options, option

PROGRAM = "seg-uncertainty"
COMMANDS = all_commands()


class ExitStatus(IntEnum):
    DONE = 0
    STOPPED = 1
    USAGE = 2
    FILES_FAILED = 3
    REQUIREMENT_UNMET = 4
    INTERRUPTED = 130


# Errors with a status of their own, whenever they come.
_OUTCOMES = {
    UsageError: ExitStatus.USAGE,
    FilesFailedError: ExitStatus.FILES_FAILED,
    RequirementError: ExitStatus.REQUIREMENT_UNMET,
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command that `argv` names, and return the exit status."""
    arguments = sys.argv[1:] if argv is None else [str(argument) for argument in argv]
    if arguments and arguments[0] in COMMANDS:
        return _run(COMMANDS[arguments[0]], f"{PROGRAM} {arguments[0]}", arguments[1:])
    listing = "\n".join(f"  {command.name:<15}{command.summary}" for command in COMMANDS.values())
    parser = Parser(
        PROGRAM,
        f"Find where a segmentation network should not be trusted.\n\ncommands:\n{listing}",
        usage=f"{PROGRAM} COMMAND [options]",
        epilog=f"`{PROGRAM} COMMAND --help` lists a command's options.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    if not arguments:
        parser.print_help(sys.stderr)
        return ExitStatus.USAGE
    try:
        parser.parse_known_args(arguments[:1])
    except SystemExit:
        return ExitStatus.DONE
    except SegUncertaintyError:
        pass
    note(f"error: {arguments[0]!r} is not a command; start with one of {', '.join(COMMANDS)}")
    return ExitStatus.USAGE


def program() -> int:
    """`main`, in a process that does nothing else."""
    with tuned_process():
        return main()


def script(name: str, *, masks_optional: bool = False) -> int:
    """Run one command as a script of its own. With `masks_optional`, it is `predict` where none are given."""
    with tuned_process():
        return _run(COMMANDS[name], sys.argv[0], sys.argv[1:], masks_optional)


def _parse(
    command: Command, prog: str, arguments: Sequence[str], masks_optional: bool
) -> tuple[Command, Options]:
    shown = _with_optional_masks(command, Path(prog).name) if masks_optional else command
    values, origins = read_values(shown, prog, arguments)
    if masks_optional and "masks" not in values:
        command = COMMANDS["predict"]
        values = {name: text for name, text in values.items() if name in command.options.model_fields}
    return command, options_of(replace(command, name=shown.name), prog, values, origins)


def _with_optional_masks(command: Command, name: str) -> Command:
    """What the help and the errors show of a script that is either `evaluate` or `predict`."""
    masks = command.options.model_fields["masks"]
    optional = option(masks.description or "", default=None)
    options = create_model(name, __base__=command.options, masks=(Path, optional))
    summary = "Map where a network is unsure. With --masks, also score its labels and its maps."
    return replace(command, name=name, summary=summary, options=options)


def _run(command: Command, prog: str, arguments: Sequence[str], masks_optional: bool = False) -> int:
    failure = ExitStatus.USAGE
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Help texts and file names may hold letters that a redirected stdout cannot encode.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings(), _terminate_as_interrupt(), following_launcher():
            _show_warnings_as_lines()
            try:
                command, options = _parse(command, prog, arguments, masks_optional)
            except SystemExit:  # argparse's way to end after --help and --version
                return ExitStatus.DONE
            failure = ExitStatus.STOPPED
            rank, _ = launched()
            if rank == 0 or not command.first_only:
                command.run(options)
            return ExitStatus.DONE
    except (SegUncertaintyError, OSError, MemoryError) as error:
        note(f"error: {explain(error)}")
        return next((status for kind, status in _OUTCOMES.items() if isinstance(error, kind)), failure)
    except KeyboardInterrupt as interrupt:
        note("; ".join(["interrupted", *getattr(interrupt, "__notes__", ())]))
        return ExitStatus.INTERRUPTED


@contextmanager
def _terminate_as_interrupt() -> Iterator[None]:
    """Schedulers and torchrun stop a job with SIGTERM. It then tidies up as it does after Ctrl-C."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _show_warnings_as_lines() -> None:
    """Print each distinct warning once, without the source line that Python would add."""
    seen: set[str] = set()

    def show(message: Warning | str, *_: object, **__: object) -> None:
        if str(message) not in seen:
            seen.add(str(message))
            note(f"warning: {message}")

    warnings.simplefilter("always", SegUncertaintyWarning)
    warnings.showwarning = show
