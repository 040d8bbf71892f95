"""What it costs to find a raster's regions, label errors and objects, as shares of a one-pass run.

A tiny network maps a made-up raster, and is in doubt or wrong all over it, so every list is full. The run
that it is held against is only the default U-Net's bare pass over as many pixels. Times are those of the CPU,
on one thread. It prints one line of JSON. `scale raster` measures the memory.
"""

import argparse
import json
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import Any
from unittest.mock import patch

import cv2
import torch

import seg_uncertainty as su
from seg_uncertainty.pipeline import image_writer
from seg_uncertainty.pipeline.inspection import Inspection
from seg_uncertainty.results.full_fields import LayerStore
from tools.benchmarks.data import CLASSES, FACTORY, write_network, write_raster

STEPS = {
    "keeping": (LayerStore, "add"),
    "finding": (Inspection, "find"),
    "crops": (image_writer, "with_evidence"),
    "objects": (image_writer, "with_objects"),
}
_TILE = 512


def pass_seconds(pixels: int) -> float:
    import segmentation_models_pytorch as smp

    network = (
        smp.Unet("resnet18", encoder_weights=None, classes=CLASSES)
        .eval()
        .to(memory_format=torch.channels_last)
    )
    tile, seconds = torch.rand(1, 3, _TILE, _TILE), []
    with torch.inference_mode():
        for _ in range(3):
            start = time.thread_time()
            network(tile)
            seconds.append(time.thread_time() - start)
    return min(seconds) * pixels / _TILE**2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--side", type=int, default=4096, help="of the raster; default: 4096")
    parser.add_argument("--objects", action="store_true", help="also count its objects")


def run(options: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    seconds: dict[str, float] = defaultdict(float)

    def timed(name: str, step: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            start = time.thread_time()
            result = step(*arguments)
            seconds[name] += time.thread_time() - start
            return result

        return call

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        write_raster(folder, options.side)
        write_network(folder / "tiny.safetensors")
        for name, (owner, attribute) in STEPS.items():
            stack.enter_context(patch.object(owner, attribute, timed(name, getattr(owner, attribute))))
        stack.enter_context(redirect_stdout(sys.stderr))
        su.evaluate(
            checkpoint=folder / "tiny.safetensors",
            model_factory=FACTORY,
            images=folder / "images",
            masks=folder / "masks",
            one_pass=True,
            objects=options.objects,
            out=folder / "out",
        )
    bare = pass_seconds(options.side**2)
    shares = {name: round(each / bare, 4) for name, each in seconds.items()}
    print(json.dumps({"side": options.side, "pass_seconds": round(bare, 2), "shares": shares}))
