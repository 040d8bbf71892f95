"""The `demo` command: train on one half of a bundled image of nuclei, and map the other half."""

from seg_uncertainty.core.atomic import write_text
from seg_uncertainty.core.console import note, say
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.settings.run import EvaluateSettings
from seg_uncertainty.core.settings.train import DemoSettings, TrainSettings
from seg_uncertainty.data.nuclei import write_data
from seg_uncertainty.report.demo_picture import write_picture
from seg_uncertainty.results.reader import Results
from seg_uncertainty.workflows.predict import predict
from seg_uncertainty.workflows.train import train

_MARKER = ".seg-uncertainty-demo"


def demo(settings: DemoSettings) -> None:
    """Everything is made afresh each time, so the folder must be new, empty or an earlier demo's."""
    out, results = settings.out, settings.out / "results"
    if out.exists() and not (out.is_dir() and ((out / _MARKER).exists() or not any(out.iterdir()))):
        raise InputError(f"{out} holds other files, which the demo could replace; choose another --out")
    write_text(out / _MARKER, "")
    write_data(out / "data")
    note("Training a U-Net with dropout on the right half of an image of nuclei.")
    train(recipe(settings))
    note("Mapping the left half, which the network has not seen.")
    predict(
        EvaluateSettings(
            checkpoint=(out / "run" / "model.safetensors",),
            images=out / "data" / "test" / "images",
            masks=out / "data" / "test" / "masks",
            out=results,
            overwrite=True,
            seed=settings.seed,
            device=settings.device,
        )
    )
    write_picture(out / "demo.png", out / "data" / "test", Results(results), "bottom_left")
    say(f"One image, its errors and its uncertainty are side by side in {out / 'demo.png'}")
    say(f"Open the report in a browser: {(results / 'report.html').resolve()}")


def recipe(settings: DemoSettings) -> TrainSettings:
    data = settings.out / "data"
    return TrainSettings(
        images=data / "train" / "images",
        masks=data / "train" / "masks",
        classes=str(data / "classes.csv"),
        out=settings.out / "run",
        overwrite=True,
        encoder="tu-resnet10t",
        pretrained=False,
        steps=150,
        save_every=150,
        batch_size=6,
        crop=(64,),
        flips="all",
        learning_rate=0.005,
        precision="fp32",
        seed=settings.seed,
        device=settings.device,
    )
