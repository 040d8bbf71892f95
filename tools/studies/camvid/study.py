"""The networks and figures that a study keeps in its folder."""

import json
import os
import platform
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import seg_uncertainty as su
from seg_uncertainty.core.atomic import write_text
from tools.studies.data import labelled_frames

CONFIGS = Path(__file__).resolve().parents[3] / "configs"
# Each network's config, what is added to the study's seed, and further flags.
NETWORKS: dict[str, tuple[str, int, tuple[str, ...]]] = {
    "recipe": ("camvid_unet", 0, ()),
    "stock": ("camvid_unet", 1, ("--dropout", "0")),
    "stock-2": ("camvid_unet", 2, ("--dropout", "0")),
    "bayes": ("camvid_unet_bayes", 0, ()),
    "full": ("camvid_unet_full", 0, ()),
    "segnet-basic-start": ("camvid_segnet_basic_start", 0, ()),
    "segnet-basic": ("camvid_segnet_basic", 0, ()),
    "segnet": ("camvid_segnet", 0, ()),
}
STARTS_FROM = {"bayes": "recipe", "segnet-basic": "segnet-basic-start"}


@dataclass(frozen=True)
class Study:
    data: Path
    folder: Path
    seed: int
    device: torch.device
    segnet_flags: tuple[str, ...] = ()

    def checkpoint(self, name: str) -> su.Checkpoint:
        """Train the network, or go on training it, unless it is finished."""
        run = self.folder / "models" / name
        if not ((run / "train.json").exists() and json.loads((run / "train.json").read_text())["finished"]):
            config, offset, flags = NETWORKS[name]
            if first := STARTS_FROM.get(name):
                self.checkpoint(first)
                flags += ("--init", str(run.with_name(first)))
            if name == "segnet":
                flags += self.segnet_flags
            options = {
                "config": CONFIGS / f"{config}.yaml",
                "images": self.data / "train",
                "masks": self.data / "trainannot",
                "seed": self.seed + offset,
                "device": self.device,
                "out": run,
            }
            arguments = [f"--{key}={value}" for key, value in options.items()]
            subprocess.run([sys.executable, "-m", "seg_uncertainty", "train", *arguments, *flags], check=True)
        return su.load_checkpoint(run / "model.safetensors")

    def model(self, name: str) -> nn.Module:
        return self.checkpoint(name).model.to(self.device)

    def batches(
        self, name: str, split: str, every: int = 1, change: Callable[[np.ndarray], np.ndarray] = np.asarray
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Single images as the network `name` takes them, with their labels."""
        preprocess = self.checkpoint(name).preprocess
        for pixels, labels in labelled_frames(self.data, split, every):
            yield preprocess(change(pixels)).to(self.device), labels.to(self.device)

    def _figures(self, name: str) -> Path:
        return self.folder / "figures" / f"{name}.json"

    def holds(self, name: str) -> bool:
        return self._figures(name).exists()

    def stored(self, name: str, measure: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """Measure only what the folder does not hold yet."""
        path = self._figures(name)
        if not path.exists():
            start = time.perf_counter()
            write_text(path, json.dumps(measure()))
            print(f"{name}: {time.perf_counter() - start:.0f} s", file=sys.stderr)
        return json.loads(path.read_text())

    def hardware(self) -> str:
        if self.device.type == "cuda":
            return torch.cuda.get_device_name(self.device)
        listing = Path("/proc/cpuinfo")
        names = re.findall(r"model name\s*: (.*)", listing.read_text()) if listing.exists() else []
        vectors = torch.backends.cpu.get_cpu_capability()
        return f"{os.cpu_count()} cores of {names[0] if names else platform.processor()} ({vectors})"
