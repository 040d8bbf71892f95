"""The command `demo`: train, calibrate and evaluate, each on its own tiles of a bundled image of nuclei."""

from pathlib import Path
from typing import Any

from seg_uncertainty.commands.calibrate import calibrate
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

_MARKER = ".seg-uncertainty-demo"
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
    seed: int = option("Fixes the training run and the samples.", default=0, ge=0, le=MAX_SEED)


@command(DemoOptions, "Train a small network on bundled data and find its errors.")
def demo(options: DemoOptions) -> None:
    """Everything is made afresh each time, so the folder must be new, empty or an earlier demo's."""
    with loading_libraries():
        from seg_uncertainty.data.nuclei import write_data
        from seg_uncertainty.report.demo_picture import write_picture

    out = options.out
    if out.exists() and not _is_free(out):
        raise InputError(f"{out} holds other files, which the demo could replace; choose another --out")
    write_text(out / _MARKER, "")
    data, run, calibration = out / "data", out / "run", out / "calibration.safetensors"
    write_data(data)

    def split(name: str) -> dict[str, Any]:
        folders = {"images": data / name / "images", "masks": data / name / "masks"}
        return {**folders, "seed": options.seed, "device": options.device}

    note("1. Training a small U-Net to find dim and bright nuclei, on five tiles of one image.")
    train(**split("train"), **RECIPE, classes=data / "classes.csv", out=run, overwrite=True)
    note("2. Learning what its errors look like, on ten other tiles.")
    calibrate(**split("val"), checkpoint=run, out=calibration)
    note("3. Mapping the last ten. Their masks serve only to check the map and the estimate.")
    results = evaluate(
        **split("test"), checkpoint=run, calibration=calibration, out=out / "results", overwrite=True
    )
    write_picture(out / "demo.png", data / "test", results)
    say(f"The map and the true errors are side by side in {out / 'demo.png'}")
    say(f"Open the report in a browser: {(results.path / 'report.html').resolve()}")


def _is_free(folder: Path) -> bool:
    return folder.is_dir() and ((folder / _MARKER).exists() or not any(folder.iterdir()))
