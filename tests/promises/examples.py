"""What the stored examples of every release are used with. Changing any of it would orphan them."""

import json
import os
import re
from pathlib import Path

import numpy as np
import safetensors.numpy
from PIL import Image
from torch import nn

import seg_uncertainty as su

STORED = Path(__file__).parent / "stored"
RELEASES = sorted(path.name for path in STORED.iterdir() if re.fullmatch(r"\d+\.\d+\.\d+", path.name))
CLASSES = {0: "red", 3: "green", 7: "blue"}
VOID = 200
FIELDS = (
    *("probs", "variance", "mutual_information", "aleatoric"),
    *("calibrated_probs", "error_probability", "label_sets"),
)
# For each stored prediction: its checkpoint, its calibration, and the evaluator's options.
PREDICTIONS = {
    "dropout": ("dropout", None, {"seed": 5}),
    "stratified": ("dropout", None, {"draws": "stratified", "flips": "all"}),
    "bayesian": ("bayesian", None, {}),
    "own": ("own", None, {}),
    "calibrated": ("dropout", "calibration.safetensors", {}),
}
# Their checkpoints take up to 118 MB, so only the header is stored, and `fill_outline` adds weights.
OUTLINES = ("unet", "segnet", "segnet-basic")


def own_network():
    """An architecture that only the user's code can build."""
    return nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 3, 1))


def predict(folder, checkpoint, calibration, options):
    """The fields of a prediction for the folder's first picture, made through the public interface."""
    model = own_network() if checkpoint == "own" else None
    loaded = su.load_checkpoint(folder / f"{checkpoint}.safetensors", model=model)
    calibration = calibration and su.load_calibration(folder / calibration)
    evaluator = su.EpistemicEvaluator(loaded.model, samples=4, calibration=calibration, **options)
    with Image.open(folder / "data/images/0.png") as picture:
        prediction = evaluator.predict(loaded.preprocess(np.asarray(picture)))
    return {name: value.numpy() for name in FIELDS if (value := getattr(prediction, name)) is not None}


def fill_outline(folder, name):
    """Write the whole checkpoint. NumPy promises never to change the stream of `RandomState`."""
    outline = json.loads((folder / "outlines" / f"{name}.json").read_bytes())
    rng, tensors = np.random.RandomState(0), {}
    for key, shape in outline["shapes"].items():
        if key.endswith("num_batches_tracked"):
            tensors[key] = np.zeros(shape, np.int64)
        elif len(shape) > 1:
            tensors[key] = (rng.uniform(-2, 2, shape) / np.sqrt(np.prod(shape[1:]))).astype(np.float32)
        else:
            center = 1 if key.endswith(("weight", "running_var")) else 0
            tensors[key] = rng.uniform(center - 0.1, center + 0.1, shape).astype(np.float32)
    safetensors.numpy.save_file(tensors, folder / f"{name}.safetensors", outline["metadata"])


def edit_records(results, change):
    """Apply `change` to each input's record in `.state`, which holds the input's absolute path."""
    for path in (results / ".state").glob("*.npz"):
        with np.load(path) as archive:
            arrays = dict(archive)
        record = json.loads(arrays["record"].tobytes())
        change(record)
        np.savez(path, **arrays | {"record": np.frombuffer(json.dumps(record).encode(), np.uint8)})


def as_if_made_here(results):
    """Make the records name the inputs in the current folder, which have lost their times of change."""

    def change(record):
        for fingerprint in filter(None, (record["image"], record["mask"])):
            path = Path(fingerprint[0]).resolve()
            os.utime(path, ns=(fingerprint[2], fingerprint[2]))
            fingerprint[:] = str(path), path.stat().st_size, path.stat().st_mtime_ns

    edit_records(results, change)
