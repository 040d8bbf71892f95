"""Runs of the commands on CamVid, with and without a second opinion. Each is kept in a folder."""

import hashlib
import itertools
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image
from torch import Tensor

import seg_uncertainty as su
from seg_uncertainty.second_opinion.encoder import Encoder
from tools.studies.data import CAMVID_CLASSES, CAMVID_VOID, SHIFTS, frames, read


@contextmanager
def remembered_features(folder: Path) -> Iterator[None]:
    """Each picture is encoded once for all runs, and kept in half precision."""
    encode = Encoder.features

    def features(encoder: Encoder, pictures: Tensor, patches: tuple[int, int]) -> Tensor:
        key = hashlib.sha256(f"{encoder.id.sha256}{patches}".encode() + pictures.cpu().numpy().tobytes())
        if not (path := folder / f"{key.hexdigest()}.npy").exists():
            np.save(partial := folder / f"{os.getpid()}.npy", encode(encoder, pictures, patches).half().cpu())
            partial.rename(path)
        return torch.from_numpy(np.load(path)).to(pictures.device, torch.float32)

    folder.mkdir(parents=True, exist_ok=True)
    with patch.object(Encoder, "features", features):
        yield


@dataclass(frozen=True)
class Runs:
    """Of one network. A calibration's name says its source, and what its second opinion learns from."""

    camvid: Path
    checkpoint: Path
    work: Path

    def source(self, name: str, split: str) -> dict[str, Any]:
        if not name.startswith(("probabilities", "labels")):
            return {"checkpoint": self.checkpoint, "one_pass": True}
        kind, out = name.partition("-")[0], self.work / f"saved-{split}"
        if not (out / "report.html").exists():
            su.predict(
                **self.source("", split),
                images=self.camvid / split,
                out=out,
                save_probabilities=True,
                keep_maps="entropy",
            )
        return {kind: out / kind, "classes": CAMVID_CLASSES, "ignore": CAMVID_VOID}

    def calibration(self, name: str) -> Path:
        if not (path := self.work / f"{name}.safetensors").exists():
            options = self.source(name, "val")
            if "opinion" in name:
                images = self.camvid / "train"
                if name.endswith("12"):
                    images = self.folder("references-12", frames(self.camvid, "train")[15::30][:12])
                options |= {
                    "second_opinion": True,
                    "reference_images": images,
                    "reference_masks": self.camvid / "trainannot",
                }
            su.calibrate(**options, images=self.camvid / "val", masks=self.camvid / "valannot", out=path)
        return path

    def scored(self, name: str, variant: str = "test") -> su.Results:
        """On the test frames; on those with every third shifted (`mixed`); or on those of one shift."""
        out, test = self.work / f"{name}-{variant}", frames(self.camvid, "test")
        if (out / "report.html").exists():
            return su.open_results(out)
        shifts = dict(zip(test[::3], itertools.cycle(SHIFTS)))
        images = self.camvid / "test"
        if variant != "test":
            chosen = [frame for frame in test if variant in ("mixed", shifts.get(frame))]
            images = self.folder(variant, chosen, shifts)
        options = self.source(name, "test") | {"calibration": self.calibration(name), "out": out}
        return su.evaluate(**options, images=images, masks=self.camvid / "testannot")

    def folder(self, name: str, chosen: Sequence[Path], shifts: dict[Path, str] | None = None) -> Path:
        """Links to the frames, or copies in their shift."""
        (folder := self.work / "images" / name).mkdir(parents=True, exist_ok=True)
        for frame in chosen:
            if any(folder.glob(f"{frame.stem}.*")):
                continue
            if shift := (shifts or {}).get(frame):
                generator = np.random.default_rng(list(frame.stem.encode()))
                pixels = SHIFTS[shift](read(frame).astype(float), generator)
                Image.fromarray(pixels.round().clip(0, 255).astype(np.uint8)).save(
                    folder / f"{frame.stem}.png"
                )
            else:
                (folder / frame.name).symlink_to(frame.absolute())
        return folder
