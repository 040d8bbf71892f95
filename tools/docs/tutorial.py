"""Make the tutorial's notebook from docs/tutorial.md, and the pictures of the tutorial and the README.

python -m tools.docs tutorial         # the notebook
python -m tools.docs tutorial WORK    # also the pictures, which need chromium

It runs the notebook in WORK, unless that has been done.
"""

import argparse
import io
import os
import re
import shutil
import sys
from pathlib import Path

import nbformat
import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook
from PIL import Image, ImageColor

import seg_uncertainty as su
from seg_uncertainty.data.nuclei import COLUMNS, ROWS

DOCS = Path(__file__).resolve().parents[2] / "docs"
NOTEBOOK = DOCS / "tutorial.ipynb"
# The one that the tutorial marks.
TILE = "bottom_left"


def notebook() -> nbformat.NotebookNode:
    """A cell for each fenced block of the page, and one for the text between."""
    cells = []
    for part in re.split(r"(```\w+\n.*?```)", (DOCS / "tutorial.md").read_text(encoding="utf-8"), flags=re.S):
        if block := re.fullmatch(r"```(\w+)\n(.*)\n```", part, re.S):
            magic = "" if block[1] == "python" else "%" if block[2].startswith("cd ") else "%%bash\n"
            cells.append(new_code_cell(magic + block[2], id=str(len(cells))))
        elif part.strip():
            cells.append(new_markdown_cell(part.strip(), id=str(len(cells))))
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    return new_notebook(cells=cells, metadata={"kernelspec": kernel})


def execute(work: Path) -> nbformat.NotebookNode:
    """The stored notebook, with the outputs of a run in `work`. A cell that fails raises an error."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    client = NotebookClient(nbformat.read(NOTEBOOK, 4), timeout=900)
    return client.execute(cwd=str(work), env=os.environ | {"PATH": path})


def save(pixels: np.ndarray, name: str) -> None:
    Image.fromarray(pixels[..., :3]).save(DOCS / "images" / f"{name}.webp", quality=80, method=6)


def rendered(figure: Figure) -> np.ndarray:
    figure.savefig(file := io.BytesIO(), dpi=100)
    return np.asarray(Image.open(file))


def panels(pictures: dict[str, np.ndarray], side: float) -> Figure:
    figure = Figure(figsize=(side * len(pictures), side + 0.25), layout="constrained")
    for axes, (title, pixels) in zip(figure.subplots(1, len(pictures)), pictures.items(), strict=True):
        axes.imshow(pixels, cmap="gray", vmin=0, vmax=255)
        axes.set_title(title, fontsize=10)
        axes.set_axis_off()
    return figure


def draw(demo: Path) -> None:
    results = su.open_results(demo / "new")
    palette = np.array([ImageColor.getrgb(entry["color"]) for entry in results.run["classes"]], np.uint8)
    tiles = {path.stem: path.parents[1] for path in (demo / "data").glob("*/images/*.png")}

    def read(name: str, kind: str) -> np.ndarray:
        return np.asarray(Image.open(tiles[name] / kind / f"{name}.png"))

    image, mask = (
        np.block([[read(f"{row}_{column}", kind) for column in COLUMNS] for row in ROWS])
        for kind in ("images", "masks")
    )
    figure, side = (
        panels({"Images": image, "Masks: dim (blue) and bright (green)": palette[mask]}, 4),
        len(image) // len(ROWS),
    )
    for y, x in np.ndindex(len(ROWS), len(COLUMNS)):
        for axes in figure.axes:
            axes.add_patch(
                Rectangle((x * side, y * side), side, side, fill=False, color="white", linewidth=0.5)
            )
        split = tiles[f"{ROWS[y]}_{COLUMNS[x]}"].name
        figure.axes[0].text(x * side + 4, y * side + 16, split, color="#fcb13b", fontsize=9)
    save(rendered(figure), "tutorial-data")

    steps = {
        "The image": read(TILE, "images"),
        "The network's labels": palette[results.labels(TILE)],
        "Corrected": palette[read(TILE, "masks")],
    }
    save(rendered(panels(steps, 2.6)), "tutorial-corrected")
    save(np.asarray(Image.open(demo / "demo.png")), "demo")


def photograph(demo: Path) -> None:
    from playwright.sync_api import sync_playwright

    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1200, "height": 720})

        def visit(folder: str, place: str = "") -> None:
            page.goto("about:blank")
            page.goto((demo / folder / "report.html").as_uri() + place)

        def shot() -> np.ndarray:
            page.wait_for_function("[...document.images].every(image => image.complete)")
            return np.asarray(Image.open(io.BytesIO(page.screenshot())))

        visit("new")
        save(shot(), "tutorial-page")
        visit("new", f"#image={TILE}")
        page.keyboard.press("2")
        save(shot(), "tutorial-viewer")
        visit("results")
        estimate = shot()[:192]
        visit("results", f"#image={TILE}")
        page.select_option("#compare", "errors")
        save(np.vstack([estimate, shot()[:598]]), "review")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("work", type=Path, nargs="?")


def run(options: argparse.Namespace) -> None:
    work = options.work
    nbformat.write(notebook(), NOTEBOOK)
    if work:
        demo = work.resolve() / "demo-output"
        if not (demo / "run2").exists():
            work.mkdir(parents=True, exist_ok=True)
            execute(work)
        draw(demo)
        photograph(demo)
