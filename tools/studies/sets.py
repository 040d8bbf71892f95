"""The data sets of the scoreboard, each with the network that predicts it."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

import seg_uncertainty as su
from seg_uncertainty.core.hardware import computes_natively
from tools.studies.data import CAMVID_CLASSES, CAMVID_VOID, frames, linked
from tools.studies.other_fields import SAMPLES, FieldStudy

SAVED = ("camvid", "wounds", "cells", "ultrasound")


@dataclass(frozen=True)
class DataSet:
    """Images, in the order of their names, and the `source` options that predict them.

    `agreement` works out each image's pairwise Dice between samples.
    """

    work: Path
    images: Sequence[Path]
    masks: Path
    source: dict[str, Any]
    void: int | None = None
    agreement: Callable[[], dict[str, float]] = dict

    @property
    def halves(self) -> tuple[Sequence[Path], Sequence[Path]]:
        middle = len(self.images) // 2
        return self.images[:middle], self.images[middle:]

    def options(self, name: str, images: Sequence[Path], **changes: Any) -> dict[str, Any]:
        """For a run on some of the images. A change to None takes an option away."""
        options = self.source | {"images": linked(self.work / "images" / name, images), "masks": self.masks}
        if saved := options.get("probabilities"):
            own = [file for image in images for file in saved.glob(f"{name_of(image)}.*")]
            options["probabilities"] = linked(self.work / "probabilities" / name, own)
        return {key: value for key, value in (options | changes).items() if value is not None}

    def evaluate(self, name: str, images: Sequence[Path], **changes: Any) -> su.Results:
        out = self.work / "results" / name
        if (out / "report.html").exists():
            return su.open_results(out)
        return su.evaluate(**self.options(name, images, **changes), out=out)

    def self_taught(self) -> su.Results:
        return self.evaluate("whole", self.images, second_opinion=True)


def name_of(path: Path) -> str:
    return path.name.partition(".")[0]


def quick_arithmetic() -> dict[str, str]:
    return {"precision": "bf16"} if computes_natively(torch.device("cpu"), torch.bfloat16) else {}


def load_set(name: str, options: argparse.Namespace) -> DataSet:
    data, work = options.data, options.work / name
    camvid, masks = data / "camvid", data / "camvid" / "testannot"
    if name == "camvid":
        source = {"probabilities": camvid / "espnet", "classes": CAMVID_CLASSES, "ignore": CAMVID_VOID}
        return DataSet(work, frames(camvid, "test")[::3], masks, source, CAMVID_VOID)
    if name in SAVED:
        test = data / name / "test"
        return DataSet(work, sorted(test.glob("images/*")), test / "masks", {"probabilities": test / "unet"})
    if name == "hippocampus":
        study = FieldStudy(data / name, work / "network")
        study.train()
        images, masks = study.data("test").values()
        source = study.model | {"samples": SAMPLES}
        return DataSet(work, sorted(images.iterdir()), masks, source, None, partial(study.agreement, "test"))
    if options.unet is None:
        raise SystemExit(f"{name} needs a network that was trained on CamVid; give it as --unet")
    source = {"checkpoint": options.unet, "samples": SAMPLES, **quick_arithmetic()}
    return DataSet(work, frames(camvid, "test")[::3], masks, source, CAMVID_VOID)
