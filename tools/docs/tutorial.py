"""Make the tutorial's notebook from docs/tutorial.md, and the pictures of the tutorial and the README.

python -m tools.docs tutorial         # the notebook
python -m tools.docs tutorial WORK    # also the pictures, which need chromium

It runs the notebook in WORK, unless that has been done, and keeps a copy with the outputs there.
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
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook
from PIL import Image

import seg_uncertainty as su
from seg_uncertainty.report.demo_picture import WRONG

DOCS = Path(__file__).resolve().parents[2] / "docs"
NOTEBOOK = DOCS / "tutorial.ipynb"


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


def draw_second_opinion(demo: Path) -> None:
    """For the image with the most wrong pixels: the network's own doubt, the second opinion's, the errors."""
    results = su.open_results(demo / "second")
    name = max(results.images, key=lambda row: row["error_rate"])["name"]
    image = np.asarray(Image.open(demo / "data/test/images" / f"{name}.jpg"))
    mask = np.asarray(Image.open(demo / "data/test/masks" / f"{name}.png"))
    wrong = results.labels(name) != mask
    pictures = {
        "The image": image,
        "The network's own doubt": results.map(name, "entropy"),
        "With the second opinion": results.map(name, "disagreement"),
        "The true errors": np.where(wrong[..., None], WRONG, image // 3),
    }
    figure = Figure(figsize=(10, 2.3), layout="constrained")
    for axes, (title, pixels) in zip(figure.subplots(1, len(pictures)), pictures.items(), strict=True):
        axes.imshow(pixels, cmap="inferno")
        axes.set_title(title, fontsize=10)
        axes.set_axis_off()
    save(rendered(figure), "tutorial-second-opinion")


def photograph(demo: Path) -> None:
    from playwright.sync_api import sync_playwright

    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1200, "height": 720})

        def visit(file: str) -> None:
            page.goto("about:blank")
            page.goto((demo / file).as_uri())

        def shot() -> np.ndarray:
            page.wait_for_function("[...document.images].every(image => image.complete)")
            return np.asarray(Image.open(io.BytesIO(page.screenshot())))

        visit("results/report.html")
        first_screen = shot()
        save(first_screen, "tutorial-page")
        box = page.locator("#verdict .answers").bounding_box()
        verdict = first_screen[: round(box["y"] + box["height"]) + 12]

        page.locator("#gallery > *").first.click()
        page.select_option("#compare", "errors")
        page.uncheck("#show-outlines")
        save(np.vstack([verdict, shot()]), "review")

        visit("results/report.html")
        page.locator("#top-objects tr").first.click()
        save(shot(), "tutorial-viewer")

        visit("second-check/questions.html")
        save(shot(), "tutorial-questions")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("work", type=Path, nargs="?")


def run(options: argparse.Namespace) -> None:
    work = options.work
    nbformat.write(notebook(), NOTEBOOK)
    if work:
        demo = work.resolve() / "demo-output"
        if not (demo / "adapted/adapt.json").exists():
            work.mkdir(parents=True, exist_ok=True)
            nbformat.write(execute(work), work / NOTEBOOK.name)
        save(np.asarray(Image.open(demo / "demo.png")), "demo")
        draw_second_opinion(demo)
        photograph(demo)
