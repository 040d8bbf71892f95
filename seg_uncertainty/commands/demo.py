"""The command `demo`: train on bundled micrographs, find the doubtful nuclei in others, and spot-check."""

import io
import shutil
from collections.abc import Mapping
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from seg_uncertainty.commands.ask import ask
from seg_uncertainty.commands.assess import assess
from seg_uncertainty.commands.command import command, loading_libraries
from seg_uncertainty.commands.evaluate import evaluate
from seg_uncertainty.commands.train import train
from seg_uncertainty.core.atomic import write_text
from seg_uncertainty.core.console import note, say
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.options.base import option
from seg_uncertainty.core.options.sampling import DeviceOptions
from seg_uncertainty.core.options.training import MAX_SEED
from seg_uncertainty.core.options.values import File
from seg_uncertainty.report.figures import FIGURES

_MARKER = ".seg-uncertainty-demo"
_SAMPLES = 8
_QUESTIONS = 300
RECIPE: dict[str, Any] = {
    "encoder": "tu-resnet10t",
    "pretrained": False,
    "steps": 150,
    "batch_size": 6,
    "crop": 64,
    "flips": "all",
    "brightness": 0.0,
    "class_weights": "none",
    "learning_rate": 0.01,
    "precision": "fp32",
}


class DemoOptions(DeviceOptions):
    out: File = option("The folder for the demo's data, network and results.", default=Path("demo-output"))
    seed: int = option("Fixes the training, the samples and the spot check.", default=0, ge=0, le=MAX_SEED)


@command(DemoOptions, "Train a small network on bundled data and find its errors.")
def demo(options: DemoOptions) -> None:
    """Everything is made afresh each time, so the folder must be new, empty or an earlier demo's."""
    with loading_libraries():
        from seg_uncertainty.data.cells import write_data
        from seg_uncertainty.report.demo_picture import write_picture

    out = options.out
    if out.exists() and not _is_free(out):
        raise InputError(f"{out} holds other files, which the demo could replace; choose another --out")
    write_text(out / _MARKER, "")
    data, run = out / "data", out / "run"
    write_data(data)

    def split(name: str) -> dict[str, Any]:
        folders = {"images": data / name / "images", "masks": data / name / "masks"}
        return {**folders, "seed": options.seed, "device": options.device}

    note("1. Training a small U-Net to find nuclei in stained tissue.")
    train(**split("train"), **RECIPE, classes=data / "classes.csv", out=run, overwrite=True)

    note("2. Finding the doubtful pixels and nuclei in new images. Their masks serve only as a check.")
    results = evaluate(
        **split("test"),
        checkpoint=run,
        samples=_SAMPLES,
        map="entropy",
        objects=True,
        out=out / "results",
        overwrite=True,
    )
    write_picture(out / "demo.png", data / "test", results)

    note(f"3. Asking for the class at {_QUESTIONS} pixels. The masks answer in your place.")
    assessment = _spot_check(results.path, data / "test" / "masks", out / "check", options.seed)
    _print_beside_truth(assessment, results.metrics or {})

    say(f"The doubt and the true errors are side by side in {out / 'demo.png'}")
    say(f"Open the review page in a browser: {(results.path / 'report.html').resolve()}")


def _is_free(folder: Path) -> bool:
    return folder.is_dir() and ((folder / _MARKER).exists() or not any(folder.iterdir()))


def _spot_check(results: Path, masks: Path, check: Path, seed: int) -> dict[str, Any]:
    if check.exists():
        shutil.rmtree(check)
    # The two commands address a person who has the questions to answer.
    with redirect_stdout(io.StringIO()):
        ask(results, count=_QUESTIONS, seed=seed, out=check)
        return assess(check, masks=masks, coverage=0.9)


def _print_beside_truth(assessment: Mapping[str, Any], truth: Mapping[str, Any]) -> None:
    row = "{:20}{:12}{:20}{}".format
    say(row("", "Spot check", "90% interval", "Truth"))
    for key, kind in FIGURES.items():
        if key in assessment and key in truth:
            value, low, high = (kind.written(assessment[key][end]) for end in ("value", "low", "high"))
            say(row(kind.heading, value, f"{low} to {high}", kind.written(truth[key])))
    say("The spot check sees only its answers. Its intervals miss the truth in about one check in ten.")
