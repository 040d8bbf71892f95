"""How the commands' time and peak memory grow with the input.

    raster                       one GeoTIFF against one ten times as large
    slide SLIDE                  a pyramid of 10 copies of a small slide against one of 100
    folder                       500 images against 5,000
    video                        a video of 200 frames against one of 2,000
    second-opinion               200 images against 2,000, with a tiny encoder
    training                     steps on data outside the cache against data in it

`raster`, `slide`, `folder` and `video` run a command with a tiny network, so that reading, tiling and writing
are what is measured. Each command is a process of its own. `training` takes the default U-Net, and times its
steps alone. It prints one line of JSON. Linux and macOS only.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from tools.benchmarks.data import (
    CLASSES,
    FACTORY,
    write_encoder,
    write_network,
    write_pictures,
    write_raster,
    write_slide,
    write_video,
)
from tools.benchmarks.measure import in_new_process


def timed_command(*arguments: object) -> dict[str, float]:
    """Run one command to its end."""
    command = [sys.executable, "-m", "seg_uncertainty", *map(str, arguments)]
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        if status:
            log.seek(0)
            sys.exit(f"{' '.join(command)} failed:\n{log.read()}")
    mebibytes = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return {"seconds": seconds, "cpu_seconds": usage.ru_utime + usage.ru_stime, "peak_mib": mebibytes}


def growth(options: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    raster = options.part == "raster"
    weights = scratch / "tiny.safetensors"
    in_new_process(write_network, weights)

    def run(size: int) -> dict[str, float]:
        with tempfile.TemporaryDirectory(dir=scratch) as name:
            folder = Path(name)
            in_new_process(write_raster if raster else write_pictures, folder, size)
            masks = ["--masks", folder / "masks"] if options.command == "evaluate" else []
            tiles = ["--tile", 512] if raster else []
            return timed_command(
                *(options.command, "--checkpoint", weights, "--model-factory", FACTORY),
                *("--images", folder / "images", "--out", folder / "out"),
                *("--samples", options.samples, "--device", options.device, *masks, *tiles),
            )

    # The first run compiles and caches the kernels. The second shows what a command costs with nothing to do.
    run(512 if raster else 1)
    start_up = run(32 if raster else 1)
    small, large = map(run, options.sizes)
    return {
        "command": options.command,
        "sizes": options.sizes,
        "start_up": start_up,
        "small": small,
        "large": large,
        "work_ratio": (options.sizes[1] / options.sizes[0]) ** (2 if raster else 1),
        "time_ratio": large["seconds"] / small["seconds"],
        "time_ratio_less_start_up": (large["seconds"] - start_up["seconds"])
        / (small["seconds"] - start_up["seconds"]),
        "memory_ratio": large["peak_mib"] / small["peak_mib"],
    }


def slides(options: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    weights = scratch / "tiny.safetensors"
    in_new_process(write_network, weights)

    def run(copies: int) -> dict[str, float]:
        with tempfile.TemporaryDirectory(dir=scratch) as name:
            slide = Path(name, "slide.tif")
            in_new_process(write_slide, slide, options.slide, copies)
            return timed_command(
                *("predict", "--checkpoint", weights, "--model-factory", FACTORY),
                *("--images", slide, "--out", Path(name, "out"), "--mpp", options.mpp, "--one-pass"),
                *("--device", "cpu"),
            )

    small, large = map(run, options.sizes)
    ratio = large["peak_mib"] / small["peak_mib"]
    return {"sizes": options.sizes, "small": small, "large": large, "memory_ratio": ratio}


def videos(options: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    weights = scratch / "tiny.safetensors"
    in_new_process(write_network, weights)

    def run(frames: int) -> dict[str, float]:
        video = scratch / f"{frames}.mp4"
        in_new_process(write_video, video, frames)
        return timed_command(
            *("predict", "--checkpoint", weights, "--model-factory", FACTORY),
            *("--images", video, "--out", scratch / str(frames), "--one-pass", "--device", "cpu"),
        )

    small, large = map(run, options.sizes)
    ratio = large["peak_mib"] / small["peak_mib"]
    return {"sizes": options.sizes, "small": small, "large": large, "memory_ratio": ratio}


def second_opinions(options: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    weights, encoder = scratch / "tiny.safetensors", scratch / "encoder"
    in_new_process(write_network, weights)
    in_new_process(write_encoder, encoder)

    def run(count: int) -> dict[str, float]:
        (folder := scratch / str(count)).mkdir()
        in_new_process(write_pictures, folder, count, (96, 96))
        return timed_command(
            *("predict", "--checkpoint", weights, "--model-factory", FACTORY, "--one-pass"),
            *("--images", folder / "images", "--out", folder / "out", "--device", "cpu"),
            *("--second-opinion", "--opinion-model", encoder),
        )

    small, large = map(run, options.sizes)
    ratio = large["peak_mib"] / small["peak_mib"]
    return {"sizes": options.sizes, "small": small, "large": large, "memory_ratio": ratio}


def training(options: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    """A cache of one image stands in for a data set many times its size. The cases take turns."""
    from unittest.mock import patch

    import seg_uncertainty as su
    from seg_uncertainty.training import examples
    from seg_uncertainty.training.loop import Loop

    folders = {name: scratch / name for name in ("images", "masks")}
    write_pictures(scratch, options.count, (1024, 2048))
    recipe = {"classes": CLASSES, "pretrained": False, "steps": options.steps, "device": options.device}
    step, losses = Loop._step, set()

    def seconds_per_step(cache: int, disk: float) -> float:
        ends, seen = [], []

        def timed(*arguments: Any) -> float:
            seen.append(step(*arguments))
            ends.append(time.perf_counter())
            return seen[-1]

        with (
            patch.object(examples, "CACHE_BYTES", cache),
            patch.object(examples, "DISK_SHARE", disk),
            patch.object(Loop, "_step", timed),
        ):
            su.train(**folders, **recipe, out=scratch / "run", overwrite=True)
        losses.add(tuple(seen))
        # The first steps warm up, and the last have no batch to prepare beside them.
        return (ends[-4] - ends[1]) / (len(ends) - 5)

    cases = {"cached": (2**40, 0.0), "spilled": (0, examples.DISK_SHARE), "decoded": (0, 0.0)}
    rounds = [{name: seconds_per_step(*case) for name, case in cases.items()} for _ in range(options.rounds)]
    best = {name: min(times[name] for times in rounds) for name in cases}
    ratios = {f"{name}_ratio": best[name] / best["cached"] for name in ("spilled", "decoded")}
    return {"seconds_per_step": best, **ratios, "same_losses": len(losses) == 1}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parts = parser.add_subparsers(dest="part", required=True)
    raster, folder = map(parts.add_parser, ("raster", "folder"))
    raster.add_argument("--sizes", type=int, nargs=2, default=[2048, 6477], help="the two rasters' sides")
    folder.add_argument("--sizes", type=int, nargs=2, default=[500, 5000], help="the two counts of images")
    slide = parts.add_parser("slide")
    slide.add_argument("slide", type=Path, help="an SVS file that fits in memory")
    slide.add_argument("--sizes", type=int, nargs=2, default=[10, 100], help="the two counts of copies")
    slide.add_argument("--mpp", type=float, default=0.5, help="the resolution to map them at")
    slide.set_defaults(samples=1)
    video = parts.add_parser("video")
    video.add_argument("--sizes", type=int, nargs=2, default=[200, 2000], help="the two counts of frames")
    video.set_defaults(samples=1)
    opinion = parts.add_parser("second-opinion")
    opinion.add_argument("--sizes", type=int, nargs=2, default=[200, 2000], help="the two counts of images")
    opinion.set_defaults(samples=1)
    train = parts.add_parser("training")
    train.add_argument("--count", type=int, default=10, help="pictures of 2048×1024")
    train.add_argument("--steps", type=int, default=12, help="at least 6; five of them are not timed")
    train.add_argument("--rounds", type=int, default=2, help="the best of these counts")
    train.add_argument("--device", default="cpu", help="cpu or cuda")
    train.set_defaults(samples=None)
    for part in (raster, folder):
        part.add_argument("--command", choices=("predict", "evaluate"), default="predict", help="what to run")
        part.add_argument("--samples", type=int, default=2, help="passes for each image")
        part.add_argument("--device", default="cpu", help="cpu or cuda")


def run(options: argparse.Namespace) -> None:
    parts = {
        "training": training,
        "slide": slides,
        "video": videos,
        "second-opinion": second_opinions,
    }
    part = parts.get(options.part, growth)
    with tempfile.TemporaryDirectory() as scratch:
        result = part(options, Path(scratch))
    text = json.dumps({"part": options.part, "samples": options.samples, **result})
    print(json.dumps(json.loads(text, parse_float=lambda number: round(float(number), 3))))
