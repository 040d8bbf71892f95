"""Tiny data sets and networks for the training tests."""

import csv
from pathlib import Path

import numpy as np
from PIL import Image
from torch import nn

from seg_uncertainty.core.classes import ClassTable
from seg_uncertainty.core.normalization import PRESETS
from seg_uncertainty.core.options.training import TrainOptions
from seg_uncertainty.training.crops import RandomCrops
from seg_uncertainty.training.dataset import measure_split, open_dataset
from seg_uncertainty.training.inputs import NetworkInputs


def network(num_classes, in_channels, conv=nn.Conv2d, norm=nn.BatchNorm2d):
    return nn.Sequential(conv(in_channels, 8, 3, padding=1), norm(8), nn.ReLU(), conv(8, num_classes, 1))


def network_3d(num_classes, in_channels):
    return network(num_classes, in_channels, nn.Conv3d, nn.BatchNorm3d)


def with_softmax(num_classes, in_channels):
    return network(num_classes, in_channels).append(nn.Softmax(dim=1))


def one_logit(in_channels):
    return network(1, in_channels)


def with_own_dropout(num_classes, in_channels):
    return network(num_classes, in_channels).insert(3, nn.Dropout(0.1))


def of_one_size(num_classes, in_channels):
    return network(num_classes, in_channels).insert(0, nn.LayerNorm([16, 16]))


def factory(name):
    return f"{__name__}:{name}"


def blocks(rng, shape, classes=3, side=8):
    """Labels in square blocks."""
    coarse = rng.integers(classes, size=[-(-size // side) for size in shape])
    return np.kron(coarse, np.ones([side] * len(shape), int))[tuple(map(slice, shape))].astype(np.uint8)


def save_pair(folder, name, image, mask):
    for kind, pixels in (("images", image), ("masks", mask)):
        (folder / kind).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / kind / f"{name}.png")


def write_pairs(folder, count=2, shape=(32, 40), classes=3, seed=0):
    """Pictures whose class is their brightest channel."""
    rng = np.random.default_rng(seed)
    for index in range(count):
        mask = blocks(rng, shape, classes)
        image = 150 * np.eye(3)[mask] + rng.integers(60, size=(*shape, 3))
        save_pair(folder, f"{index}", image.astype(np.uint8), mask)


def settings(folder: Path, **changes) -> TrainOptions:
    usual = {"images": folder / "images", "masks": folder / "masks", "out": folder / "run", "classes": "3"}
    usual |= {"model_factory": factory("network"), "steps": 4, "batch_size": 2, "crop": (16,)}
    usual |= {"learning_rate": 0.05, "precision": "fp32", "device": "cpu"}
    return TrainOptions(**usual | changes)


def validated(folder: Path, **changes) -> TrainOptions:
    held_out = {"val_images": folder / "val" / "images", "val_masks": folder / "val" / "masks"}
    return settings(folder, **held_out | changes)


def crops_of(run: TrainOptions, channels=3, dims=2) -> RandomCrops:
    """Crops of raw pixel values."""
    classes = ClassTable.of(int(run.classes))
    split = open_dataset(run, classes, run.ignore).train
    inputs = NetworkInputs(split.examples, split.layout.shapes, PRESETS["none"], channels=channels, dims=dims)
    return RandomCrops(inputs, measure_split(split, classes, channels, dims).anchors, run)


def history(run: Path) -> dict[str, list[float]]:
    """Each column's figures, without its blanks."""
    with (run / "history.csv").open() as file:
        rows = list(csv.DictReader(file))
    return {name: [float(row[name]) for row in rows if row[name]] for name in rows[0]}
