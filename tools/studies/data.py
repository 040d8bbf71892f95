"""The public data sets, as every study reads them."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

CAMVID_CLASSES = 11
CAMVID_VOID = 11
PARTS = ("train", "calibration", "test")
# The encoder sees every slice, so only some of the training scans are references.
REFERENCE_SCANS = 6
SHIFTS: dict[str, Callable[[np.ndarray, np.random.Generator], np.ndarray]] = {
    "fog": lambda pixels, _: 0.35 * pixels + 140,
    "noise": lambda pixels, generator: pixels + generator.normal(0, 18, pixels.shape),
    "darkness": lambda pixels, _: pixels / 6,
}


def read(path: Path) -> np.ndarray:
    """A picture, an array or a scan. A scan of probabilities has its classes first."""
    if path.suffix == ".npy":
        return np.load(path)
    if ".nii" not in path.suffixes:
        return np.asarray(Image.open(path))
    import nibabel

    values = np.asarray(nibabel.load(path).dataobj)
    return np.moveaxis(values, -1, 0) if values.ndim == 4 else values.astype(np.uint8)


def linked(folder: Path, files: Iterable[Path]) -> Path:
    """Make `folder` hold a link to each of the files."""
    folder.mkdir(parents=True, exist_ok=True)
    for file in files:
        if not (folder / file.name).exists():
            (folder / file.name).symlink_to(file.resolve())
    return folder


def frames(camvid: Path, split: str) -> list[Path]:
    return sorted((camvid / split).glob("*.[jp][pn]g"))


def labelled_frames(camvid: Path, split: str, every: int = 1) -> Iterator[tuple[np.ndarray, Tensor]]:
    """RGB pixels, and `(1, H, W)` labels in which void is -1."""
    for path in frames(camvid, split)[::every]:
        mask = read(camvid / f"{split}annot" / f"{path.stem}.png").astype(np.int64)
        mask[mask == CAMVID_VOID] = -1
        yield read(path), torch.from_numpy(mask)[None]


def split(folder: Path) -> dict[str, list[tuple[Path, Path]]]:
    """Each part's images and masks, of hippocampus, dubai or magnetic_tile."""
    if folder.name == "hippocampus":
        pairs = [(path, folder / "labels" / path.name) for path in sorted(folder.glob("images/[!.]*.nii*"))]
        parts = dict(zip(PARTS, (pairs[:24], pairs[24:40], pairs[40:]), strict=True))
        return parts | {"references": parts["train"][:REFERENCE_SCANS]}
    if folder.name == "dubai":
        images = sorted(folder.glob("*/images/*.jpg"))
        groups = [[(path, path.parents[1] / "masks" / f"{path.stem}.png")] for path in images]
    else:
        # Close numbers are one tile under two exposures, and must not be parted.
        groups, last = [], -np.inf
        for number, path in sorted((int(path.stem.split("_")[-1]), path) for path in folder.rglob("*.jpg")):
            if number - last > 200:
                groups.append([])
            groups[-1].append((path, path.with_suffix(".png")))
            last = number
    parts = {part: list(itertools.chain(*groups[index::3])) for index, part in enumerate(PARTS)}
    return parts | {"references": parts["train"]}


def uci_splits(folder: Path, splits: int) -> tuple[Tensor, Tensor]:
    """The training and test tables, each float64 `(S, F + 1, N)` with the target last."""

    def indices(name: str) -> np.ndarray:
        return np.loadtxt(folder / f"index_{name}.txt", ndmin=1, encoding="utf-8-sig").astype(int)

    table = np.loadtxt(folder / "data.txt", ndmin=2, encoding="utf-8-sig")
    table = table[:, [*indices("features"), indices("target").item()]]
    train, test = (
        torch.from_numpy(np.stack([table[indices(f"{part}_{split}")].T for split in range(splits)]))
        for part in ("train", "test")
    )
    return train, test
