"""The rows of the benchmark `commands`: what each runs, and on which inputs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tools.benchmarks import yardsticks
from tools.benchmarks.data import write_raster, write_volume
from tools.benchmarks.yardsticks import Keywords, Yardstick
from tools.studies.data import CAMVID_CLASSES, CAMVID_VOID, linked

# The fewest that every command takes.
_FEW = 4
# What a job must import, whoever writes it.
_FILES = "numpy, cv2, PIL.Image"
_TORCH = f"{_FILES}, torch"
_NETWORK = f"{_TORCH}, segmentation_models_pytorch"


@dataclass(frozen=True)
class Inputs:
    """The small or the large inputs. `outputs` has what earlier jobs wrote for them, by the jobs' names."""

    data: Path
    unet: Path
    scratch: Path
    outputs: Path
    large: bool

    def saved(self, name: str, part: slice = slice(None), *, without: str = "") -> Keywords:
        """Images of a public set, with their masks and saved outputs."""
        if name == "camvid":
            folders = {"images": "test", "masks": "testannot", "probabilities": "espnet"}
            options = {"classes": CAMVID_CLASSES, "ignore": CAMVID_VOID}
        else:
            folders = {"images": "test/images", "masks": "test/masks", "probabilities": "test/unet"}
            options = {"classes": 2}
        names = sorted(path.stem for path in (self.data / name / folders["probabilities"]).iterdir())[part]
        folders.pop(without, None)
        return options | {key: self._linked(f"{name}/{folder}", names) for key, folder in folders.items()}

    def frames(self, split: str, count: int, *, masks: bool = False) -> Keywords:
        """CamVid's, and its U-Net."""
        names = sorted(path.stem for path in (self.data / "camvid" / split).iterdir())[:count]
        options: Keywords = {"checkpoint": self.unet, "images": self._linked(f"camvid/{split}", names)}
        if masks:
            options["masks"] = self._linked(f"camvid/{split}annot", names)
        return options

    def volume(self) -> Keywords:
        folder = self._made_up(write_volume, 192 if self.large else 32)
        return {"images": folder / "images", "masks": folder / "masks", "probabilities": folder / "outputs"}

    def raster(self) -> Keywords:
        folder = self._made_up(write_raster, 2048 if self.large else 512)
        return {"checkpoint": self.unet, "images": folder / "images", "tile": 512}

    def steps(self, count: int) -> Keywords:
        return {"steps": count if self.large else 1}

    def _linked(self, folder: str, names: list[str]) -> Path:
        names = names if self.large else names[:_FEW]
        files = [path for path in (self.data / folder).iterdir() if path.stem in names]
        return linked(self.scratch / folder / f"{names[0]}-{names[-1]}-{len(names)}", files)

    def _made_up(self, write: Callable[[Path, int], None], side: int) -> Path:
        if not (folder := self.scratch / f"{write.__name__}-{side}").exists():
            folder.mkdir(parents=True)
            write(folder, side)
        return folder


@dataclass(frozen=True)
class Job:
    """A command. `reads` names the earlier jobs whose outputs are its positional arguments.

    Attributes:
        released: Whether to time it in the earlier release too.
    """

    command: str
    options: Callable[[Inputs], Keywords]
    imports: str = _TORCH
    limit: Yardstick | None = None
    peer: Yardstick | None = None
    reads: tuple[str, ...] = ()
    released: bool = False
    out: str = "out"


def _evaluate(name: str) -> Job:
    scores = yardsticks.torchmetrics_scores
    return Job(
        "evaluate", partial(Inputs.saved, name=name), _TORCH, yardsticks.reading, scores, released=True
    )


def _fitting_opinion(given: Inputs) -> Keywords:
    return given.saved("wounds", slice(40)) | {"second_opinion": True}


def _with_opinion(given: Inputs) -> Keywords:
    calibration = given.outputs / "calibrate-opinion/out"
    return given.saved("wounds", slice(100, 160), without="masks") | {"calibration": calibration}


def _self_taught(given: Inputs) -> Keywords:
    return given.saved("wounds", slice(100, 160), without="masks") | {"second_opinion": True}


def _one_pass(given: Inputs) -> Keywords:
    return given.frames("test", 233) | {"one_pass": True}


def _calibrated(given: Inputs) -> Keywords:
    return _one_pass(given) | {"calibration": given.outputs / "calibrate/out"}


def _training(given: Inputs) -> Keywords:
    options = given.frames("train", 20, masks=True) | given.steps(10)
    return {"init": options.pop("checkpoint"), **options}


JOBS = {
    **{f"evaluate-{name}": _evaluate(name) for name in ("camvid", "wounds", "cells", "ultrasound")},
    "evaluate-volume": Job(
        "evaluate",
        Inputs.volume,
        f"{_TORCH}, nibabel",
        yardsticks.reading,
        yardsticks.monai_scores,
        released=True,
    ),
    "predict-saved": Job(
        "predict",
        lambda given: given.saved("wounds", without="masks"),
        _TORCH,
        yardsticks.reading,
        released=True,
    ),
    "calibrate-opinion": Job("calibrate", _fitting_opinion, _TORCH, yardsticks.encoding, released=True),
    "predict-opinion": Job("predict", _with_opinion, _TORCH, yardsticks.encoding, released=True),
    "predict-self-taught": Job("predict", _self_taught, _TORCH, yardsticks.encoding),
    "audit": Job(
        "audit",
        lambda given: given.saved("camvid", slice(0, None, 2), without="probabilities"),
        _TORCH,
        yardsticks.encoding,
        released=True,
    ),
    "audit-saved": Job(
        "audit",
        lambda given: given.saved("wounds"),
        _TORCH,
        yardsticks.reading,
        yardsticks.cleanlab_issues,
        released=True,
    ),
    "predict-one-pass": Job("predict", _one_pass, _NETWORK, yardsticks.passes),
    "calibrate": Job(
        "calibrate",
        lambda given: given.frames("val", 30, masks=True) | {"one_pass": True},
        _NETWORK,
        yardsticks.passes,
    ),
    "predict-calibrated": Job("predict", _calibrated, _NETWORK, yardsticks.passes),
    "predict-sampled": Job(
        "predict", lambda given: given.frames("test", 12) | {"samples": 10}, _NETWORK, yardsticks.passes
    ),
    "predict-raster": Job(
        "predict",
        lambda given: given.raster() | {"one_pass": True},
        f"{_NETWORK}, rasterio",
        yardsticks.passes,
        yardsticks.monai_tiles,
    ),
    "heatmaps": Job("heatmaps", lambda _: {"colormap": "viridis"}, _FILES, reads=("predict-saved",), out=""),
    "compare": Job("compare", lambda _: {}, _FILES, reads=("evaluate-wounds", "evaluate-wounds")),
    "select": Job("select", lambda _: {"count": 20, "to": "cvat"}, _FILES, reads=("predict-saved",)),
    "ask": Job("ask", lambda _: {"count": 300}, _FILES, reads=("predict-saved",)),
    "assess": Job("assess", lambda given: {"masks": given.saved("wounds")["masks"]}, _FILES, reads=("ask",)),
    "train": Job("train", _training, _NETWORK),
    "adapt": Job("adapt", lambda given: given.frames("test", 8) | given.steps(10), _NETWORK),
    "distill": Job("distill", lambda given: given.frames("train", 8) | given.steps(10), _NETWORK),
    "place-dropout": Job(
        "place-dropout", lambda given: given.frames("val", 5, masks=True) | {"tile": 96}, _NETWORK
    ),
    "export": Job("export", lambda given: {"checkpoint": given.unet}, _NETWORK, out="out.onnx"),
}
