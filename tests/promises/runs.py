"""Every kind of run that `stored/VERSION-runs` holds the outcome of. Changing any of it would orphan them.

They run in a folder that also has the release's checkpoints.
"""

import json
from pathlib import Path

import numpy as np
import safetensors
import torch
from torch import nn

import seg_uncertainty as su
from seg_uncertainty.cli import main

# A picture, a GeoTIFF with a no-data corner, and a volume. No page holds these words by chance.
INPUTS = {"alder": ".png", "birch": ".tif", "cedar": ".nii.gz"}
FIELDS = (
    *("probs", "class_variance", "labels", "confidence", "variance", "entropy", "expected_entropy"),
    *("mutual_information", "aleatoric", "calibrated_probs", "error_probability", "label_sets"),
)
NETWORKS = {
    "tiled": "--checkpoint dropout.safetensors --tile 16 --overlap 4 --seed 3",
    "ensemble": "--checkpoint dropout.safetensors second.safetensors --flips --draws stratified",
    "bayesian": "--checkpoint bayesian.safetensors --flips all",
    "own": "--checkpoint own.safetensors --model-factory tests.promises.examples:own_network",
    "3d": "--checkpoint 3d.safetensors --model-factory tests.promises.runs:volume_network --tile 12 12 4",
}
# Each result folder's command and network, and whether it uses that network's calibration.
FOLDERS = {
    "tiled": ("predict", "tiled", False),
    "tiled-calibrated": ("evaluate", "tiled", True),
    "ensemble": ("evaluate", "ensemble", True),
    "bayesian": ("evaluate", "bayesian", False),
    "own": ("evaluate", "own", False),
    "3d": ("evaluate", "3d", True),
}
# Each evaluator's checkpoints, calibration and options.
EVALUATORS = {
    "plain": (["dropout"], None, {"seed": 5}),
    "tiled": (["dropout"], "tiled", {"tile": 8, "overlap": 2}),
    "ensemble": (["dropout", "second"], "ensemble", {"flips": True, "draws": "stratified"}),
    "bayesian": (["bayesian"], "bayesian", {"flips": "all", "tile": (12, 8)}),
    "3d": (["3d"], "3d", {"size_multiple": 2}),
}


def volume_network():
    return nn.Sequential(nn.Conv3d(3, 4, 3, padding=1), nn.ReLU(), nn.Dropout(0.2), nn.Conv3d(4, 3, 1))


def command(name, network, out):
    inputs = "volumes" if network == "3d" else "inputs"
    masks = "" if name == "predict" else f"--masks {inputs}/masks"
    line = f"{name} {NETWORKS[network]} --images {inputs}/images {masks} --samples 4 --device cpu"
    return [*line.split(), "--out", str(out)]


def calibrate(network, out):
    risk = [] if network == "bayesian" else ["--risk", "0.4"]
    return main([*command("calibrate", network, out), *risk])


def write_folder(name, out):
    kind, network, calibrated = FOLDERS[name]
    calibration = ["--calibration", f"calibrations/{network}.safetensors"] if calibrated else []
    return main([*command(kind, network, out), *calibration])


def calibration_record(path):
    with safetensors.safe_open(path, "np") as file:
        return json.loads(file.metadata()["seg_uncertainty_calibration"])


def use_evaluator(name):
    """The arrays and the figures that an evaluator gives for a batch of three, one with void pixels."""
    checkpoints, calibration, options = EVALUATORS[name]
    models = [
        su.load_checkpoint(f"{each}.safetensors", volume_network() if each == "3d" else None).model
        for each in checkpoints
    ]
    calibration = calibration and su.load_calibration(f"calibrations/{calibration}.safetensors")
    evaluator = su.EpistemicEvaluator(models, samples=4, calibration=calibration, **options)
    with np.load("batch.npz") as batch:
        images, masks = (torch.from_numpy(batch[key]) for key in ("images", "masks"))
    if name == "3d":
        images, masks = (each.unflatten(-1, (4, 4)) for each in (images, masks))
    prediction = evaluator.predict(images)
    arrays = {field: value.numpy() for field in FIELDS if (value := getattr(prediction, field)) is not None}
    if name == "plain":
        arrays["samples"] = torch.cat(list(evaluator.sample(images))).numpy()
    loader = [(images[:2], masks[:2]), (images[2:], masks[2:])]
    evaluator.calibrate(loader).save(fitted := Path("fitted.safetensors"))
    figures = {"metrics": evaluator.evaluate(loader), "binding": calibration_record(fitted)["binding"]}
    fitted.unlink()
    return arrays, json.loads(json.dumps(figures))
