"""A tiny network, a folder of labelled pictures, and ways to run and compare commands on them.

Run as a module, this is the command line with a fault that strikes part-way: see `_main`.
"""

import csv
import json
import os
import signal
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

from seg_uncertainty.cli import main

ROOT = Path(__file__).parents[2]
MAPS = ("variance", "entropy", "mutual_information", "confidence")


def network(channels=3, dims=2, kernel=3, rate=0.3, seed=0):
    """Three classes. With `kernel=1` it is pointwise, so tiles and slices cannot change its maps."""
    conv, dropout = (nn.Conv2d, nn.Dropout2d) if dims == 2 else (nn.Conv3d, nn.Dropout3d)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        layers = [conv(channels, 8, kernel, padding=kernel // 2), nn.ReLU(), dropout(rate), conv(8, 3, 1)]
    with torch.no_grad():
        layers[0].bias.zero_()
        layers[-1].weight *= 8
    return nn.Sequential(*layers).eval()


def fixed():
    return network(rate=0.0)


def pointwise():
    return network(kernel=1)


def grey():
    return network(channels=1)


def volumetric():
    return network(channels=1, dims=3)


@dataclass
class Scene:
    """`images/`, `masks/` (255 is void) and `weights.pt` under `root`."""

    root: Path
    factory: str = "network"

    @classmethod
    def make(cls, root, count=3, factory="network"):
        scene = cls(root, factory)
        torch.save(globals()[factory]().state_dict(), root / "weights.pt")
        for folder in ("images", "masks"):
            (root / folder).mkdir()
        for index in range(count):
            scene.add(f"im{index}", index)
        return scene

    def add(self, name, seed):
        """Every size differs."""
        generator = np.random.default_rng(seed)
        pixels = generator.integers(0, 256, (20 + seed, 45 - seed, 3), dtype=np.uint8)
        mask = pixels.argmax(axis=-1).astype(np.uint8)
        mask[:2] = 255
        Image.fromarray(pixels).save(self.root / "images" / f"{name}.png")
        Image.fromarray(mask).save(self.root / "masks" / f"{name}.png")

    def tensor(self, name):
        pixels = np.array(Image.open(self.root / "images" / f"{name}.png"))
        return torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255

    def mask(self, name):
        return np.array(Image.open(self.root / "masks" / f"{name}.png"))

    def arguments(self, command, out, *more):
        masks = [] if command == "predict" else ["--masks", self.root / "masks"]
        words = [
            *(command, "--checkpoint", self.root / "weights.pt", "--images", self.root / "images", *masks),
            *("--model-factory", f"tests.commands.runs:{self.factory}", "--normalization", "unit"),
            *("--classes", 3, "--ignore", 255, "--samples", 4, "--device", "cpu", "--out", self.root / out),
        ]
        return [str(word) for word in (*words, *more)]

    def run(self, command, out="out", *more):
        return main(self.arguments(command, out, *more))

    def json(self, path):
        return json.loads((self.root / path).read_text(encoding="utf-8"))

    def rows(self, path):
        with (self.root / path).open(encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file))

    def maps(self, name, out="out"):
        with np.load(self.root / out / "maps" / f"{name}.npz") as file:
            return dict(file)

    def finished(self, out="out"):
        return sorted(path.stem for path in (self.root / out / ".state").glob("[!.]*.npz"))

    def assert_same(self, out, other):
        """The two folders hold the same files, and the same maps, labels, tables and metrics."""
        one, two = self.root / out, self.root / other
        files = sorted(path.relative_to(one) for path in one.rglob("*"))
        assert files == sorted(path.relative_to(two) for path in two.rglob("*"))
        for file in files:
            if file.parts[0] == "maps" and file.suffix:
                np.testing.assert_equal(self.maps(file.stem, out), self.maps(file.stem, other))
            elif file.suffix in (".png", ".csv") or file.name == "metrics.json":
                assert (one / file).read_bytes() == (two / file).read_bytes(), file


def reference(samples):
    """The maps of `(T, K, *spatial)` probabilities, from their definitions in float64."""
    samples = samples.double().numpy()
    mean = samples.mean(axis=0)
    entropy = -(mean * np.log(mean)).sum(axis=0)
    expected = -(samples * np.log(samples)).sum(axis=1).mean(axis=0)
    maps = samples.var(axis=0).sum(axis=0), entropy, entropy - expected, mean.max(axis=0)
    return mean.argmax(axis=0), dict(zip(MAPS, maps, strict=True))


def assert_maps_close(found, expected):
    """Either may have been rounded when it was stored."""
    for name in MAPS:
        np.testing.assert_allclose(found[name], expected[name], rtol=2e-3, atol=2e-5, err_msg=name)


def _main():
    """`FAULT NAME ARGUMENTS...`: the signal FAULT, or with `crash` an error, strikes at the image NAME."""
    from seg_uncertainty.pipeline.image_writer import ImageWriter

    fault, name, *arguments = sys.argv[1:]
    writing = ImageWriter.writing

    @contextmanager
    def faulty(self, *more):
        with writing(self, *more) as take:
            yield take
            if self._item.name == name:
                if fault == "crash":
                    raise RuntimeError("the device fell over")
                os.kill(os.getpid(), getattr(signal, fault))

    ImageWriter.writing = faulty
    return main(arguments)


if __name__ == "__main__":
    sys.exit(_main())
