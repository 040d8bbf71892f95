"""The demo's picture: an image, its labels, where they are wrong, and where the network doubts them."""

from pathlib import Path

import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from PIL import Image, ImageColor

from seg_uncertainty.core.atomic import atomic_path
from seg_uncertainty.drawing.backdrop import backdrop
from seg_uncertainty.drawing.overlay import overlay
from seg_uncertainty.drawing.scales import Scale
from seg_uncertainty.results.reader import Results

_WRONG = (255, 70, 60)


def write_picture(path: Path, data: Path, results: Results, name: str) -> None:
    """`data` holds the `images/` and `masks/` that `results` were made from."""
    image, mask = (np.asarray(Image.open(data / kind / f"{name}.png")) for kind in ("images", "masks"))
    shown, labels = backdrop(image[..., None]), results.labels(name)
    palette = np.array([ImageColor.getrgb(entry["color"]) for entry in results.run["classes"]], np.uint8)
    panels = {
        "An unseen image": shown,
        "Predicted nuclei and boundaries": palette[labels],
        "Uncertainty, which needs no mask": overlay(shown, results.map(name, "variance")),
        "The errors, found with the mask": np.where((labels != mask)[..., None], _WRONG, shown // 2),
    }
    figure = Figure(figsize=(12, 4))
    margins = {"left": 0.005, "right": 0.995, "bottom": 0.18, "top": 0.93, "wspace": 0.03}
    row = figure.subplots(1, len(panels), gridspec_kw=margins)
    for axes, (title, picture) in zip(row, panels.items(), strict=True):
        axes.imshow(picture)
        axes.set_title(title, fontsize=11)
        axes.set_axis_off()
    scale = Scale.of("variance")
    colors = ScalarMappable(LogNorm(scale.low, scale.high), "inferno")
    figure.colorbar(
        colors, row[2].inset_axes((0.05, -0.06, 0.9, 0.04)), orientation="horizontal", label=scale.title
    )
    with atomic_path(path) as partial:
        figure.savefig(partial, dpi=100)
