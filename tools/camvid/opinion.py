"""Runs of the commands on CamVid, with and without a second opinion. Each is kept in a folder."""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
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
from camvid.study import VOID_LABEL
from seg_uncertainty.second_opinion.encoder import Encoder

SHIFTS: dict[str, Callable[[np.ndarray, np.random.Generator], np.ndarray]] = {
    "fog": lambda pixels, _: 0.35 * pixels + 140,
    "noise": lambda pixels, generator: pixels + generator.normal(0, 18, pixels.shape),
    "darkness": lambda pixels, _: pixels / 6,
}


@contextmanager
def remembered_features(folder: Path) -> Iterator[None]:
    """Each picture is encoded once for all runs, and kept in half precision."""
    encode = Encoder.features

    def features(encoder: Encoder, pictures: Tensor, patches: tuple[int, int]) -> Tensor:
        key = hashlib.sha256(f"{encoder.sha256}{patches}".encode() + pictures.cpu().numpy().tobytes())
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

    def frames(self, split: str) -> list[Path]:
        return sorted((self.camvid / split).glob("*.[jp][pn]g"))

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
        return {kind: out / kind, "classes": VOID_LABEL, "ignore": VOID_LABEL}

    def calibration(self, name: str) -> Path:
        if not (path := self.work / f"{name}.safetensors").exists():
            options = self.source(name, "val")
            if "opinion" in name:
                frames = self.frames("train")
                images = (
                    self.folder("references-12", frames[15::30][:12])
                    if name.endswith("12")
                    else frames[0].parent
                )
                options |= {
                    "second_opinion": True,
                    "reference_images": images,
                    "reference_masks": self.camvid / "trainannot",
                }
            su.calibrate(**options, images=self.camvid / "val", masks=self.camvid / "valannot", out=path)
        return path

    def scored(self, name: str, variant: str = "test") -> su.Results:
        """On the test frames; on those with every third shifted (`mixed`); or on those of one shift."""
        out, frames = self.work / f"{name}-{variant}", self.frames("test")
        if (out / "report.html").exists():
            return su.open_results(out)
        shifts = dict(zip(frames[::3], list(SHIFTS) * len(frames), strict=False))
        images = self.camvid / "test"
        if variant != "test":
            chosen = [frame for frame in frames if variant in ("mixed", shifts.get(frame))]
            images = self.folder(variant, chosen, shifts)
        if variant == "mixed" and not out.exists():
            shutil.copytree(self.scored(name).path, out, copy_function=os.link)  # its clean frames are done
        options = self.source(name, "test") | {"calibration": self.calibration(name), "out": out}
        return su.evaluate(**options, images=images, masks=self.camvid / "testannot")

    def folder(self, name: str, frames: Sequence[Path], shifts: dict[Path, str] | None = None) -> Path:
        """Links to the frames, or copies in their shift."""
        (folder := self.work / "images" / name).mkdir(parents=True, exist_ok=True)
        for frame in frames:
            if any(folder.glob(f"{frame.stem}.*")):
                continue
            if shift := (shifts or {}).get(frame):
                generator = np.random.default_rng(list(frame.stem.encode()))
                pixels = SHIFTS[shift](np.asarray(Image.open(frame), float), generator)
                Image.fromarray(pixels.round().clip(0, 255).astype(np.uint8)).save(
                    folder / f"{frame.stem}.png"
                )
            else:
                (folder / frame.name).symlink_to(frame.absolute())
        return folder
