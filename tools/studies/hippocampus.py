"""Train a small MONAI 3D UNet on hippocampus MRI, and score it with `seg-uncertainty evaluate`.

    python -m tools.studies hippocampus FOLDER --out DIR

FOLDER holds images/ and labels/, with NIfTI files of the Medical Segmentation Decathlon's hippocampus task.
The first two thirds by name train the network and the rest score it. The last line printed is JSON, in which
`dice` is the mean of the two hippocampus classes, each pooled over the held-out volumes.
"""

import argparse
import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from torch import nn

CLASSES = "id,name\n0,background\n1,anterior\n2,posterior\n"


def network(num_classes: int) -> nn.Module:
    """What `--model-factory` calls. It has no dropout: `train` adds that."""
    from monai.networks.nets import UNet

    return UNet(3, 1, num_classes, channels=(16, 32, 64), strides=(2, 2), num_res_units=1, norm="batch")


def copy_split(folder: Path, out: Path) -> None:
    """Copy the volumes into train/ and test/, each with its images/ and labels/."""
    names = sorted(path.name for path in (folder / "images").glob("[!.]*.nii*"))
    if len(names) < 3:
        sys.exit(f"{folder / 'images'} holds {len(names)} NIfTI files, and at least 3 are needed")
    for index, name in enumerate(names):
        for kind in ("images", "labels"):
            destination = out / ("train" if 3 * index < 2 * len(names) else "test") / kind
            destination.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(folder / kind / name, destination / name)


def command_on(command: str, part: Path, *flags: object) -> None:
    data = ["--images", part / "images", "--masks", part / "labels"]
    arguments = [command, *map(str, [*data, "--model-factory", f"{__file__}:network", *flags])]
    print(f"$ seg-uncertainty {shlex.join(arguments)}", file=sys.stderr)
    if status := subprocess.run([sys.executable, "-m", "seg_uncertainty", *arguments]).returncode:
        sys.exit(status)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="the data set")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="for the network and results")
    parser.add_argument("--steps", type=int, default=1000, help="optimiser steps (default 1000)")


def run(options: argparse.Namespace) -> None:
    out = options.out
    try:
        copy_split(options.folder, out)
        (out / "classes.csv").write_text(CLASSES)
    except OSError as error:
        sys.exit(f"cannot copy the volumes to {out}: {error}")

    recipe = "--normalization per-image --crop 32 --batch-size 4 --learning-rate 0.01 --no-match-areas"
    flags = ["--classes", out / "classes.csv", "--steps", options.steps, *recipe.split()]
    command_on("train", out / "train", *flags, "--out", out / "run")
    flags = ["--checkpoint", out / "run" / "model.safetensors", "--size-multiple", 4]
    command_on("evaluate", out / "test", *flags, "--out", out / "results")

    dice = json.loads((out / "results" / "metrics.json").read_text())["dice"]
    print(json.dumps({"dice": (dice["1"] + dice["2"]) / 2, "anterior": dice["1"], "posterior": dice["2"]}))
