"""The runs whose outcome `stored/VERSION-features` holds. Changing any of them would orphan it."""

import json
from pathlib import Path

import torch
from torch import nn

from seg_uncertainty.cli import main

PLACE = "THIS_FOLDER"
OWN = "--model-factory tests.promises.features:network"
TWO = "--model-factory tests.promises.features:two_sigmoids"
LABELLED = "--images data/images --masks data/masks"
STUDENT = f"--checkpoint student.safetensors {OWN} --calibration student-calibration.safetensors"
# Each result folder's command.
FOLDERS = {
    "distilled": f"evaluate {STUDENT} {LABELLED} --save-probabilities",
    "scans": f"predict {STUDENT} --images scans",
    "slide": f"predict --checkpoint student.safetensors {OWN} --images slide.tif --mpp 4",
    "exported": "predict --checkpoint student.onnx --images data/images/0.png",
    "opinion": f"evaluate --checkpoint blind.safetensors {OWN} --one-pass {LABELLED} "
    "--calibration opinion-calibration.safetensors --opinion-model encoder",
    "saved": "predict --probabilities probabilities --classes red,green,blue --images data/images "
    "--calibration saved-calibration.safetensors",
    "audit": "audit --probabilities probabilities --classes red,green,blue --images data/images "
    "--masks spoilt",
    "by-class": f"predict --checkpoint multilabel.safetensors {TWO} --samples 4 --images data/images/0.png "
    "--calibration multilabel-calibration.safetensors",
}


def network():
    """Each class follows its colour's channel, through a layer at half the resolution."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        layers = [nn.Conv2d(3, 6, 3, padding=1), nn.ReLU(), nn.Conv2d(6, 6, 2, 2), nn.Dropout(0.2)]
        layers += [nn.Upsample(scale_factor=2), nn.Conv2d(6, 3, 1)]
    with torch.no_grad():
        layers[0].weight[:3, :, 1, 1] += 2 * torch.eye(3)
        layers[2].weight[:, :3, 0, 0] += torch.eye(3).repeat(2, 1)
        layers[5].weight[..., 0, 0] += torch.eye(3).repeat(1, 2)
    return nn.Sequential(*layers).eval()


def two_sigmoids():
    """Its samples disagree strongly, which keeps the mutual information well above rounding."""
    last = nn.Conv2d(6, 2, 1, bias=False)
    last.weight.data = 4 * torch.tensor([[-1.0, 1, 1], [-1, -1, 1]]).repeat(1, 2)[..., None, None]
    return nn.Sequential(*network()[:-1], last)


def replace_folder(old, new):
    """In the records that name their inputs' folders by absolute paths."""
    for path in (*Path("finished").glob("*/run.json"), Path("comparison/comparison.json")):
        path.write_bytes(path.read_bytes().replace(*(json.dumps(each)[1:-1].encode() for each in (old, new))))


def run(line, out):
    assert main([*line.split(), "--out", str(out)]) == 0, line


def write_folder(name, out):
    run(f"{FOLDERS[name]} --device cpu", out)
