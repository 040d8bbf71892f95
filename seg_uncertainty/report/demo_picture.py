"""The demo's picture: two images, their labels, where those are likely wrong, and where they are wrong."""

from pathlib import Path

import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from PIL import Image, ImageColor

from seg_uncertainty.core.atomic import atomic_path
from seg_uncertainty.drawing.overlay import backdrop, overlay
from seg_uncertainty.results.reader import Results

_MAP = "error_probability"
_WRONG = (255, 70, 60)
_TITLES = (
    "An unseen image",
    "Dim (blue) or bright (green)",
    "Likely errors, without a mask",
    "True errors",
)


def write_picture(path: Path, data: Path, results: Results) -> None:
    """Of the most and the least doubtful image. `data` holds the `images/` and `masks/` of `results`."""
    ranked = sorted(results.images, key=lambda row: -row["predicted_error_rate"])
    palette = np.array([ImageColor.getrgb(entry["color"]) for entry in results.run["classes"]], np.uint8)
    figure = Figure(figsize=(10, 5.6), layout="constrained")
    grid = figure.subplots(2, len(_TITLES), subplot_kw={"xticks": [], "yticks": []})
    for panels, row, label in zip(grid, (ranked[0], ranked[-1]), ("Most", "Least"), strict=True):
        name = row["name"]
        image, mask = (np.asarray(Image.open(data / kind / f"{name}.png")) for kind in ("images", "masks"))
        shown, labels = backdrop(image[..., None]), results.labels(name)
        panels[0].imshow(shown)
        panels[0].set_ylabel(f"{label} doubtful: {name}")
        panels[1].imshow(palette[labels])
        panels[2].imshow(overlay(shown, results.map(name, _MAP), _MAP))
        panels[2].set_xlabel(f"estimate: {row['predicted_error_rate']:.0%} wrong")
        panels[3].imshow(np.where((labels != mask)[..., None], _WRONG, shown // 2))
        panels[3].set_xlabel(f"truth: {row['error_rate']:.0%} wrong")
    for panel, title in zip(grid[0], _TITLES, strict=True):
        panel.set_title(title, fontsize=10)
    colors = ScalarMappable(Normalize(0, 1), "inferno")
    figure.colorbar(colors, ax=grid, label="probability of error", shrink=0.6, pad=0.01)
    with atomic_path(path) as partial:
        figure.savefig(partial, dpi=100)
