"""The demo's picture: two images, their labels, where the network doubts those, and where they are wrong."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image, ImageColor

from seg_uncertainty.core.atomic import atomic_path
from seg_uncertainty.results.reader import Results

WRONG = (255, 70, 60)
_TITLES = ("A new image", "The network's labels", "Its doubt, with no mask", "The true errors")


def write_picture(path: Path, data: Path, results: Results) -> None:
    """Of the images with the most and the least doubt. `data` holds their `images/` and `masks/`."""
    figure = Figure(figsize=(10, 4.3), layout="constrained")
    grid = figure.subplots(2, len(_TITLES), subplot_kw={"xticks": [], "yticks": []})
    ranked = sorted(results.images, key=lambda row: row["mean_entropy"])
    shown = {"Most doubt": ranked[-1], "Least doubt": ranked[0]}
    for panels, (label, row) in zip(grid, shown.items(), strict=True):
        _draw_row(panels, row["name"], data, results)
        panels[0].set_ylabel(label)
    for panel, title in zip(grid[0], _TITLES, strict=True):
        panel.set_title(title, fontsize=10)
    with atomic_path(path) as partial:
        figure.savefig(partial, dpi=100)


def _draw_row(panels: Sequence[Axes], name: str, data: Path, results: Results) -> None:
    image = np.asarray(Image.open(data / "images" / f"{name}.jpg"))
    mask = np.asarray(Image.open(data / "masks" / f"{name}.png"))
    labels = results.labels(name)
    palette = np.array([ImageColor.getrgb(entry["color"]) for entry in results.run["classes"]], np.uint8)
    panels[0].imshow(image)
    panels[1].imshow(palette[labels])
    panels[2].imshow(results.map(name, "entropy"), cmap="inferno", vmin=0, vmax=np.log(len(palette)))
    panels[3].imshow(np.where((labels != mask)[..., None], WRONG, image // 3))
