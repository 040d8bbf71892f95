import shutil

import numpy as np
import pytest
from PIL import Image

import seg_uncertainty as su
from tests.report.conftest import browser, page  # noqa: F401
from tests.spot_check.scenes import CLASSES, NAMES, scene


@pytest.fixture(scope="package")
def made(tmp_path_factory):
    """Three pictures with their masks, saved probabilities and results, and a check of 120 questions."""
    root = tmp_path_factory.mktemp("spot")
    for folder in ("images", "masks", "probabilities"):
        (root / folder).mkdir()
    for seed, name in enumerate(NAMES):
        image, mask, probabilities = scene(seed)
        Image.fromarray(image).save(root / "images" / f"{name}.png")
        Image.fromarray(mask).save(root / "masks" / f"{name}.png")
        np.save(root / "probabilities" / f"{name}.npy", probabilities)
    su.predict(
        probabilities=root / "probabilities", images=root / "images", classes=CLASSES, out=root / "results"
    )
    su.ask(root / "results", count=120, out=root / "check")
    return root


@pytest.fixture
def here(made, tmp_path, monkeypatch):
    """Works in a copy of those, whose check is of the copied results."""
    shutil.copytree(made, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path
