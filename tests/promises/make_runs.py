"""Store this release's outcome of each run: `python -m tests.promises.make_runs`.

They go to `stored/VERSION-runs`, which is never written again. All the data is synthetic.
"""

import contextlib
import json
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import nibabel
import numpy as np
import rasterio
import torch
from PIL import Image

import seg_uncertainty as su
from tests.promises import examples, runs
from tests.promises.folders import make_portable, remove_drawings
from tests.promises.make_examples import save, scene


def mosaic(rng):
    """Four scenes as one picture of odd size, and a mask that is plainly wrong in one corner."""
    images, _, masks = zip(*(scene(rng) for _ in range(4)), strict=True)
    image, mask = (
        np.vstack([np.hstack(each[:2]), np.hstack(each[2:])])[:21, :27] for each in (images, masks)
    )
    image[12:, 16:], mask[12:, 16:] = rng.integers(32, size=(9, 11, 3)) + np.array([160, 70, 70]), 3
    return image.clip(1), mask


def write_volume(path, slices):
    nibabel.Nifti1Image(np.stack(slices, axis=2), np.diag([1, 1, 2, 1])).to_filename(path)


def write_inputs(rng):
    pairs = [mosaic(rng) for _ in range(7)]
    pairs[1][0][:5, -6:] = 0
    place = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 500_000, 0, -10, 4_000_000)}
    for side, arrays in zip(("images", "masks"), zip(*pairs, strict=True), strict=True):
        inputs, volumes = Path("inputs", side), Path("volumes", side)
        inputs.mkdir(parents=True)
        volumes.mkdir(parents=True)
        Image.fromarray(arrays[0]).save(inputs / "alder.png")
        bands = np.moveaxis(np.atleast_3d(arrays[1]), -1, 0)
        options = place | {"dtype": "uint8", "nodata": 0 if side == "images" else None}
        with rasterio.open(inputs / "birch.tif", "w", "GTiff", 27, 21, len(bands), **options) as raster:
            raster.write(bands)
        write_volume(inputs / "cedar.nii.gz", [array[:18, :10] for array in arrays[2:4]])
        for shift, name in enumerate(runs.INPUTS):
            write_volume(volumes / f"{name}.nii.gz", [each[shift : shift + 14, :6] for each in arrays[2:]])
    images, labels, _ = (np.stack(each) for each in zip(*(scene(rng) for _ in range(3)), strict=True))
    images = np.moveaxis(images / 255 - 0.5, -1, 1).astype(np.float32) * 4
    images[1, 0, 2:4, 5:8], labels[0, 0, :3], labels[2, 8:, 12:] = np.nan, 255, 1
    np.savez_compressed("batch.npz", images=images, masks=labels)


def write_checkpoints():
    second = su.load_checkpoint("dropout.safetensors").model
    with torch.no_grad():
        for weights in second.parameters():
            weights.mul_(1 + 0.2 * torch.randn_like(weights))
    save(second, "second.safetensors")
    volume = runs.volume_network()
    with torch.no_grad():  # each class follows its channel, as in the scenes
        volume[0].weight[:3, :, 1, 1, 1] += torch.eye(3)
        volume[3].weight[:, :3, 0, 0, 0] += 2 * torch.eye(3)
    save(volume, "3d.safetensors")


def write_folders(name):
    """A finished folder, less what `heatmaps` draws, and all of one that was stopped in its last input."""

    def stop_at_the_last(source, target, replace=os.replace):
        if Path(target).name.startswith("cedar") and "maps" in Path(target).parts:
            raise KeyboardInterrupt
        replace(source, target)

    finished, unfinished = Path("finished", name), Path("unfinished", name)
    assert runs.write_folder(name, finished) == 0
    with mock.patch("os.replace", stop_at_the_last):
        assert runs.write_folder(name, unfinished) == 130
    for folder in (finished, unfinished):
        make_portable(folder)
    remove_drawings(finished)
    # Nothing reads these previews back, and they would be most of the bytes.
    for layer in ("thumbnail", *su.open_results(finished).run["maps"]):
        for path in (unfinished / "previews" / layer).iterdir():
            with Image.open(path) as picture:
                small = picture.resize((8, 8))
            small.save(path)


def write_runs():
    torch.manual_seed(1)
    write_inputs(np.random.default_rng(1))
    write_checkpoints()
    for network in runs.NETWORKS:
        assert runs.calibrate(network, f"calibrations/{network}.safetensors") == 0
    for name in runs.FOLDERS:
        write_folders(name)
    Path("evaluators").mkdir()
    for name in runs.EVALUATORS:
        arrays, figures = runs.use_evaluator(name)
        np.savez(f"evaluators/{name}.npz", **arrays)
        Path("evaluators", f"{name}.json").write_text(json.dumps(figures))


def anonymous(member):
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member


if __name__ == "__main__":
    release, target = examples.STORED / su.__version__, examples.STORED / f"{su.__version__}-runs"
    if target.exists():
        sys.exit(f"{target} exists, and users may have such files; raise the package's version first")
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        borrowed = {shutil.copy(path, path.name) for path in release.glob("*.safetensors")}
        write_runs()
        target.mkdir()
        with tarfile.open(target / "runs.tar.xz", "w:xz", preset=9) as archive:
            for name in sorted({*os.listdir()} - borrowed):
                archive.add(name, filter=anonymous)
