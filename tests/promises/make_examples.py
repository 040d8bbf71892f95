"""Store this release's examples of every format: `python -m tests.promises.make_examples`.

They go to `stored/VERSION`, which is never written again: it stands for the files that users have.
All the data is synthetic.
"""

import contextlib
import json
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import nibabel
import numpy as np
import rasterio
import safetensors
import segmentation_models_pytorch as smp
import torch
from PIL import Image

import seg_uncertainty as su
from seg_uncertainty.cli import main
from seg_uncertainty.training.folder import TrainingFolder
from tests.promises import examples
from tests.promises.examples import CLASSES, VOID
from tests.promises.folders import make_portable, remove_drawings

HERE = Path()
SHAPE = (12, 16)

EVALUATE = """\
format_version: 1
checkpoint: [dropout.safetensors]
calibration: calibration.safetensors
images: mixed/images
masks: mixed/masks
samples: 4
device: cpu
out: results
"""
# Each batch is all the images, whole and unchanged, so the losses depend on no library's random numbers.
# This config also stands for those without a version.
TRAIN = """\
init: dropout.safetensors
images: data/images
masks: data/masks
dropout: 0
crop: [12, 16]
scale: [1, 1]
flips: none
brightness: 0
balanced-crops: 0
batch-size: 8
steps: 6
save-every: 3
learning-rate: 1e-2
precision: fp32
device: cpu
out: training
"""


def run(*arguments, status=0):
    assert main(arguments) == status, arguments


def scene(rng):
    """A picture whose class is its brightest channel, but for noise; its channel indices; and its mask."""
    labels = np.kron(rng.integers(3, size=(3, 4)), np.ones((4, 4), int))
    image = 60 * np.eye(3)[labels] + rng.integers(12, size=(*SHAPE, 3)) * 16
    mask = np.array(list(CLASSES), np.uint8)[labels]
    mask[0, :3] = VOID
    return image.astype(np.uint8), labels, mask


def write_data(scenes):
    for side, column in (("images", 0), ("masks", 2)):
        pictures, mixed = Path("data", side), Path("mixed", side)
        pictures.mkdir(parents=True)
        mixed.mkdir(parents=True)
        arrays = [parts[column] for parts in scenes]
        for index, array in enumerate(arrays):
            Image.fromarray(array).save(pictures / f"{index}.png")
        Image.fromarray(arrays[0]).save(mixed / "picture.png")
        bands = np.moveaxis(np.atleast_3d(arrays[1]), -1, 0)
        place = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 500_000, 0, -10, 4_000_000)}
        with rasterio.open(
            mixed / "raster.tif", "w", "GTiff", 16, 12, len(bands), dtype="uint8", **place
        ) as f:
            f.write(bands)
        volume = np.stack([array[:8, :8] for array in arrays[2:4]], axis=2)
        nibabel.Nifti1Image(volume, np.diag([1, 1, 2, 1])).to_filename(mixed / "volume.nii.gz")


def fitted(model, scenes):
    images = torch.from_numpy(np.stack([parts[0] for parts in scenes])).permute(0, 3, 1, 2) / 255
    labels = torch.from_numpy(np.stack([parts[1] for parts in scenes]))
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    for _ in range(30):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model((images - 0.5) / 0.25), labels).backward()
        optimizer.step()
    return model.eval()


def save(model, path):
    su.save_checkpoint(model, path, classes=CLASSES, normalization=(0.5, 0.25), ignore_index=VOID)


def write_checkpoints(scenes):
    small = {"encoder_depth": 1, "decoder_channels": (4,), "encoder_weights": None, "classes": 3}
    model = fitted(smp.Unet("tu-regnetx_002", **small), scenes)
    su.add_dropout(model, 0.3, where="decoder.blocks.0.conv1", kind="channel")
    save(su.add_dropout(model, 0.2, where="decoder.blocks.0"), "dropout.safetensors")
    su.add_noise_head(su.remove_dropout(model))
    su.make_bayesian(model, "decoder", sigma_share=0.2, prior="mixture")
    save(su.make_bayesian(model, "segmentation_head", sigma_share=0.2), "bayesian.safetensors")
    save(su.add_dropout(fitted(examples.own_network(), scenes), 0.2, where="2"), "own.safetensors")


def write_outline(name):
    whole = Path(f"{name}.safetensors")
    save(su.create_model(name, num_classes=3), whole)
    with safetensors.safe_open(whole, "pt") as file:
        shapes = {key: file.get_slice(key).get_shape() for key in sorted(file.keys())}
        outline = {"metadata": file.metadata(), "shapes": shapes}
    Path("outlines", f"{name}.json").write_text(json.dumps(outline, separators=(",", ":")) + "\n")
    examples.fill_outline(HERE, name)
    np.savez_compressed(f"expected/{name}.npz", probs=examples.predict(HERE, name, None, {})["probs"])
    whole.unlink()


def write_results():
    Path("evaluate.yaml").write_text(EVALUATE)
    run("evaluate", "--config", "evaluate.yaml")
    make_portable(Path("results"))
    remove_drawings(Path("results"))
    shutil.make_archive("results", "zip", ".", "results")
    shutil.rmtree("results")


def write_training():
    @contextlib.contextmanager
    def interrupted(folder, saving=TrainingFolder.saving):
        with saving(folder) as place:
            yield place
        raise KeyboardInterrupt

    Path("train.yaml").write_text(TRAIN)
    run("train", "--config", "train.yaml")
    shutil.move("training/history.csv", "expected/history.csv")
    with mock.patch.object(TrainingFolder, "saving", interrupted):
        run("train", "--config", "train.yaml", "--overwrite", status=130)
    Path("training/loss.png").unlink()


def write_examples():
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    scenes = [scene(rng) for _ in range(8)]
    Path("expected").mkdir()
    Path("outlines").mkdir()
    write_data(scenes)
    write_checkpoints(scenes)
    calibrate = (
        "calibrate --checkpoint dropout.safetensors --images data/images --masks data/masks --samples 4"
    )
    run(*calibrate.split(), "--risk", 0.25, "--device", "cpu", "--out", "calibration.safetensors")
    for name, arguments in examples.PREDICTIONS.items():
        np.savez_compressed(f"expected/{name}.npz", **examples.predict(HERE, *arguments))
    for name in examples.OUTLINES:
        write_outline(name)
    write_results()
    write_training()


if __name__ == "__main__":
    target = examples.STORED / su.__version__
    if target.exists():
        sys.exit(f"{target} exists, and users may have such files; raise the package's version first")
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write_examples()
        shutil.copytree(scratch, target, ignore=shutil.ignore_patterns("*.lock"))
