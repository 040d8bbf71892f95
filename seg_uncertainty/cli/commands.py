"""The table of commands. A new command is one row here, a settings class and a workflow."""

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

from seg_uncertainty.core.console import waiting
from seg_uncertainty.core.launcher import launched


@dataclass(frozen=True)
class Command:
    """One row of the table. Its workflow is named, not imported, so that `--help` starts at once."""

    name: str
    summary: str
    settings_name: str  # module:class, under core.settings
    required: tuple[str, ...] = ()  # beyond the fields that have no default
    one_of: tuple[str, ...] = ()  # one of these is required too
    positionals: tuple[str, ...] = ()  # in the order of the settings' fields
    workflow_name: str | None = None  # module:function, under workflows; by default the command's name
    first_only: bool = False  # under torchrun, the other processes do nothing

    @property
    def settings(self) -> Any:
        return resolve_name(f"seg_uncertainty.core.options.{self.settings_name}")

    def run(self, settings: Any) -> None:
        name = self.workflow_name or f"{self.name}:{self.name}"
        with waiting("loading libraries"):
            workflow = resolve_name(f"seg_uncertainty.{_HOMES.get(self.name, 'pipeline')}.{name}")
        if not self.first_only or launched()[0] == 0:
            workflow(settings)


_HOMES = {
    "demo": "commands",
    "train": "training",
    "place-dropout": "training.placement",
    "distill": "training.distillation",
    "export": "exporting",
    "compare": "comparison",
    "audit": "auditing",
    "select": "handoff",
}
_SOURCES = ("checkpoint", "probabilities", "labels")

COMMANDS = {
    command.name: command
    for command in (
        Command("demo", "Train a small network on bundled data and find its errors.", "train:DemoOptions"),
        Command(
            "train", "Train or fine-tune a network that can be sampled.", "train:TrainOptions", ("masks",)
        ),
        Command(
            "predict",
            "Write labels, uncertainty maps and a report for images.",
            "run:PredictOptions",
            one_of=_SOURCES,
        ),
        Command(
            "evaluate",
            "Predict, and score the labels and the maps against masks.",
            "run:EvaluateOptions",
            ("masks",),
            one_of=_SOURCES,
            workflow_name="predict:predict",
        ),
        Command(
            "calibrate",
            "Fit an error map, estimates and any second opinion on held-out masks.",
            "run:CalibrateOptions",
            ("masks",),
            one_of=_SOURCES,
            first_only=True,
        ),
        Command(
            "place-dropout",
            "Try sites and rates of dropout on held-out masks, and save the best.",
            "placement:PlacementOptions",
            ("checkpoint", "masks"),
            workflow_name="place_dropout:place_dropout",
            first_only=True,
        ),
        Command(
            "distill",
            "Teach a small head to give the sampled maps from one pass.",
            "distill:DistillOptions",
            ("checkpoint",),
            first_only=True,
        ),
        Command(
            "export",
            "Write one ONNX file that gives the labels and the maps.",
            "export:ExportOptions",
            ("checkpoint",),
        ),
        Command(
            "heatmaps",
            "Redraw a result folder's overlays from its maps, with no model.",
            "heatmaps:HeatmapOptions",
            positionals=("folder",),
        ),
        Command(
            "compare",
            "Say which of two result folders is better, and by how much.",
            "compare:CompareOptions",
            positionals=("a", "b"),
        ),
        Command(
            "audit",
            "Find the wrong masks in a labelled set, with no model.",
            "audit:AuditOptions",
            ("masks",),
            first_only=True,
        ),
        Command(
            "select",
            "Choose what to label next, and write it for an annotation tool.",
            "select:SelectOptions",
            positionals=("results",),
        ),
    )
}
