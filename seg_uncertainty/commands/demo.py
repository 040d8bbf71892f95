"""The `demo` command: train, calibrate and evaluate, each on its own tiles of a bundled image of nuclei."""

from pathlib import Path
from typing import Any

from seg_uncertainty.core.atomic import write_text
from seg_uncertainty.core.console import note, say
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.options.run import CalibrateOptions, EvaluateOptions
from seg_uncertainty.core.options.train import DemoOptions, TrainOptions
from seg_uncertainty.core.options.values import MapName
from seg_uncertainty.data.nuclei import write_data
from seg_uncertainty.pipeline.calibrate import calibrate
from seg_uncertainty.pipeline.predict import predict
from seg_uncertainty.report.demo_picture import write_picture
from seg_uncertainty.results.reader import Results
from seg_uncertainty.training.train import train

_MARKER = ".seg-uncertainty-demo"


def demo(settings: DemoOptions) -> None:
    """Everything is made afresh each time, so the folder must be new, empty or an earlier demo's."""
    out, results = settings.out, settings.out / "results"
    if out.exists() and not (out.is_dir() and ((out / _MARKER).exists() or not any(out.iterdir()))):
        raise InputError(f"{out} holds other files, which the demo could replace; choose another --out")
    write_text(out / _MARKER, "")
    write_data(data := out / "data")
    note("1. Training a small U-Net to find dim and bright nuclei, on five tiles of one image.")
    train(recipe(settings))
    calibration = out / "calibration.safetensors"
    common: dict[str, Any] = {"checkpoint": (out / "run",), "seed": settings.seed, "device": settings.device}
    note("2. Learning what its errors look like, on ten other tiles.")
    calibrate(CalibrateOptions(**_split(data / "val"), out=calibration, **common))
    note("3. Mapping the last ten. Their masks serve only to check the map and the estimate.")
    predict(
        EvaluateOptions(
            **_split(data / "test"),
            calibration=calibration,
            map=MapName("error_probability"),
            out=results,
            overwrite=True,
            **common,
        )
    )
    write_picture(out / "demo.png", data / "test", Results(results))
    say(f"The map and the true errors are side by side in {out / 'demo.png'}")
    say(f"Open the report in a browser: {(results / 'report.html').resolve()}")


def recipe(settings: DemoOptions) -> TrainOptions:
    data = settings.out / "data"
    return TrainOptions(
        **_split(data / "train"),
        classes=str(data / "classes.csv"),
        out=settings.out / "run",
        overwrite=True,
        encoder="tu-resnet10t",
        pretrained=False,
        steps=150,
        batch_size=6,
        crop=(64,),
        flips="all",
        brightness=0.0,
        class_weights="none",
        learning_rate=0.01,
        precision="fp32",
        seed=settings.seed,
        device=settings.device,
    )


def _split(folder: Path) -> dict[str, Any]:
    return {"images": folder / "images", "masks": folder / "masks"}
