"""The made-up network and inputs of the benchmarks. Libraries load on use, so a parent stays small."""

import itertools
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

CLASSES = 3
FACTORY = f"{__file__}:tiny_network"


def tiny_network() -> Any:
    from torch import nn

    return nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Dropout(0.2), nn.Conv2d(8, CLASSES, 1))


def write_encoder(folder: Path, width: int = 16, depth: int = 1) -> None:
    """A DINOv2 with random weights, and tiny unless it is given the default one's 384 and 12."""
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(0)
    matrices = {"embeddings.patch_embeddings.projection": (width, 3, 14, 14)}
    norms = ["layernorm"]
    weights = {
        "embeddings.cls_token": torch.zeros(1, 1, width),
        "embeddings.position_embeddings": torch.zeros(1, 17, width),
    }
    for block in (f"encoder.layer.{index}" for index in range(depth)):
        for part in ("attention.query", "attention.key", "attention.value", "output.dense"):
            matrices[f"{block}.attention.{part}"] = (width, width)
        matrices |= {f"{block}.mlp.fc1": (4 * width, width), f"{block}.mlp.fc2": (width, 4 * width)}
        norms += [f"{block}.norm1", f"{block}.norm2"]
        weights |= {f"{block}.layer_scale{number}.lambda1": torch.ones(width) for number in (1, 2)}
    for name, shape in matrices.items():
        weights |= {f"{name}.weight": 0.02 * torch.randn(shape), f"{name}.bias": torch.zeros(shape[0])}
    for name in norms:
        weights |= {f"{name}.weight": torch.ones(width), f"{name}.bias": torch.zeros(width)}
    folder.mkdir(exist_ok=True)
    save_file(weights, folder / "model.safetensors")
    config = {"model_type": "dinov2", "num_hidden_layers": depth, "num_attention_heads": max(1, width // 64)}
    (folder / "config.json").write_text(json.dumps(config))


def write_network(path: Path) -> None:
    import torch

    import seg_uncertainty as su

    torch.manual_seed(0)
    model = tiny_network()
    with torch.no_grad():
        model[-1].weight *= 20
    su.save_checkpoint(model, path, classes=CLASSES, normalization="imagenet")


def landscape(top: int, height: int, width: int) -> tuple[Any, Any]:
    """Rows of waves with noise on them: uint8 `(3, height, width)`, and the brightest band as their label."""
    import numpy as np

    rows, columns = np.arange(top, top + height)[:, None], np.arange(width)
    waves = np.stack([np.sin(rows / period) * np.cos(columns / (period + 9)) for period in (13, 31, 71)])
    noise = np.random.default_rng(top).integers(0, 16, waves.shape)
    return (120 + 110 * waves + noise).astype(np.uint8), waves.argmax(axis=0).astype(np.uint8)


def write_raster(folder: Path, side: int) -> None:
    import rasterio

    _make_folders(folder)
    grid = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 500_000, 0, -10, 4_000_000)}
    profile = {"width": side, "height": side, "dtype": "uint8", "tiled": True, **grid}
    with (
        rasterio.open(folder / "images" / "scene.tif", "w", count=3, **profile) as image,
        rasterio.open(folder / "masks" / "scene.tif", "w", count=1, **profile) as mask,
    ):
        for top in range(0, side, 256):
            pixels, labels = landscape(top, min(256, side - top), side)
            window = ((top, top + len(labels)), (0, side))
            image.write(pixels, window=window)
            mask.write(labels, 1, window=window)


def write_volume(folder: Path, side: int) -> None:
    """A cube in `images`, its mask in `masks`, and in `outputs` probabilities that are a little off."""
    import nibabel
    import numpy as np
    from scipy.special import softmax

    _make_folders(folder)
    axes = np.ogrid[:side, :side, :side]
    waves = np.stack(
        [math.prod(np.sin(axis / period + period) for axis in axes) for period in (7, 13, 23)], -1
    )
    noise = np.random.default_rng(0).normal(0, 0.01, waves.shape)
    volumes = {
        "images": (1000 * (waves + noise)[..., 0]).astype(np.int16),
        "masks": waves.argmax(axis=-1).astype(np.uint8),
        "outputs": softmax(20 * np.roll(waves, 1, axis=0), axis=-1).astype(np.float32),
    }
    for name, values in volumes.items():
        (folder / name).mkdir(exist_ok=True)
        nibabel.save(nibabel.Nifti1Image(values, np.eye(4)), folder / name / "scan.nii.gz")


def write_slide(path: Path, slide: Path, copies: int) -> None:
    """Copies side by side, in JPEG tiles, with levels of a quarter and a sixteenth."""
    import cv2
    import numpy as np
    import tifffile

    from seg_uncertainty.data.formats import open_image

    def tiles(pixels: np.ndarray, shape: tuple[int, ...]) -> Iterator[np.ndarray]:
        for top, left in itertools.product(range(0, shape[0], 256), range(0, shape[1], 256)):
            rows = pixels[np.arange(top, top + 256) % len(pixels)]
            yield rows.take(range(left, left + 256), axis=1, mode="wrap")

    down = max(count for count in range(1, math.isqrt(copies) + 1) if copies % count == 0)
    with open_image(slide) as source, tifffile.TiffWriter(path, bigtiff=True) as file:
        pixels = source.read(tuple(slice(size // 16 * 16) for size in source.shape))[0]
        dots = 1e4 / (source.mpp or 0.5)
        for step in (1, 4, 16):
            level = cv2.resize(pixels, None, fx=1 / step, fy=1 / step, interpolation=cv2.INTER_AREA)
            shape = (down * level.shape[0], copies // down * level.shape[1], 3)
            file.write(
                tiles(level, shape),
                shape=shape,
                dtype="uint8",
                tile=(256, 256),
                compression="jpeg",
                subfiletype=int(step > 1),
                resolution=(dots / step, dots / step),
                resolutionunit="centimeter",
                metadata=None,
            )


def write_pictures(folder: Path, count: int, size: tuple[int, int] = (32, 32)) -> None:
    from PIL import Image

    _make_folders(folder)
    for index in range(count):
        pixels, labels = landscape(index * size[0], *size)
        Image.fromarray(pixels.transpose(1, 2, 0)).save(folder / "images" / f"{index:05}.png")
        Image.fromarray(labels).save(folder / "masks" / f"{index:05}.png")


def write_video(path: Path, frames: int, size: tuple[int, int] = (96, 128)) -> None:
    import cv2

    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), 25, size[::-1])
    for index in range(frames):
        pixels, _ = landscape(index, *size)
        writer.write(cv2.cvtColor(pixels.transpose(1, 2, 0), cv2.COLOR_RGB2BGR))
    writer.release()


def _make_folders(folder: Path) -> None:
    for name in ("images", "masks"):
        (folder / name).mkdir(exist_ok=True)
