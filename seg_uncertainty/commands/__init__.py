"""A file for each command: its options, and the function that Python users and the command line both call.

Each function imports its work when it is called, so that `--help` starts at once.
"""

import importlib

from seg_uncertainty.commands.command import Command

# In the order of `--help`.
_NAMES = (
    *("demo", "train", "predict", "evaluate", "calibrate", "place_dropout", "distill", "export"),
    *("heatmaps", "ask", "assess", "adapt", "compare", "audit", "select"),
)


def all_commands() -> dict[str, Command]:
    """By their names on the command line."""
    functions = (getattr(importlib.import_module(f"{__name__}.{name}"), name) for name in _NAMES)
    return {function.command.name: function.command for function in functions}
